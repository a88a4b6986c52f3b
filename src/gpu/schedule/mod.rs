//! Lowers checked calls to steps over buffer ranges. It is plain arithmetic, and touches no device.

mod block;
mod call;
mod fit;
mod operand;
mod passes;
mod queue;
mod small;
mod step;

pub use operand::{BufferId, Placed};
pub use passes::Goal;
pub use queue::Schedule;
pub use step::STAND_IN_BYTES;

use super::Outputs;
use super::kernels::{Hardware, Launcher, softmax};
use crate::spec::{Operation, Problem};
use crate::{Inputs, Result, Stats};
use call::Call;
use ndarray::Dimension;
use operand::Operand;
use queue::Queue;

/// One problem, its kernel, and where its tensors lie.
pub struct Task<'a> {
    pub problem: &'a Problem,
    pub launcher: &'a Launcher,
    pub inputs: Inputs<Placed>,
    pub outputs: Outputs<Placed>,
}

pub fn lower(hardware: &Hardware, tasks: &[Task<'_>], goal: Goal) -> Result<Schedule> {
    let outer_shape =
        |task: &Task<'_>| task.problem.batch_shape.split_last().expect("a batch axis").1.to_vec();
    let batched =
        tasks.len() > 1 || tasks.iter().any(|task| outer_shape(task).iter().any(|&len| len > 1));
    let mut queue = Queue::new(hardware, batched);

    // Each call with its kernel, and the weights that attention may have to give as well.
    let mut calls: Vec<(Call<'_>, &Launcher, Option<Operand>)> = Vec::new();
    for task in tasks.iter().filter(|task| task.problem.has_results()) {
        let Task { problem, launcher, inputs, outputs } = task;
        for (flat, outer) in ndarray::indices(outer_shape(task)).into_iter().enumerate() {
            let small = small::gather(&mut queue, problem, inputs, outer.slice(), flat)?;
            let call = Call::new(problem, outer.slice(), inputs, outputs, small);
            let weights = outputs
                .weights
                .as_ref()
                .filter(|_| problem.operation == Operation::Attention && problem.keys > 0);
            let weights =
                weights.map(|weights| weights.operand(&[], call.whole().shape(problem.keys)));
            calls.push((call, launcher, weights));
        }
    }
    queue.end_wave();

    let groups = calls
        .iter()
        .map(|(call, launcher, _)| launcher.division.groups(&call.whole(), call.problem.keys));
    let to_fill = hardware.groups_to_fill().div_ceil(groups.sum::<u64>().max(1)) as usize;
    for (call, launcher, weights) in &calls {
        if call.stats.is_some() || call.out.is_some() {
            passes::reduce(&mut queue, call, launcher, to_fill, goal)?;
        }
        if weights.is_some() {
            passes::scores(
                &mut queue,
                &Call { mask: None, bias: None, ..for_weights(call, *weights) },
            )?;
        }
    }
    queue.end_wave();

    for (call, _, weights) in calls.iter().filter(|(.., weights)| weights.is_some()) {
        let in_place = Call { first: None, k: None, ..for_weights(call, *weights) };
        passes::reduce(&mut queue, &in_place, &softmax::standard(hardware), 1, Goal::Results)?;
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
    goal: Goal,
) -> Result<Schedule> {
    let mut queue = Queue::new(hardware, false);
    if problem.rows() > 0 {
        let call = Call::new(
            problem,
            &[],
            inputs,
            outputs,
            small::gather(&mut queue, problem, inputs, &[], 0)?,
        );
        queue.end_wave();
        let columns = *records.layout.shape().last().expect("a row's records");
        passes::merge(&mut queue, &call, records.operand(&[], call.whole().shape(columns)), goal)?;
    }
    Ok(queue.finish())
}

fn for_weights<'a>(call: &Call<'a>, out: Option<Operand>) -> Call<'a> {
    Call { v: None, out, stats: None, value_dim: 0, wanted: Stats::empty(), ..call.clone() }
}
