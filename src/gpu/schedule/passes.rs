//! The chain of dispatches that each kind of pass makes of a call.

use super::fit::{Obstacle, Piece, unbindable};
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, BufferId, Call, Dispatch, Operand, Pass};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::attention::{merge, merge_top};
use crate::gpu::kernels::common::{Destination, Mode, RowResults};
use crate::gpu::kernels::softmax::{scores, softmax};
use crate::spec::{Problem, record};
use std::ops::Range;

/// How many ways to split the keys for these calls to fill the device between them.
pub fn splits_to_fill<'a>(
    hardware: &Hardware,
    calls: impl IntoIterator<Item = (&'a Call<'a>, &'a Launcher)>,
) -> usize {
    let groups = calls
        .into_iter()
        .map(|(call, launcher)| launcher.groups(call.problem, &call.block, call.problem.keys));
    hardware.groups_to_fill().div_ceil(groups.sum::<u64>().max(1)) as usize
}

/// Runs a kernel that keeps a row state over the keys.
///
/// A row whose keys one workgroup takes is finished there. Otherwise each split leaves a record,
/// and a merge ends the round. Its result joins the next round's records, in the other buffer.
pub fn reduce(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher,
    to_fill: usize,
) -> Result<()> {
    reduce_together(queue, None, call, launcher, to_fill)
}

/// The same, where `earlier` has the same rows against a few other keys. It shares the first round's
/// step and its merge.
pub fn reduce_together(
    queue: &mut Queue<'_>,
    earlier: Option<&Call<'_>>,
    call: &Call<'_>,
    launcher: &Launcher,
    to_fill: usize,
) -> Result<()> {
    let (hardware, words) = (queue.hardware, call.record_words());
    let splits = |keys: usize| call.splits(hardware, launcher, keys, to_fill);
    let earlier_splits = earlier.map_or(0, |earlier| {
        earlier.splits(hardware, launcher, earlier.problem.held_keys.len(), 1)
    });
    // A softmax reads its scores again, once each row's total is known.
    let normalises = call.is_softmax() && !call.keeps_record;
    // Then a row with one split has a record only for the top keys or the normalisers.
    let may_write_out = call.out.is_some()
        && !call.keeps_record
        && (call.top.is_some() || call.normalisers.is_some());
    let records_a_row = |piece: &Piece| match (
        piece.has_several_rounds(call),
        earlier_splits + splits(piece.round_keys),
    ) {
        (true, records) => [records + 1; 2],
        (false, 1) if call.normalisers.is_none() && call.top.is_none() => [0, 0],
        (false, records) => [records, normalises.into()],
    };
    let scratch = |piece: &Piece| {
        records_a_row(piece).map(|records| (piece.block.rows() * records * words * 4) as u64)
    };
    let one_record = |block: &Block| Operand::dense(BufferId::Scratch(0), 0, block.shape(words));
    let pieces = Piece::whole(call).fit(hardware, |piece| {
        let bytes = scratch(piece);
        let too_much = || (!queue.has_room_for(bytes)).then_some(Obstacle::Scratch(bytes[0]));
        let normalisers = || {
            let to = (Mode::Normaliser, piece.block.rows_of(call.normalisers?));
            unbindable(
                &merge::dispatch(call, &piece.block, one_record(&piece.block), Some(to)),
                hardware,
            )
        };
        let first_round = run(launcher, &piece.first_pass(call), None);
        let top = merge_top::dispatches(call, &piece.block, one_record(&piece.block), None);
        let mut dispatches = top.iter().chain([&first_round]);
        dispatches
            .find_map(|dispatch| unbindable(dispatch, hardware))
            .or_else(normalisers)
            .or_else(too_much)
    })?;

    for piece in pieces {
        let (block, counts) = (&piece.block, records_a_row(&piece));
        let rounds = Vec::from_iter(
            piece.passes(call).map(|pass| Pass { splits: splits(pass.keys.len()), ..pass }),
        );
        let record = record_of(call, block);
        if normalises {
            keep_both_alignments_ready(queue, call, launcher, block);
        }
        if may_write_out {
            queue.keep_ready(merge::dispatch(call, block, one_record(block), None));
            queue.keep_ready(merge::statistics(call, block, one_record(block)));
        }
        if counts[0] == 0 {
            queue.push(launcher.with_fallback().map(|launcher| run(launcher, &rounds[0], record)));
            queue.keep_ready(merge::dispatch(call, block, one_record(block), record));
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
        let writes_out = may_write_out && counts[0] == 1;
        let mode = if writes_out { Mode::Finished } else { Mode::Record };
        let recording = |pass: &Pass<'_>, to: Operand| {
            let alone = |launcher| run(launcher, pass, Some((mode, to)));
            let dispatch =
                |launcher| Dispatch { is_one_of_two: earlier.is_some(), ..alone(launcher) };
            Vec::from_iter(launcher.with_fallback().map(dispatch))
        };
        if let Some(earlier) = earlier {
            let pass = earlier.pass(block, &earlier.problem.held_keys, earlier_splits);
            queue.push(recording(&pass, records(0, 0, earlier_splits)));
        }
        for (round, pass) in rounds.iter().enumerate() {
            let (carried, splits) = (if round == 0 { earlier_splits } else { 1 }, pass.splits);
            chain.extend(recording(pass, records(round, carried, carried + splits)));
            let goes_on = normalises || round + 1 < rounds.len();
            let to = goes_on.then(|| (Mode::Record, records(round + 1, 0, 1))).or(record);
            let all = records(round, 0, carried + splits);
            match writes_out {
                true => chain.extend(call.stats.map(|_| merge::statistics(call, block, all))),
                false => chain.push(merge::dispatch(call, block, all, to)),
            }
            let next = (round + 1 < rounds.len()).then(|| records(round + 1, 0, 1));
            chain.extend(merge_top::dispatches(call, block, all, next));
            if let Some(normalisers) = call.normalisers.filter(|_| round + 1 == rounds.len()) {
                chain.push(merge::dispatch(
                    call,
                    block,
                    all,
                    Some((Mode::Normaliser, block.rows_of(normalisers))),
                ));
            }
        }
        if normalises {
            let total = records(rounds.len(), 0, 1);
            chain.extend(call.stats.map(|_| merge::dispatch(call, block, total, None)));
            let total = Some((Mode::Weights, total));
            chain.extend(rounds.iter().map(|pass| run(launcher, pass, total)));
        }
        queue.push(chain);
    }
    Ok(())
}

/// Writes each call's weights, and ends the wave.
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
    let parts = problems.iter().zip(ranges).map(|(problem, (keys, weights))| Call {
        problem,
        k: call.k.map(|k| k.rows(keys.clone())),
        weights: Some(*weights),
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
        let merged = |block: &Block| Some((Mode::Weights, block.rows_of(totals)));
        each_pair(queue, part, &launcher, |block| RowResults::new(part, block, merged(block)))?;
    }
    queue.end_wave();
    Ok(())
}

/// Writes any dot products where their weights will go, and ends the wave. Returns the softmaxes
/// that are left to do.
fn with_scores<'a>(queue: &mut Queue<'_>, calls: &[Call<'a>]) -> Result<Vec<Call<'a>>> {
    let calls = calls.iter().filter(|call| call.problem.keys > 0);
    for call in calls.clone().filter(|call| call.k.is_some()) {
        each_pair(queue, call, &scores::launcher(), |_| ())?;
    }
    queue.end_wave();
    Ok(calls.map(Call::without_keys).collect())
}

/// A softmax has one shader for rows that lie in aligned quads and one for others, and its next
/// length may need either.
fn keep_both_alignments_ready(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher,
    block: &Block,
) {
    for keys in [1, 4] {
        let short = |like: Operand| Operand {
            dtype: like.dtype,
            ..Operand::dense(like.buffer, 0, [1, 1, 1, keys])
        };
        let call = Call {
            scores: call.scores.map(short),
            weights: call.weights.map(short),
            ..call.clone()
        };
        queue.keep_ready(run(launcher, &call.pass(block, &(0..keys), 1), None));
    }
}

fn record_of(call: &Call<'_>, block: &Block) -> Option<Destination> {
    call.stats.filter(|_| call.keeps_record).map(|stats| (Mode::Record, block.rows_of(stats)))
}

fn run(launcher: &Launcher, pass: &Pass<'_>, instead: Option<Destination>) -> Dispatch {
    pass.launch(launcher, &RowResults::new(pass.call, pass.block, instead))
}

/// Runs a kernel whose splits share nothing over all the call's pairs. `results` says where a block's go.
fn each_pair<Results>(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher<Results>,
    results: impl Fn(&Block) -> Results,
) -> Result<()> {
    let hardware = queue.hardware;
    let dispatch = |pass: Pass<'_>| {
        let splits = pass.keys.len().div_ceil(launcher.most_keys);
        Pass { splits, ..pass.clone() }.launch(launcher, &results(pass.block))
    };
    let obstacle = |piece: &Piece| unbindable(&dispatch(piece.first_pass(call)), hardware);
    for piece in Piece::whole(call).fit(hardware, obstacle)? {
        piece.passes(call).for_each(|pass| queue.push([dispatch(pass)]));
    }
    Ok(())
}

/// Merges each row's `records` into the call's results.
pub fn merge(queue: &mut Queue<'_>, call: &Call<'_>, records: Operand) -> Result<()> {
    queue.push_fitted(&call.block, |block| {
        merge::dispatch(call, block, block.rows_of(records), record_of(call, block))
    })
}
