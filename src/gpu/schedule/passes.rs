//! The chain of dispatches that each kind of pass makes of a call.

use super::block::Block;
use super::call::Call;
use super::fit::{Obstacle, Piece, unbindable};
use super::operand::{BufferId, Operand};
use super::queue::Queue;
use super::step::Slot;
use crate::Result;
use crate::gpu::kernels::{Hardware, Launcher, softmax};
use crate::gpu::segment::Mode;
use crate::gpu::shader::Role;
use crate::spec::{Problem, record};
use std::ops::Range;

/// How many ways to split the keys for these calls to fill the device between them.
pub fn splits_to_fill<'a>(
    hardware: &Hardware,
    calls: impl IntoIterator<Item = (&'a Call<'a>, &'a Launcher)>,
) -> usize {
    let groups = calls
        .into_iter()
        .map(|(call, launcher)| launcher.division.groups(&call.block, call.problem.keys));
    hardware.groups_to_fill().div_ceil(groups.sum::<u64>().max(1)) as usize
}

/// Runs a kernel that keeps a running state over the keys.
///
/// A row whose keys one workgroup takes is finished there. Otherwise each split leaves a record,
/// and a merge ends the round. Its result joins the next round's records, in the other buffer.
pub fn reduce(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher,
    to_fill: usize,
) -> Result<()> {
    let (hardware, words) = (queue.hardware, call.record_words());
    let splits = |keys: usize| call.splits(hardware, launcher, keys, to_fill);
    // A softmax reads its scores again, once each row's total is known.
    let normalises = call.is_softmax() && !call.keeps_record;
    let records_a_row = |piece: &Piece| match (
        piece.round_keys < call.problem.held_keys.len(),
        splits(piece.round_keys),
    ) {
        (true, splits) => [splits + 1; 2],
        (false, 1) if call.totals.is_none() => [0, 0],
        (false, splits) => [splits, normalises.into()],
    };
    let scratch = |piece: &Piece| {
        records_a_row(piece).map(|records| (piece.block.rows() * records * words * 4) as u64)
    };
    let pieces = Piece::whole(call).fit(hardware, |piece| {
        let (first, bytes) = (call.problem.held_keys.start, scratch(piece));
        let keys = first..call.problem.held_keys.end.min(first + piece.round_keys);
        let too_much = || (!queue.has_room_for(bytes)).then_some(Obstacle::Scratch(bytes[0]));
        let totals =
            call.totals.map(|totals| Slot::of_rows(Role::Stats, piece.block.rows_of(totals)));
        unbindable(call.slots(&piece.block, &keys).into_iter().chain(totals), hardware)
            .or_else(too_much)
    })?;

    for piece in pieces {
        let (block, rounds, counts) = (&piece.block, piece.rounds(call), records_a_row(&piece));
        let record = record_of(call, block);
        if normalises {
            let sample = call.dispatch(launcher, block, &rounds[0], 1, None);
            [false, true]
                .into_iter()
                .for_each(|wide| queue.keep_ready(sample.clone().with_wide_rows(wide)));
        }
        if counts[0] == 0 {
            let dispatch = |launcher| call.dispatch(launcher, block, &rounds[0], 1, record);
            queue.push(launcher.with_fallback().map(dispatch));
            queue.keep_ready(call.merge(
                block,
                Operand::dense(BufferId::Scratch(0), 0, block.shape(words)),
                record,
            ));
            continue;
        }
        let starts = queue.reserve(scratch(&piece));
        let records = |round: usize, first: usize, end: usize| {
            let buffer = round % 2;
            let all = Operand::dense(
                BufferId::Scratch(buffer),
                starts[buffer],
                block.shape(counts[buffer] * words),
            );
            all.columns(first * words..end * words)
        };
        let mut chain = Vec::new();
        for (round, keys) in rounds.iter().enumerate() {
            let (carried, splits) = (round.min(1), splits(keys.len()));
            let own = records(round, carried, carried + splits);
            let dispatch =
                |launcher| call.dispatch(launcher, block, keys, splits, Some((Mode::Partial, own)));
            chain.extend(launcher.with_fallback().map(dispatch));
            let goes_on = normalises || round + 1 < rounds.len();
            let to = goes_on.then(|| (Mode::Partial, records(round + 1, 0, 1))).or(record);
            let all = records(round, 0, carried + splits);
            chain.push(call.merge(block, all, to));
            if let Some(totals) = call.totals.filter(|_| round + 1 == rounds.len()) {
                chain.push(call.merge(block, all, Some((Mode::Totals, block.rows_of(totals)))));
            }
        }
        if normalises {
            let total = records(rounds.len(), 0, 1);
            chain.extend(call.stats.map(|_| call.merge(block, total, None)));
            let total = Some((Mode::Normalise, total));
            chain.extend(
                rounds
                    .iter()
                    .map(|keys| call.dispatch(launcher, block, keys, splits(keys.len()), total)),
            );
        }
        queue.push(chain);
    }
    Ok(())
}

/// Writes each call's weights to its `out`, and ends the wave.
pub fn weights(queue: &mut Queue<'_>, calls: &[Call<'_>]) -> Result<()> {
    for call in with_scores(queue, calls)? {
        reduce(queue, &call, &softmax::standard(queue.hardware), 1)?;
    }
    queue.end_wave();
    Ok(())
}

/// Writes the weights of a call whose rows see no key outside these one or two ranges, and ends the
/// wave. Each range has its own view to write to. `records` has room for two records a row, and
/// `totals` for one.
pub fn weights_in_ranges(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    ranges: &[(Range<usize>, Operand)],
    [records, totals]: [Operand; 2],
) -> Result<()> {
    let held =
        |(keys, _): &(Range<usize>, _)| Problem { held_keys: keys.clone(), ..call.problem.clone() };
    let problems: Vec<_> = ranges.iter().map(held).collect();
    let parts = problems.iter().zip(ranges).map(|(problem, (keys, out))| Call {
        problem,
        k: call.k.map(|k| k.rows(keys.clone())),
        out: Some(*out),
        ..call.clone()
    });
    let parts: Vec<_> = parts.collect();
    if parts.len() == 1 {
        return weights(queue, &parts);
    }

    let (softmaxes, launcher) = (with_scores(queue, &parts)?, softmax::standard(queue.hardware));
    for (index, part) in softmaxes.iter().enumerate() {
        let own = records.columns(index * record::WORDS..(index + 1) * record::WORDS);
        reduce(
            queue,
            &Call { stats: Some(own), keeps_record: true, ..part.clone() },
            &launcher,
            1,
        )?;
    }
    queue.end_wave();
    merge(queue, &Call { stats: Some(totals), keeps_record: true, ..call.clone() }, records)?;
    queue.end_wave();
    for part in &softmaxes {
        each_pair(queue, part, &launcher, Some(totals))?;
    }
    queue.end_wave();
    Ok(())
}

/// Writes any dot products where their weights will go, and ends the wave. Returns the softmaxes
/// that are left to do.
fn with_scores<'a>(queue: &mut Queue<'_>, calls: &[Call<'a>]) -> Result<Vec<Call<'a>>> {
    let calls = calls.iter().filter(|call| call.problem.keys > 0);
    for call in calls.clone().filter(|call| call.k.is_some()) {
        let mut products = Call { mask: None, bias: None, ..call.clone() };
        products.hiding.floors = None;
        each_pair(queue, &products, &softmax::scores_launcher(), None)?;
    }
    queue.end_wave();
    let in_place = |call: &Call<'a>| Call {
        first: call.first.filter(|_| call.k.is_none()),
        k: None,
        ..call.clone()
    };
    Ok(calls.map(in_place).collect())
}

fn record_of(call: &Call<'_>, block: &Block) -> Option<(Mode, Operand)> {
    call.stats.filter(|_| call.keeps_record).map(|stats| (Mode::Partial, block.rows_of(stats)))
}

/// Writes each dot product to the call's `out`, or with `totals` each weight.
fn each_pair(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher,
    totals: Option<Operand>,
) -> Result<()> {
    let (hardware, first) = (queue.hardware, call.problem.held_keys.start);
    let totals = |block: &Block| totals.map(|totals| block.rows_of(totals));
    let obstacle = |piece: &Piece| {
        let slots = call.slots(&piece.block, &(first..first + piece.round_keys));
        let totals = totals(&piece.block).map(|totals| Slot::of_rows(Role::Stats, totals));
        unbindable(slots.into_iter().chain(totals), hardware)
    };
    for piece in Piece::whole(call).fit(hardware, obstacle)? {
        let totals = totals(&piece.block).map(|totals| (Mode::Normalise, totals));
        for keys in piece.rounds(call) {
            let splits = keys.len().div_ceil(launcher.most_keys);
            queue.push([call.dispatch(launcher, &piece.block, &keys, splits, totals)]);
        }
    }
    Ok(())
}

/// Merges records that the caller brought.
pub fn merge(queue: &mut Queue<'_>, call: &Call<'_>, records: Operand) -> Result<()> {
    let hardware = queue.hardware;
    let dispatch = |piece: &Piece| {
        call.merge(&piece.block, piece.block.rows_of(records), record_of(call, &piece.block))
    };
    for piece in
        Piece::whole(call).fit(hardware, |piece| unbindable(dispatch(piece).operands, hardware))?
    {
        queue.push([dispatch(&piece)]);
    }
    Ok(())
}
