//! The pass that sums weights over queries.

use super::call::Call;
use super::fit::{Obstacle, Piece, unbindable};
use super::operand::Operand;
use super::queue::Queue;
use super::step::Slot;
use crate::Result;
use crate::gpu::kernels::{Launcher, columns};
use crate::gpu::shader::Role;
use std::ops::Range;

/// Writes `key_stats`, `[batch, heads, keys, statistics]`, once the call's totals are in place.
pub fn sum_over_queries(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    forward: &Launcher,
    key_stats: Operand,
) -> Result<()> {
    let hardware = queue.hardware;
    let launcher = columns::launcher(hardware, call.problem, forward);
    let call = Call { stats: call.totals, ..call.without_results() };
    let dispatch = |launcher: &Launcher, piece: &Piece, keys: &Range<usize>| {
        let block = &piece.block;
        let mut dispatch = call.dispatch(launcher, block, keys, 1, None);
        let to = key_stats.part([
            block.batch.clone(),
            block.heads.clone(),
            keys.clone(),
            0..key_stats.shape[3],
        ]);
        dispatch.operands.push(Slot::of_keys(Role::Out, to));
        dispatch.segment.stat_bits = call.problem.stats().per_key_bits();
        dispatch.segment.accumulates = (block.queries.start > 0).into();
        dispatch
    };
    let pieces = Piece::whole(&call).fit(hardware, |piece| {
        let too_long =
            || (piece.block.queries.len() > columns::MOST_QUERIES).then_some(Obstacle::Queries);
        unbindable(dispatch(&launcher, piece, &(0..piece.round_keys)).operands, hardware)
            .or_else(too_long)
    })?;
    // One chain, since later queries add to what earlier ones wrote.
    let mut chain = Vec::new();
    for piece in &pieces {
        for keys in piece.rounds(&call) {
            chain.extend(launcher.with_fallback().map(|launcher| dispatch(launcher, piece, &keys)));
        }
    }
    queue.push(chain);
    Ok(())
}
