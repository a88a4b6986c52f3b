//! Measures, which go through the weights a strip at a time.

use super::fit::{Obstacle, Piece, unbindable};
use super::pack;
use super::queue::Queue;
use super::strip::{Lengths, StripKeys};
use super::task::Task;
use super::{mask_scan, passes, search};
use crate::error::{Error, Result};
use crate::functions::hull;
use crate::gpu::dispatch::{Block, BufferId, Call, Dispatch, Intermediate, Operand, STRIP_BYTES};
use crate::gpu::kernels::measures::{pool, variation};
use crate::spec::Problem;
use crate::spec::{CheckedMeasure, record};
use std::ops::Range;

/// A strip with fewer weights than this costs more in dispatches than halving it could save.
const FEWEST_PAIRS_TO_HALVE: u64 = 1 << 19;
/// Of a strip, so that its records take no more than 4 MiB or so.
const MOST_ROWS: usize = 1 << 16;

pub fn lower(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    task: &Task<'_>,
    measure: &CheckedMeasure,
    lengths: &[Lengths],
) -> Result<()> {
    let result = task.outputs.stats.as_ref().expect("a measure's result");
    let call = call.without_results();
    let [batch, heads, _, keys] = call.block.shape(call.problem.keys);
    match measure {
        CheckedMeasure::Weights { heads, queries } => {
            let to = result.operand(&[], [batch, heads.len(), queries.len(), keys]);
            chosen_weights(queue, &call, heads, queries, to)
        }
        &CheckedMeasure::Pooled([down, across]) => {
            let picture = result.operand(&[], [batch, heads, down, across]);
            in_strips(queue, [&call], lengths, |block, keys, [strip]| {
                pool::dispatches(call.problem, block, strip, (keys.kept, &keys.band), picture)
            })
        }
        CheckedMeasure::Variation(other) => {
            let mask_tiles =
                call.mask_tiles.filter(|_| other.mask_tiles == call.problem.mask_tiles);
            let mut other = Call { problem: other, mask_tiles, ..call.clone() };
            // Its functions may read other tables.
            other.packed = pack::small_tensors(queue, other.problem, &task.inputs, &[], 0)?;
            queue.end_wave();
            mask_scan::find(queue, &mut other)?;
            queue.end_wave();
            let calls = [&call, &other];
            let per_row = result.operand(&[], call.block.shape(1));
            in_strips(queue, calls, lengths, |block, _, strips| {
                vec![variation::dispatch(block, strips, per_row)]
            })
        }
        &CheckedMeasure::Temperatures(target) => search::lower(queue, &call, task, target),
    }
}

fn chosen_weights(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    heads: &Range<usize>,
    queries: &Range<usize>,
    to: Operand,
) -> Result<()> {
    let chosen = Block { heads: heads.clone(), queries: queries.clone(), ..call.block.clone() };
    let weights = Some(to.starting_at(&chosen));
    let calls = chosen.kv_heads().map(|kv_head| {
        let heads =
            heads.start.max(kv_head * chosen.group)..heads.end.min((kv_head + 1) * chosen.group);
        Call { block: Block { heads, ..chosen.clone() }, weights, ..call.clone() }
    });
    passes::weights(queue, &calls.collect::<Vec<_>>())
}

/// Writes the calls' weights for a few rows at a time, and lets `consume` read them.
fn in_strips<const N: usize>(
    queue: &mut Queue<'_>,
    calls: [&Call<'_>; N],
    lengths: &[Lengths],
    consume: impl Fn(&Block, &StripKeys, [Operand; N]) -> Vec<Dispatch>,
) -> Result<()> {
    let (hardware, total) = (queue.hardware, calls[0].problem.keys);
    let rules = calls.map(|call| call.problem.options.mask.keep_first(call.most_kept_keys()));
    let room = STRIP_BYTES.min(hardware.binding_bytes() - hardware.alignment());
    let row_bytes = 4 * total as u64;
    Error::check_limit("a row of weights, in bytes,", row_bytes, "strip_bytes", room)?;
    let keys_of = |block: &Block| {
        let allowed = hull(calls.map(|call| keys_in_tiles(call.problem, block)));
        StripKeys::seen_by(block, (total, allowed), &rules, lengths)
    };
    let pairs = |block: &Block| block.rows() as u64 * keys_of(block).columns().max(1) as u64;
    let strips = |block: &Block, keys: &StripKeys| {
        let shape = block.shape(keys.columns());
        std::array::from_fn(|index| Operand::dense(BufferId::Strip(index), 0, shape))
    };
    let pieces = Piece::whole(calls[0]).fit(hardware, |Piece { block, .. }| {
        let (keys, all) = (keys_of(block), pairs(block));
        let halving_saves_a_fifth = || block.halves(2).iter().map(pairs).sum::<u64>() < all / 5 * 4;
        if all >= FEWEST_PAIRS_TO_HALVE && block.queries.len() > 1 && halving_saves_a_fifth() {
            return Some(Obstacle::Queries);
        }
        if 4 * all > room || block.rows() > MOST_ROWS {
            return Some(Obstacle::Scratch(4 * all));
        }
        let dispatches = consume(block, &keys, strips(block, &keys));
        dispatches.iter().find_map(|dispatch| unbindable(dispatch, hardware))
    })?;

    let rows = pieces.iter().map(|piece| piece.block.rows()).max().unwrap_or(0);
    let [records, totals] = [(Intermediate::Records, 2), (Intermediate::Normalisers, 1)]
        .map(|(kind, count)| queue.reserve_intermediate(kind, [1, 1, rows, count * record::WORDS]));
    for Piece { block, .. } in pieces {
        let keys = keys_of(&block);
        let strips: [Operand; N] = strips(&block, &keys);
        let of_block = |all: Operand| {
            Operand::dense(all.buffer, all.start, block.shape(all.shape[3])).starting_at(&block)
        };
        for (&call, strip) in calls.iter().zip(strips) {
            let call = Call { block: block.clone(), ..call.clone() };
            let ranges = keys.views(strip.starting_at(&block));
            passes::weights_in_ranges(queue, &call, &ranges, [records, totals].map(of_block))?;
        }
        consume(&block, &keys, strips).into_iter().for_each(|dispatch| queue.push([dispatch]));
        queue.end_wave();
    }
    Ok(())
}

/// It has every key that the mask function's tiles let the block see.
fn keys_in_tiles(problem: &Problem, block: &Block) -> Range<usize> {
    let Some(tiles) = &problem.mask_tiles else { return 0..problem.keys };
    let heads =
        block.batch.clone().flat_map(|b| block.kv_heads().map(move |h| tiles.of_head(b, h)));
    hull(heads.map(|head| head.keys_of(&block.queries)))
}
