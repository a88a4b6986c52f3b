//! Lowers checked calls to steps over buffer ranges. It is plain arithmetic, and touches no device.

mod block;
pub mod cache;
mod call;
mod columns;
mod fit;
mod operand;
mod options;
mod passes;
mod probes;
mod queue;
mod small;
mod step;
mod summaries;

pub use operand::{BufferId, Placed};
pub use queue::Schedule;

use super::Outputs;
use super::kernels::{Hardware, Launcher};
use crate::spec::{Operation, Probe, Problem};
use crate::{Inputs, Result};
use call::Call;
use ndarray::Dimension;
use queue::Queue;

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    Results,
    /// One record a row, to be merged with others, in `stats`.
    Record,
    /// Its result, in `stats`.
    Probe(Probe),
}

/// One problem, its kernel, and where its tensors lie.
pub struct Task<'a> {
    pub problem: &'a Problem,
    pub launcher: &'a Launcher,
    pub inputs: Inputs<Placed>,
    pub outputs: Outputs<Placed>,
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
                if matches!(goal, Goal::Probe(_)) { &Outputs::default() } else { outputs };
            let mut call = Call::new(problem, outer.slice(), inputs, results, small);
            call.keeps_record = *goal == Goal::Record;
            call.totals =
                outputs.key_stats.as_ref().map(|_| queue.reserve_totals(call.block.shape(2)));
            calls.push((call, task, outer));
        }
    }
    queue.end_wave();

    if let Goal::Probe(probe) = goal {
        for (call, task, _) in &calls {
            let result = task.outputs.stats.as_ref().expect("a probe's result");
            probes::lower(&mut queue, call, task.launcher, probe, result)?;
        }
        return Ok(queue.finish());
    }

    let to_fill =
        passes::splits_to_fill(hardware, calls.iter().map(|(call, task, _)| (call, task.launcher)));
    let mut with_weights = Vec::new();
    for (call, task, _) in calls.iter().filter(|(call, ..)| call.block.rows() > 0) {
        if call.stats.or(call.out).or(call.totals).is_some() {
            passes::reduce(&mut queue, call, task.launcher, to_fill)?;
        }
        if let (Operation::Attention, Some(weights)) =
            (task.problem.operation, &task.outputs.weights)
        {
            let out = Some(weights.operand(&[], call.block.shape(task.problem.keys)));
            with_weights.push(Call { out, ..call.without_results() });
        }
    }
    passes::weights(&mut queue, &with_weights)?;

    for (call, task, outer) in &calls {
        summaries::summarise(&mut queue, call, &task.outputs)?;
        if let Some(key_stats) =
            task.outputs.key_stats.as_ref().filter(|stats| stats.layout.bytes() > 0)
        {
            let [batch, heads, _, keys] = call.block.shape(task.problem.keys);
            let columns = task.problem.stats().per_key().names().count();
            columns::sum_over_queries(
                &mut queue,
                call,
                key_stats.operand(outer.slice(), [batch, heads, keys, columns]),
            )?;
        }
    }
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
