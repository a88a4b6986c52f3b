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
    let splits = |keys: usize| launcher.division.splits(call, keys, launcher.most_keys, to_fill);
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
            .or_else(|| piece.too_much_work(call, hardware))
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
            queue.push([call.dispatch(launcher, block, &rounds[0], 1, record)]);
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
            chain.push(call.dispatch(launcher, block, keys, splits, Some((Mode::Partial, own))));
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
    let calls = calls.iter().filter(|call| call.problem.keys > 0);
    for call in calls.clone().filter(|call| call.k.is_some()) {
        scores(queue, &Call { mask: None, bias: None, ..call.clone() })?;
    }
    queue.end_wave();
    for call in calls {
        // Dot products are turned into weights in place.
        let call = Call { first: call.first.filter(|_| call.k.is_none()), k: None, ..call.clone() };
        reduce(queue, &call, &softmax::standard(queue.hardware), 1)?;
    }
    queue.end_wave();
    Ok(())
}

fn record_of(call: &Call<'_>, block: &Block) -> Option<(Mode, Operand)> {
    call.stats.filter(|_| call.keeps_record).map(|stats| (Mode::Partial, block.rows_of(stats)))
}

/// Writes each dot product to the call's `out`.
fn scores(queue: &mut Queue<'_>, call: &Call<'_>) -> Result<()> {
    let (hardware, launcher) = (queue.hardware, softmax::scores_launcher());
    let obstacle = |piece: &Piece| {
        unbindable(call.slots(&piece.block, &(0..piece.round_keys)), hardware)
            .or_else(|| piece.too_much_work(call, hardware))
    };
    for piece in Piece::whole(call).fit(hardware, obstacle)? {
        for keys in piece.rounds(call) {
            queue.push([call.dispatch(
                &launcher,
                &piece.block,
                &keys,
                keys.len().div_ceil(launcher.most_keys),
                None,
            )]);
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
