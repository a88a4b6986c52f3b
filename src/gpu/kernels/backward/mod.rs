//! The backward passes of attention and of the softmax.

mod backward_rows;
pub mod backward_softmax;
mod backward_tiles;
pub mod matrix_backward;
pub mod round_sums;
pub mod row_gradient;
pub mod sum_splits;
pub mod unbroadcast;

use super::common::{GradientBuffers, GradientPass};
use super::launcher::{Division, Launcher, Products};
use crate::gpu::hardware::Hardware;

/// The kernels that get the same logits as `forward`, and make all the pass's sums between them.
pub fn launchers(
    hardware: &Hardware,
    forward: &Launcher,
    kind: GradientPass,
) -> Vec<Launcher<GradientBuffers>> {
    let after = |forward: &Launcher| match forward.products {
        Products::InTiles => vec![backward_tiles::launcher(hardware, kind)],
        Products::Unrolled => vec![backward_rows::launcher(kind)],
        Products::OnMatrices(matrices) => {
            matrix_backward::launchers(hardware, matrices, kind).expect("checked with `forward`")
        }
    };
    forward.with_fallback().flat_map(after).collect()
}

fn division(kind: GradientPass, [outer, inner]: [usize; 2]) -> Division {
    match kind.is_dkv {
        true => Division::KeyTiles { keys: outer, rows: inner },
        false => Division::RowTiles { rows: outer, keys: inner },
    }
}
