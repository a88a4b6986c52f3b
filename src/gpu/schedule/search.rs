//! One pass of the search for temperatures. The host runs it until every row has finished.

use super::block::Block;
use super::call::Call;
use super::fit::{Piece, unbindable};
use super::operand::{Kept, Placed};
use super::queue::Queue;
use super::step::Slot;
use super::{Task, passes};
use crate::Result;
use crate::gpu::shader::{Constant::Count, Role, source};
use crate::spec::{record, search};

pub fn lower(queue: &mut Queue<'_>, call: &Call<'_>, task: &Task<'_>, target: f32) -> Result<()> {
    let per_row = |table: &Option<Placed>, columns| {
        table.as_ref().expect("a search's table").operand(&[], call.block.shape(columns))
    };
    let results = per_row(&task.outputs.stats, search::RESULT_WORDS);
    let progress = per_row(&task.outputs.saved, search::PROGRESS_WORDS);
    let temperatures = queue.reserve_small("temperature", call.block.shape(1))?;
    let records = queue.reserve_kept(Kept::Records, call.block.shape(record::WORDS));
    let mut trial = Call { wanted: call.problem.stats(), ..call.clone() }.recording(records);
    trial.small.temperature = Some(temperatures);

    let hardware = queue.hardware;
    let step = |block: &Block, is_after: bool| {
        let [out, stats] = if is_after { [progress, results] } else { [temperatures, progress] };
        let slots = [(Role::Q, records), (Role::Out, out), (Role::Stats, stats)];
        let slots = slots.map(|(role, operand)| Slot::of_rows(role, block.rows_of(operand)));
        // It reads no small input, and binding those would overlap the temperatures.
        let bare = Call { small: Default::default(), hiding: Default::default(), ..call.clone() };
        let mut dispatch = bare.reduction(source!("search"), block, slots.into(), block.rows(), 1);
        let millionths = |x: f32| Count((x * 1e6).round() as u32);
        dispatch.constants.extend([
            ("HIGHEST_TEMPERATURE", Count(search::HIGHEST_TEMPERATURE)),
            ("CLOSE_MILLIONTHS", millionths(search::CLOSE)),
            ("CLOSE_ENOUGH_MILLIONTHS", millionths(search::CLOSE_ENOUGH)),
            ("PASSES_TO_COME_CLOSE", Count(search::PASSES_TO_COME_CLOSE)),
            ("MODELLED_PASSES", Count(search::MODELLED_PASSES)),
            ("MOST_PASSES", Count(search::MOST_PASSES)),
        ]);
        (dispatch.segment.accumulates, dispatch.segment.target_entropy) = (is_after.into(), target);
        dispatch
    };
    let pieces = Piece::whole(call)
        .fit(hardware, |piece| unbindable(step(&piece.block, true).operands, hardware))?;
    let push_step = |queue: &mut Queue<'_>, is_after| {
        pieces.iter().for_each(|piece| queue.push([step(&piece.block, is_after)]));
        queue.end_wave();
    };

    push_step(queue, false);
    let to_fill = passes::splits_to_fill(hardware, [(call, task.launcher)]);
    passes::reduce(queue, &trial, task.launcher, to_fill)?;
    queue.end_wave();
    push_step(queue, true);
    Ok(())
}
