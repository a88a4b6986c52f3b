//! One pass of the search for temperatures. The host runs it until every row has finished.

use super::passes;
use super::queue::Queue;
use super::task::Task;
use crate::error::Result;
use crate::gpu::dispatch::{Call, Intermediate, Placed};
use crate::gpu::kernels::measures::search::{self, Tables};
use crate::spec::record;
use crate::spec::search::{PROGRESS_WORDS, RESULT_WORDS};

pub fn lower(queue: &mut Queue<'_>, call: &Call<'_>, task: &Task<'_>, target: f32) -> Result<()> {
    let per_row = |table: &Option<Placed>, columns| {
        table.as_ref().expect("a search's table").operand(&[], call.block.shape(columns))
    };
    let tables = Tables {
        records: queue.reserve_intermediate(Intermediate::Records, call.block.shape(record::WORDS)),
        temperatures: queue.reserve_packed("temperature", call.block.shape(1))?,
        progress: per_row(&task.outputs.saved, PROGRESS_WORDS),
        results: per_row(&task.outputs.stats, RESULT_WORDS),
    };
    let mut trial = Call { wanted: call.problem.stats(), ..call.clone() }.recording(tables.records);
    trial.packed.temperature = Some(tables.temperatures);

    queue.push_fitted(&call.block, |block| search::dispatch(block, &tables, target, false))?;
    queue.end_wave();
    let to_fill = passes::splits_to_fill(queue.hardware, [(call, task.launcher)]);
    passes::reduce(queue, &trial, task.launcher, to_fill)?;
    queue.end_wave();
    queue.push_fitted(&call.block, |block| search::dispatch(block, &tables, target, true))?;
    queue.end_wave();
    Ok(())
}
