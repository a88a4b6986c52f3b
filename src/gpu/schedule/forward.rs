//! The forward pass of a batch of calls, and the second passes that their statistics need.

use super::queue::Queue;
use super::task::{Placement, Task};
use super::{key_stats, passes, summaries};
use crate::error::Result;
use crate::gpu::dispatch::Call;
use crate::spec::{KeyPlaces, Operation};
use ndarray::Dimension;

pub fn lower(queue: &mut Queue<'_>, calls: &[Placement<'_>]) -> Result<()> {
    let runs = |task: &Task<'_>| task.problem.runs_forward() || task.repeats_forward;
    let calls = calls.iter().filter(move |placed| runs(placed.task));
    let with_rows = calls.clone().filter(|placed| placed.call.block.rows() > 0);
    let launched = calls.clone().map(|placed| (&placed.call, placed.task.launcher));
    let to_fill = passes::splits_to_fill(queue.hardware, launched);

    let (mut with_weights, mut to_finish) = (Vec::new(), Vec::new());
    for Placement { call, task, saved, .. } in with_rows {
        let is_attention = task.problem.operation == Operation::Attention;
        if let Some(saved) = *saved {
            // A softmax runs again below, and makes these then.
            let normalisers = call.normalisers.filter(|_| is_attention);
            let top = call.top.filter(|_| is_attention);
            passes::reduce(
                queue,
                &Call { normalisers, top, ..call.recording(saved) },
                task.launcher,
                to_fill,
            )?;
        }
        let top_keys = call.top.map(|[keys, _]| keys);
        let results = [call.stats, call.out, call.weights, call.normalisers, top_keys];
        match saved.filter(|_| is_attention) {
            Some(saved) => to_finish.extend(call.stats.or(call.out).map(|_| (call, saved))),
            None if results.iter().any(Option::is_some) => {
                passes::reduce(queue, call, task.launcher, to_fill)?;
            }
            None => {}
        }
        if let Some(weights) = task.outputs.weights.as_ref().filter(|_| is_attention) {
            let weights = Some(weights.operand(&[], call.block.shape(task.problem.keys)));
            with_weights.push(Call { weights, ..call.without_results() });
        }
    }
    queue.end_wave();
    for (call, saved) in to_finish {
        passes::merge(queue, &Call { top: None, ..call.clone() }, saved)?;
    }
    passes::weights(queue, &with_weights)?;

    for Placement { call, task, outer, .. } in calls {
        summaries::lower(queue, call, &task.outputs)?;
        if let Some(key_stats) =
            task.outputs.key_stats.as_ref().filter(|stats| stats.layout.bytes() > 0)
        {
            let [batch, heads, _, keys] = call.block.shape(task.problem.keys);
            let [batch, keys] = match (&task.problem.key_places, task.problem.packing) {
                (&KeyPlaces::Packed { total, .. }, _) => [1, total],
                (_, packing) => [packing.map_or(batch, |packing| packing.sequences), keys],
            };
            let columns = task.problem.stats().per_key().names().count();
            key_stats::sum_over_queries(
                queue,
                call,
                task.launcher,
                key_stats.operand(outer.slice(), [batch, heads, keys, columns]),
            )?;
        }
    }
    Ok(())
}
