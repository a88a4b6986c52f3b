//! Lowers checked calls to steps over buffer ranges. It is plain arithmetic, and touches no device.

mod backward;
mod bf16_ranges;
pub mod cache;
mod fit;
mod forward;
mod gradient_pass;
mod key_stats;
mod mask_scan;
mod mask_tiles;
mod measures;
mod pack;
mod pair_sums;
mod passes;
mod queue;
mod search;
mod step;
mod storage;
mod strip;
mod summaries;
mod task;
mod work;

pub use queue::Schedule;
pub use step::Step;
pub use task::Task;

use crate::error::Result;
use crate::gpu::dispatch::{Call, Intermediate, Placed};
use crate::gpu::hardware::Hardware;
use crate::gpu::tensor::{OutputKind, Outputs};
use crate::spec::{CheckedMeasure, Inputs, Problem, record};
use backward::Backward;
use ndarray::Dimension;
use queue::Queue;
use task::Placement;

pub fn lower(hardware: &Hardware, tasks: &[Task<'_>], kind: &OutputKind) -> Result<Schedule> {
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
            let packed = pack::small_tensors(&mut queue, problem, inputs, outer.slice(), flat)?;
            let results =
                if matches!(kind, OutputKind::Measure(..)) { &Outputs::default() } else { outputs };
            let mut call = Call::new(problem, outer.slice(), inputs, results, packed);
            storage::check_places(&mut queue, &mut call, inputs)?;
            storage::pack_scales_if_need_be(&mut queue, &mut call)?;
            call.normalisers = outputs.key_stats.as_ref().map(|_| {
                queue.reserve_intermediate(Intermediate::Normalisers, call.block.shape(2))
            });
            let shape = call.block.shape(record::WORDS + call.value_dim);
            let given = inputs.saved.as_ref().filter(|_| !task.repeats_forward);
            let saved = match given.or(outputs.saved.as_ref()) {
                Some(saved) => Some(saved.operand(outer.slice(), shape)),
                None => problem
                    .backward
                    .as_ref()
                    .map(|_| queue.reserve_intermediate(Intermediate::Records, shape)),
            };
            calls.push(Placement { call, task, outer, saved });
        }
    }
    queue.end_wave();
    // The other measures run no attention kernel.
    let attends = !matches!(kind, OutputKind::Measure(measure, _) if !matches!(measure, CheckedMeasure::Temperatures(_)));
    for Placement { call, task, .. } in &mut calls {
        if attends {
            bf16_ranges::measure(&mut queue, call, task.launcher)?;
        }
        mask_scan::find(&mut queue, call)?;
        mask_tiles::find(&mut queue, call, task.mask_tiles.as_ref())?;
    }
    queue.end_wave();

    if let OutputKind::Measure(measure, lengths) = kind {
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

/// Merges `records`, each of which has one or more side by side for each row. Of `inputs` only
/// `sink` is used.
pub fn lower_merge(
    hardware: &Hardware,
    problem: &Problem,
    records: &[Placed],
    inputs: &Inputs<Placed>,
    outputs: &Outputs<Placed>,
) -> Result<Schedule> {
    let mut queue = Queue::new(hardware, false);
    if problem.rows() == 0 {
        return Ok(queue.finish());
    }
    let packed = pack::small_tensors(&mut queue, problem, inputs, &[], 0)?;
    let call = Call::new(problem, &[], inputs, outputs, packed);
    let rows_of = |records: &Placed| {
        let columns = *records.layout.shape().last().expect("a row's records");
        records.operand(&[], call.block.shape(columns))
    };
    queue.end_wave();
    let all = match records {
        [together] => rows_of(together),
        // A kernel has too few bindings for any number of tensors, so they are brought together.
        _ => {
            let words = call.record_words();
            let shape = call.block.shape(records.len() * words);
            let all = queue.reserve_intermediate(Intermediate::Records, shape);
            for (index, own) in records.iter().enumerate() {
                let stats = Some(all.columns(index * words..(index + 1) * words));
                passes::merge(
                    &mut queue,
                    &Call { stats, keeps_record: true, ..call.clone() },
                    rows_of(own),
                )?;
            }
            queue.end_wave();
            all
        }
    };
    passes::merge(&mut queue, &call, all)?;
    Ok(queue.finish())
}
