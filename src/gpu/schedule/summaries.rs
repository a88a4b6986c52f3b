//! Reduces a call's per-row statistics over its batch.

use super::call::Call;
use super::operand::Placed;
use super::queue::Queue;
use super::step::Slot;
use crate::Result;
use crate::gpu::Outputs;
use crate::gpu::shader::{Constant::Flag, Role, source};

pub fn summarise(queue: &mut Queue<'_>, call: &Call<'_>, outputs: &Outputs<Placed>) -> Result<()> {
    let (block, hardware) = (&call.block, queue.hardware);
    let [batch, heads, queries, _] = block.shape(1);
    for (by_position, table) in [(false, &outputs.head_summary), (true, &outputs.width_by_position)]
    {
        let (Some(table), Some(stats)) = (table, call.stats) else { continue };
        let table = table.operand(&[], [1, 1, heads, table.layout.shape()[1]]);
        hardware.check_binding("a summary of the statistics", stats.bytes().max(table.bytes()))?;

        let (items, rows) =
            if by_position { (heads * queries, batch) } else { (heads, batch * queries) };
        let slots = vec![Slot::of_rows(Role::Q, stats), Slot::of_rows(Role::Out, table)];
        let mut dispatch = call.reduction(source!("summarise"), block, slots, items, rows);
        dispatch.constants.push(("BY_POSITION", Flag(by_position)));
        queue.push((items > 0).then_some(dispatch));
    }
    Ok(())
}
