//! Reduces a call's per-row statistics over its batch.

use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Call, Placed};
use crate::gpu::kernels::measures::summarise;
use crate::gpu::tensor::Outputs;

pub fn lower(queue: &mut Queue<'_>, call: &Call<'_>, outputs: &Outputs<Placed>) -> Result<()> {
    for (by_position, table) in [(false, &outputs.head_summary), (true, &outputs.width_by_position)]
    {
        let (Some(table), Some(stats)) = (table, call.stats) else { continue };
        let table = table.operand(&[], [1, 1, call.block.heads.len(), table.layout.shape()[1]]);
        let bytes = stats.bytes().max(table.bytes());
        queue.hardware.check_binding("a summary of the statistics", bytes)?;
        let dispatch = summarise::dispatch(call, stats, table, by_position);
        queue.push(Some(dispatch).filter(|dispatch| dispatch.groups > 0));
    }
    Ok(())
}
