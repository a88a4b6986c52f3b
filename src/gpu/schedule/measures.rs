//! Measures, which go through the weights a strip at a time.

use super::block::Block;
use super::call::Call;
use super::fit::{Obstacle, Piece, unbindable};
use super::operand::{BufferId, Kept, Operand, STRIP_BYTES};
use super::queue::Queue;
use super::step::{Dispatch, Slot};
use super::strip::{Lengths, StripKeys};
use super::{Task, hiding, passes, search};
use crate::gpu::shader::{Role, source};
use crate::spec::{CheckedMeasure, record};
use crate::{Error, Result};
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
                pool(&call, block, keys, strip, picture)
            })
        }
        CheckedMeasure::Variation(other) => {
            let mut other = Call { problem: other, ..call.clone() };
            hiding::find(queue, &mut other)?;
            queue.end_wave();
            let calls = [&call, &other];
            let per_row = result.operand(&[], call.block.shape(1));
            in_strips(queue, calls, lengths, |block, keys, [a, b]| {
                let slots = [(Role::Q, a), (Role::K, b), (Role::Out, block.rows_of(per_row))];
                let slots = slots.map(|(role, operand)| Slot::of_rows(role, operand)).into();
                let mut dispatch = call.reduction(
                    source!("variation"),
                    block,
                    slots,
                    block.rows(),
                    keys.columns(),
                );
                dispatch.segment.keys = keys.columns() as u32;
                vec![dispatch]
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
    let out = Some(to.starting_at(&chosen));
    let calls = chosen.kv_heads().map(|kv_head| {
        let heads =
            heads.start.max(kv_head * chosen.group)..heads.end.min((kv_head + 1) * chosen.group);
        Call { block: Block { heads, ..chosen.clone() }, out, ..call.clone() }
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
    let keys_of = |block: &Block| StripKeys::seen_by(block, total, &rules, lengths);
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
        unbindable(dispatches.into_iter().flat_map(|dispatch| dispatch.operands), hardware)
    })?;

    let rows = pieces.iter().map(|piece| piece.block.rows()).max().unwrap_or(0);
    let [records, totals] = [(Kept::Records, 2), (Kept::Totals, 1)]
        .map(|(kind, count)| queue.reserve_kept(kind, [1, 1, rows, count * record::WORDS]));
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

/// A dispatch for each run of cells across, so that those with no weights get few threads.
fn pool(
    call: &Call<'_>,
    block: &Block,
    keys: &StripKeys,
    strip: Operand,
    picture: Operand,
) -> Vec<Dispatch> {
    let ([.., down, across], problem) = (picture.shape, call.problem);
    let cells_of = |tokens: &Range<usize>, cells: usize, len: usize| {
        let cell_of =
            |token: usize| (((token as u64 + 1) * cells as u64 - 1) / len as u64) as usize;
        cell_of(tokens.start)..cell_of(tokens.end - 1) + 1
    };
    let touched = cells_of(&block.queries, down, problem.queries);
    let band = cells_of(&keys.band, across, problem.keys);
    let kept = match keys.kept {
        0 => 0,
        kept => cells_of(&(0..kept), across, problem.keys).end.min(band.start),
    };
    let rows_in_a_cell = problem.queries.div_ceil(down).min(block.queries.len());
    let keys_in_a_cell = problem.keys.div_ceil(across);
    let runs = [
        (0..kept, keys_in_a_cell.min(keys.kept)),
        (kept..band.start, 1),
        (band.clone(), keys_in_a_cell.min(keys.columns())),
        (band.end..across, 1),
    ];
    let dispatch = |(run, keys_in_a_cell): (Range<usize>, usize)| {
        let cells =
            picture.part([block.batch.clone(), block.heads.clone(), touched.clone(), run.clone()]);
        let slots = vec![Slot::of_rows(Role::Q, strip), Slot::of_rows(Role::Out, cells)];
        let (items, terms) = (cells.shape.iter().product(), rows_in_a_cell * keys_in_a_cell);
        let mut dispatch = call.reduction(source!("pool"), block, slots, items, terms);
        let segment = &mut dispatch.segment;
        (segment.first_key, segment.keys) = (keys.band.start as u32, keys.band.len() as u32);
        segment.kept_keys = keys.kept as u32;
        (segment.cells_down, segment.cells_across) = (down as u32, across as u32);
        (segment.first_cell_down, segment.own_cells_down) =
            (touched.start as u32, touched.len() as u32);
        (segment.first_cell_across, segment.own_cells_across) =
            (run.start as u32, run.len() as u32);
        dispatch
    };
    runs.into_iter().filter(|(run, _)| !run.is_empty()).map(dispatch).collect()
}
