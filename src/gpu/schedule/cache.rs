//! A step of a streaming cache: evict, append and attend, a part of the chunk at a time.
//!
//! A head's slots are its kept tokens, then a ring. Kernels number the tokens held in order, so the
//! cache's window is an ordinary mask on them. The kept keys and the ring are two passes, whose
//! records merge.

use super::queue::{Queue, Schedule};
use super::task::Task;
use super::{bf16_ranges, pack, passes};
use crate::error::Result;
use crate::gpu::dispatch::{Block, BufferId, Call, Operand, Placed, Ring, STRIP_BYTES};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::cache::advance;
use crate::gpu::kernels::cache::rotate::{self, Rotation};
use crate::spec::{CacheConfig, Problem};
use std::ops::Range;

/// Where a cache's tensors lie.
pub struct Store {
    /// `[batch, kv_heads, slots, features]`, as `v` is.
    pub k: Placed,
    pub v: Placed,
    /// `[batch, 1, 1, 4]`.
    pub counters: Placed,
    /// `[pairs, 2]`: a low and a high word.
    pub frequencies: Placed,
}

pub fn lower(
    hardware: &Hardware,
    config: &CacheConfig,
    store: &Store,
    task: &Task<'_>,
) -> Result<Schedule> {
    let Task { problem, launcher, inputs, outputs, .. } = task;
    let (problem, mut queue) = (&config.for_stored(problem), Queue::new(hardware, false));
    if problem.queries == 0 {
        return Ok(queue.finish());
    }
    let chunk = Call::new(
        problem,
        &[],
        inputs,
        outputs,
        pack::small_tensors(&mut queue, problem, inputs, &[], 0)?,
    );
    let mut per_sequence =
        |words| queue.reserve_packed("query_lengths", [config.batch, 1, 1, words]);
    let (key_lengths, query_lengths, states) =
        (per_sequence(1)?, per_sequence(1)?, per_sequence(3)?);
    queue.end_wave();

    let slots = store.k.layout.shape()[2];
    let last_slot = config.window.map_or(slots, |window| config.kept() + window - 1);
    let ring = Ring { states, kept_slots: config.kept(), slots: slots - config.kept(), last_slot };
    // A part's rotated queries and its records each have two rows a query.
    let token_bytes =
        8 * (config.batch * problem.heads * config.head_dim.max(chunk.record_words())) as u64;
    let at_once = config.tokens_at_once.min((STRIP_BYTES / token_bytes.max(1)).max(1) as usize);
    for first in (0..problem.queries).step_by(at_once) {
        let tokens = first..problem.queries.min(first + at_once);
        let on_cache =
            Problem { queries: tokens.len(), keys: slots, held_keys: 0..slots, ..problem.clone() };
        let mut part = part_of(&chunk, &on_cache, &tokens);
        (part.packed.key_lengths, part.packed.query_lengths, part.ring) =
            (Some(key_lengths), Some(query_lengths), Some(ring));

        queue.push([advance::dispatch(
            &part,
            whole(&store.counters),
            chunk.packed.query_lengths,
            first,
        )]);
        queue.end_wave();
        let queries = append(&mut queue, config, store, &part)?;
        queue.end_wave();
        if problem.heads > 0 {
            attend(&mut queue, store, &part, launcher, queries)?;
        }
    }
    Ok(queue.finish())
}

fn part_of<'a>(chunk: &Call<'a>, problem: &'a Problem, tokens: &Range<usize>) -> Call<'a> {
    let mut part = Call {
        problem,
        block: Block { queries: 0..tokens.len(), ..chunk.block.clone() },
        ..chunk.clone()
    };
    let per_token = [
        &mut part.q,
        &mut part.k,
        &mut part.v,
        &mut part.out,
        &mut part.stats,
        &mut part.packed.temperature,
    ];
    per_token.into_iter().flatten().for_each(|tensor| *tensor = tensor.rows(tokens.clone()));
    part
}

fn whole(tensor: &Placed) -> Operand {
    let shape = tensor.layout.shape();
    tensor.operand(
        &[],
        std::array::from_fn(|axis| {
            (axis + shape.len()).checked_sub(4).map_or(1, |axis| shape[axis])
        }),
    )
}

/// Returns the queries for the ring, and those for the kept keys.
fn append(
    queue: &mut Queue<'_>,
    config: &CacheConfig,
    store: &Store,
    part: &Call<'_>,
) -> Result<[Operand; 2]> {
    let (pairs, frequencies) = (store.frequencies.layout.shape()[0], whole(&store.frequencies));
    let rotation = |pairs: usize, are_queries: bool| Rotation {
        pairs,
        adjacent: config.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs),
        are_queries,
        halves: pairs > 0 && config.key_shrinking() < 1.0,
    };
    let mut copy = |from: Operand, to: Operand, rotation: Rotation| {
        queue.push_fitted(&Block::of_rows(from.shape), |block| {
            rotate::dispatch(part, block, &rotation, [from, frequencies, to])
        })
    };

    let [q, k, v] = [part.q, part.k, part.v].map(|tensor| tensor.expect("checked"));
    copy(k, whole(&store.k), rotation(pairs, false))?;
    copy(v, whole(&store.v), rotation(0, false))?;
    if pairs == 0 {
        return Ok([q; 2]);
    }
    // In f32, so that only the keys are rounded again.
    let [batch, heads, tokens, features] = q.shape;
    let rotated = Operand::dense(BufferId::Strip(0), 0, [batch, heads, 2 * tokens, features]);
    copy(q, rotated, rotation(pairs, true))?;
    Ok([rotated.rows(0..tokens), rotated.rows(tokens..2 * tokens)])
}

fn attend(
    queue: &mut Queue<'_>,
    store: &Store,
    part: &Call<'_>,
    launcher: &Launcher,
    queries: [Operand; 2],
) -> Result<()> {
    let (ring, words) = (part.ring.expect("set for every part"), part.record_words());
    let kept = ring.kept_slots;
    let records = Operand::dense(BufferId::Strip(1), 0, part.block.shape(2 * words));
    let passes = [kept..part.problem.keys, 0..kept].into_iter().enumerate();
    for (index, held_keys) in passes.filter(|(_, held)| !held.is_empty()) {
        let [k, v] = [&store.k, &store.v].map(|tensor| Some(whole(tensor).rows(held_keys.clone())));
        let problem = Problem { held_keys, ..part.problem.clone() };
        let mut pass = Call { problem: &problem, q: Some(queries[index]), k, v, ..part.clone() };
        if kept > 0 {
            (pass.stats, pass.keeps_record) =
                (Some(records.columns(index * words..(index + 1) * words)), true);
        }
        if launcher.fallback.is_some() {
            bf16_ranges::measure(queue, &mut pass, launcher)?;
            queue.end_wave();
        }
        passes::reduce(
            queue,
            &pass,
            launcher,
            passes::splits_to_fill(queue.hardware, [(&pass, launcher)]),
        )?;
    }
    queue.end_wave();
    if kept > 0 {
        passes::merge(queue, part, records)?;
        queue.end_wave();
    }
    Ok(())
}
