//! A step of a streaming cache: evict, append and attend, a part of the chunk at a time.
//!
//! A head's slots are its kept tokens, then a ring. Kernels number the tokens held in order, so the
//! policy is an ordinary mask on them. The kept keys and the ring are two passes, whose records merge.

use super::block::Block;
use super::call::Call;
use super::fit::{Piece, unbindable};
use super::operand::{BufferId, Operand, Placed, STRIP_BYTES};
use super::queue::{Queue, Schedule};
use super::step::{Dispatch, Slot, view_of};
use super::{Task, passes, ranges, small};
use crate::gpu::kernels::{Hardware, Launcher};
use crate::gpu::segment::NONE;
use crate::gpu::shader::Constant::{Count, Flag};
use crate::gpu::shader::{Role, source};
use crate::spec::Problem;
use crate::{CacheConfig, Result};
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

/// What a kernel needs to find tokens in a cache.
#[derive(Clone, Copy)]
pub struct Ring {
    /// Each sequence's start and count of evicted tokens; none for the pass over the kept keys.
    pub starts: Option<Operand>,
    pub slots: usize,
    /// The slot of a query once the cache is full.
    pub last_slot: usize,
}

pub fn lower(
    hardware: &Hardware,
    config: &CacheConfig,
    store: &Store,
    task: &Task<'_>,
) -> Result<Schedule> {
    let Task { problem, launcher, inputs, outputs, .. } = task;
    let (problem, mut queue) = (&config.for_shrunk(problem), Queue::new(hardware, false));
    if problem.queries == 0 {
        return Ok(queue.finish());
    }
    let chunk = Call::new(
        problem,
        &[],
        inputs,
        outputs,
        small::gather(&mut queue, problem, inputs, &[], 0)?,
    );
    let mut per_sequence =
        |words| queue.reserve_small("query_lengths", [config.batch, 1, 1, words]);
    let (key_lengths, query_lengths, starts) =
        (per_sequence(1)?, per_sequence(1)?, per_sequence(3)?);
    queue.end_wave();

    let slots = store.k.layout.shape()[2];
    let last_slot = config.window.map_or(slots, |window| config.kept() + window - 1);
    let ring = Ring { starts: Some(starts), slots: slots - config.kept(), last_slot };
    // A part's rotated queries and its records each have two rows a query.
    let token_bytes =
        8 * (config.batch * problem.heads * config.head_dim.max(chunk.record_words())) as u64;
    let at_once = config.tokens_at_once.min((STRIP_BYTES / token_bytes.max(1)).max(1) as usize);
    for first in (0..problem.queries).step_by(at_once) {
        let tokens = first..problem.queries.min(first + at_once);
        let on_cache =
            Problem { queries: tokens.len(), keys: slots, held_keys: 0..slots, ..problem.clone() };
        let mut part = part_of(&chunk, &on_cache, &tokens);
        (part.small.key_lengths, part.small.query_lengths, part.ring) =
            (Some(key_lengths), Some(query_lengths), Some(ring));

        let block = Block { heads: 0..config.kv_heads, group: 1, ..part.block.clone() };
        let of_kv_heads = Call { block, ..part.clone() };
        queue.push([advance(&of_kv_heads, store, chunk.small.query_lengths, first)]);
        queue.end_wave();
        let queries = append(&mut queue, config, store, &part, &of_kv_heads)?;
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
        &mut part.first,
        &mut part.k,
        &mut part.v,
        &mut part.out,
        &mut part.stats,
        &mut part.small.temperature,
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

fn advance(
    part: &Call<'_>,
    store: &Store,
    arrivals: Option<Operand>,
    first_token: usize,
) -> Dispatch {
    let mut dispatch =
        part.reduction(source!("advance"), &part.block, Vec::new(), part.block.batch.len(), 1);
    let small = dispatch.operands[0].operand;
    dispatch.operands =
        vec![Slot::of_rows(Role::Out, small), Slot::of_rows(Role::Stats, whole(&store.counters))];
    dispatch.segment.arrivals = arrivals.map_or(NONE, |lengths| view_of(&lengths, 0).offset);
    dispatch.segment.first_query = first_token as u32;
    dispatch
}

/// Returns the queries for the ring, and those for the kept keys.
fn append(
    queue: &mut Queue<'_>,
    config: &CacheConfig,
    store: &Store,
    part: &Call<'_>,
    of_kv_heads: &Call<'_>,
) -> Result<[Operand; 2]> {
    let hardware = queue.hardware;
    let pairs = store.frequencies.layout.shape()[0];
    let mut copy = |call: &Call<'_>, from: Operand, to: Operand, pairs: usize, is_queries: bool| {
        let dispatch = |Piece { block, .. }: &Piece| {
            let to =
                to.part([block.batch.clone(), block.heads.clone(), 0..to.shape[2], 0..to.shape[3]]);
            let to = Slot {
                axes: [Some(0), Some(1), None, None],
                ..Slot::of_rows(Role::Out, to).in_fours()
            };
            let slots = vec![
                Slot::of_rows(Role::Q, block.rows_of(from)),
                Slot::of_rows(Role::K, whole(&store.frequencies)),
                to,
            ];
            let mut dispatch = call.reduction(
                source!("rotate"),
                block,
                slots,
                block.rows() * from.shape[3].div_ceil(4),
                1,
            );
            let adjacent = config.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs);
            dispatch.constants.extend([
                ("PAIRS", Count(pairs as u32)),
                ("ADJACENT", Flag(adjacent)),
                ("QUERIES", Flag(is_queries)),
                ("HALVES", Flag(pairs > 0 && config.shrinking()[usize::from(!is_queries)] < 1.0)),
            ]);
            dispatch
        };
        let pieces = Piece::whole(call)
            .fit(hardware, |piece| unbindable(dispatch(piece).operands, hardware))?;
        pieces
            .iter()
            .filter(|piece| piece.block.rows() > 0)
            .for_each(|piece| queue.push([dispatch(piece)]));
        Ok::<_, crate::Error>(())
    };

    copy(of_kv_heads, part.k.expect("checked"), whole(&store.k), pairs, false)?;
    copy(of_kv_heads, part.v.expect("checked"), whole(&store.v), 0, false)?;
    let q = part.first.expect("checked");
    if pairs == 0 {
        return Ok([q; 2]);
    }
    // In f32, so that only the keys are rounded again.
    let [batch, heads, tokens, features] = q.shape;
    let rotated = Operand::dense(BufferId::Strip(0), 0, [batch, heads, 2 * tokens, features]);
    copy(part, q, rotated, pairs, true)?;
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
    let kept = part.problem.keys - ring.slots;
    let records = Operand::dense(BufferId::Strip(1), 0, part.block.shape(2 * words));
    let passes = [(kept..part.problem.keys, ring), (0..kept, Ring { starts: None, ..ring })];
    for (index, (held_keys, ring)) in
        passes.into_iter().enumerate().filter(|(_, (held, _))| !held.is_empty())
    {
        let [k, v] = [&store.k, &store.v].map(|tensor| Some(whole(tensor).rows(held_keys.clone())));
        let problem = Problem { held_keys, ..part.problem.clone() };
        let mut pass = Call {
            problem: &problem,
            first: Some(queries[index]),
            k,
            v,
            ring: Some(ring),
            ..part.clone()
        };
        if kept > 0 {
            (pass.stats, pass.keeps_record) =
                (Some(records.columns(index * words..(index + 1) * words)), true);
        }
        if launcher.fallback.is_some() {
            ranges::measure(queue, &mut pass, launcher)?;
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
