//! Measures, which go through the weights a strip at a time, and the search for temperatures.

use super::block::Block;
use super::call::Call;
use super::fit::{Obstacle, Piece, unbindable};
use super::operand::{BufferId, Kept, Operand, Placed, STRIP_BYTES};
use super::passes;
use super::queue::Queue;
use super::step::{Dispatch, Slot};
use crate::gpu::kernels::Launcher;
use crate::gpu::shader::{Constant::Count, Role, source};
use crate::spec::{BISECTIONS, HIGHEST_TEMPERATURE, Probe, record};
use crate::{Error, Result};
use std::ops::Range;

pub fn lower(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher,
    probe: &Probe,
    result: &Placed,
) -> Result<()> {
    let call = call.without_results();
    let [batch, heads, _, keys] = call.block.shape(call.problem.keys);
    let per_row = |columns| result.operand(&[], call.block.shape(columns));
    match probe {
        Probe::Weights { heads, queries } => {
            let to = result.operand(&[], [batch, heads.len(), queries.len(), keys]);
            chosen_weights(queue, &call, heads, queries, to)
        }
        &Probe::Pooled([down, across]) => {
            let picture = result.operand(&[], [batch, heads, down, across]);
            in_strips(queue, [&call], |block, [strip]| pool(&call, block, strip, picture))
        }
        Probe::Variation(other) => {
            in_strips(queue, [&call, &Call { problem: other, ..call.clone() }], |block, [a, b]| {
                let slots = [(Role::Q, a), (Role::K, b), (Role::Out, block.rows_of(per_row(1)))];
                let slots = slots.map(|(role, operand)| Slot::of_rows(role, operand));
                call.reduction(source!("variation"), block, slots.into(), block.rows(), keys)
            })
        }
        &Probe::Temperatures(target) => search(queue, &call, launcher, target, per_row(2)),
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
    consume: impl Fn(&Block, [Operand; N]) -> Dispatch,
) -> Result<()> {
    let (hardware, keys) = (queue.hardware, calls[0].problem.keys);
    let room = STRIP_BYTES.min(hardware.binding_bytes() - hardware.alignment());
    Error::check_limit("a row of weights, in bytes,", 4 * keys as u64, "strip_bytes", room)?;
    let strips = |block: &Block| {
        std::array::from_fn(|index| Operand::dense(BufferId::Strip(index), 0, block.shape(keys)))
    };
    let pieces = Piece::whole(calls[0]).fit(hardware, |Piece { block, .. }| {
        let bytes = 4 * block.rows() as u64 * keys.max(1) as u64;
        let too_large = (bytes > room).then_some(Obstacle::Scratch(bytes));
        too_large.or_else(|| unbindable(consume(block, strips(block)).operands, hardware))
    })?;
    for Piece { block, .. } in pieces {
        let strips: [Operand; N] = strips(&block);
        let calls = calls.iter().zip(strips).map(|(&call, strip)| Call {
            block: block.clone(),
            out: Some(strip.starting_at(&block)),
            ..call.clone()
        });
        passes::weights(queue, &calls.collect::<Vec<_>>())?;
        queue.push([consume(&block, strips)]);
        queue.end_wave();
    }
    Ok(())
}

fn pool(call: &Call<'_>, block: &Block, strip: Operand, picture: Operand) -> Dispatch {
    let ([.., down, across], queries) = (picture.shape, call.problem.queries);
    let cell_of = |query: usize| (((query as u64 + 1) * down as u64 - 1) / queries as u64) as usize;
    let touched = cell_of(block.queries.start)..cell_of(block.queries.end - 1) + 1;
    let cells =
        picture.part([block.batch.clone(), block.heads.clone(), touched.clone(), 0..across]);
    let in_a_cell =
        queries.div_ceil(down).min(block.queries.len()) * call.problem.keys.div_ceil(across);
    let slots = vec![Slot::of_rows(Role::Q, strip), Slot::of_rows(Role::Out, cells)];
    let mut dispatch =
        call.reduction(source!("pool"), block, slots, cells.shape.iter().product(), in_a_cell);
    let segment = &mut dispatch.segment;
    (segment.cells_down, segment.cells_across) = (down as u32, across as u32);
    (segment.first_key, segment.splits) = (touched.start as u32, touched.len() as u32);
    dispatch
}

fn search(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    launcher: &Launcher,
    target: f32,
    result: Operand,
) -> Result<()> {
    let temperatures = queue.reserve_small("temperature", call.block.shape(1))?;
    let records = queue.reserve_kept(Kept::Records, call.block.shape(record::WORDS));
    let mut trial = call.recording(records);
    trial.small.temperature = Some(temperatures);

    let hardware = queue.hardware;
    let bisect = |block: &Block, turn: i32| {
        let slots = [(Role::Q, records), (Role::Out, temperatures), (Role::Stats, result)];
        let slots = slots.map(|(role, operand)| Slot::of_rows(role, block.rows_of(operand)));
        // It reads no small input, and binding those would overlap the temperatures.
        let bare = Call { small: Default::default(), ..call.clone() };
        let mut dispatch = bare.reduction(source!("bisect"), block, slots.into(), block.rows(), 1);
        dispatch.constants.push(("HIGHEST_TEMPERATURE", Count(HIGHEST_TEMPERATURE)));
        let segment = &mut dispatch.segment;
        (segment.accumulates, segment.target_entropy) = ((turn > 0).into(), target);
        segment.log_step = (HIGHEST_TEMPERATURE as f32).log2() / 2f32.powi(turn);
        dispatch
    };
    let pieces = Piece::whole(call)
        .fit(hardware, |piece| unbindable(bisect(&piece.block, 0).operands, hardware))?;
    let to_fill = passes::splits_to_fill(hardware, [(call, launcher)]);
    for turn in 0..=BISECTIONS + 1 {
        if turn > 0 {
            passes::reduce(queue, &trial, launcher, to_fill)?;
            queue.end_wave();
        }
        pieces.iter().for_each(|piece| queue.push([bisect(&piece.block, turn)]));
        queue.end_wave();
    }
    Ok(())
}
