//! The pass that sums weights over queries.

use super::fit::{Obstacle, Piece, unbindable};
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Call, Operand, Pass};
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::common::KeySums;
use crate::gpu::kernels::measures::{key_stats::MOST_QUERIES, key_stats_launcher};

/// Writes `key_stats`, as [`KeySums`] takes it, once the call's normalisers are in place.
pub fn sum_over_queries(
    queue: &mut Queue<'_>,
    call: &Call<'_>,
    forward: &Launcher,
    key_stats: Operand,
) -> Result<()> {
    let (hardware, normalisers) = (queue.hardware, call.normalisers.expect("reserved with them"));
    let launcher = key_stats_launcher(hardware, call.problem, forward);
    let call = call.without_results();
    let dispatch = |launcher: &Launcher<KeySums>, pass: &Pass<'_>| {
        pass.launch(launcher, &KeySums::new(pass, normalisers, key_stats))
    };
    let pieces = Piece::whole(&call).fit(hardware, |piece| {
        let too_long = || (piece.block.queries.len() > MOST_QUERIES).then_some(Obstacle::Queries);
        unbindable(&dispatch(&launcher, &piece.first_pass(&call)), hardware).or_else(too_long)
    })?;
    // One chain, since later queries add to what earlier ones wrote.
    let mut chain = Vec::new();
    for pass in pieces.iter().flat_map(|piece| piece.passes(&call)) {
        chain.extend(launcher.with_fallback().map(|launcher| dispatch(launcher, &pass)));
    }
    queue.push(chain);
    Ok(())
}
