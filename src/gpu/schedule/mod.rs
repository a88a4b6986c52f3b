//! Lowers checked calls to steps over buffer ranges. It is plain arithmetic, and touches no device.

mod backward;
mod block;
pub mod cache;
mod call;
mod columns;
mod fit;
mod forward;
mod hiding;
mod measures;
mod operand;
mod options;
mod passes;
mod queue;
mod ranges;
mod search;
mod sides;
mod small;
mod step;
mod strip;
mod summaries;
mod work;

pub use operand::{BufferId, Placed};
pub use queue::Schedule;
pub use step::Step;
pub use work::Work;

use super::kernels::{Hardware, Launcher};
use super::outputs::{Goal, Outputs};
use crate::spec::{CheckedMeasure, Problem};
use crate::{Inputs, Result};
use backward::Backward;
use call::Call;
use ndarray::{Dimension, IxDyn};
use operand::{Kept, Operand};
use queue::Queue;

/// One problem, its kernel, and where its tensors lie.
pub struct Task<'a> {
    pub problem: &'a Problem,
    pub launcher: &'a Launcher,
    /// Whether its backward pass makes the records again, in place of reading `saved`.
    pub repeats_forward: bool,
    pub inputs: Inputs<Placed>,
    pub outputs: Outputs<Placed>,
}

/// A task at one index of any batch axes before its last.
struct Placement<'a> {
    call: Call<'a>,
    task: &'a Task<'a>,
    outer: IxDyn,
    /// Each row's record, where a backward pass needs it.
    saved: Option<Operand>,
}

pub fn lower(hardware: &Hardware, tasks: &[Task<'_>], goal: &Goal) -> Result<Schedule> {
    let outer_shape =
        |task: &Task<'_>| task.problem.batch_shape.split_last().expect("a batch axis").1.to_vec();
    let batched =
        tasks.len() > 1 || tasks.iter().any(|task| outer_shape(task).iter().any(|&len| len > 1));
    let mut queue = Queue::new(hardware, batched);

    let mut calls = Vec::new();
    for task in
        tasks.iter().filter(|task| task.outputs.iter().any(|(_, output)| output.layout.bytes() > 0))
    {
        let Task { problem, inputs, outputs, .. } = task;
        for (flat, outer) in ndarray::indices(outer_shape(task)).into_iter().enumerate() {
            let small = small::gather(&mut queue, problem, inputs, outer.slice(), flat)?;
            let results =
                if matches!(goal, Goal::Measure(..)) { &Outputs::default() } else { outputs };
            let mut call = Call::new(problem, outer.slice(), inputs, results, small);
            call.keeps_record = *goal == Goal::Record;
            call.totals = outputs
                .key_stats
                .as_ref()
                .map(|_| queue.reserve_kept(Kept::Totals, call.block.shape(2)));
            // The other measures run no attention kernel.
            if matches!(
                goal,
                Goal::Results | Goal::Record | Goal::Measure(CheckedMeasure::Temperatures(_), _)
            ) {
                ranges::measure(&mut queue, &mut call, task.launcher)?;
            }
            let shape = call.block.shape(call.record_words());
            let given = inputs.saved.as_ref().filter(|_| !task.repeats_forward);
            let saved = match given.or(outputs.saved.as_ref()) {
                Some(saved) => Some(saved.operand(outer.slice(), shape)),
                None => problem.backward.as_ref().map(|_| queue.reserve_kept(Kept::Records, shape)),
            };
            calls.push(Placement { call, task, outer, saved });
        }
    }
    queue.end_wave();
    for Placement { call, .. } in &mut calls {
        hiding::find(&mut queue, call)?;
    }
    queue.end_wave();

    if let Goal::Measure(measure, lengths) = goal {
        for Placement { call, task, .. } in &calls {
            measures::lower(&mut queue, call, task, measure, lengths)?;
        }
        return Ok(queue.finish());
    }

    forward::lower(&mut queue, &calls)?;
    let mut passes = Vec::new();
    for Placement { call, task, outer, saved } in &calls {
        let saved = saved.filter(|_| task.problem.backward.is_some());
        passes
            .extend(saved.map(|saved| Backward::new(&mut queue, call, task, outer.slice(), saved)));
    }
    backward::lower(&mut queue, &passes)?;
    Ok(queue.finish())
}

/// Merges `records`, which has each row's records side by side. Of `inputs` only `sink` is used.
pub fn lower_merge(
    hardware: &Hardware,
    problem: &Problem,
    records: &Placed,
    inputs: &Inputs<Placed>,
    outputs: &Outputs<Placed>,
    goal: &Goal,
) -> Result<Schedule> {
    let mut queue = Queue::new(hardware, false);
    if problem.rows() > 0 {
        let small = small::gather(&mut queue, problem, inputs, &[], 0)?;
        let call = Call {
            keeps_record: *goal == Goal::Record,
            ..Call::new(problem, &[], inputs, outputs, small)
        };
        queue.end_wave();
        let columns = *records.layout.shape().last().expect("a row's records");
        passes::merge(&mut queue, &call, records.operand(&[], call.block.shape(columns)))?;
    }
    Ok(queue.finish())
}
