//! The kernels that look at a call's weights or statistics after the fused pass.

pub mod key_stats;
pub mod matrix_key_stats;
pub mod pool;
pub mod search;
pub mod summarise;
pub mod variation;

use super::common::KeySums;
use super::launcher::{Launcher, Products};
use crate::gpu::hardware::Hardware;
use crate::spec::Problem;

/// The kernel for the per-key statistics that gets the same logits as `forward`.
pub fn key_stats_launcher(
    hardware: &Hardware,
    problem: &Problem,
    forward: &Launcher,
) -> Launcher<KeySums> {
    let Products::OnMatrices(matrices) = forward.products else {
        return key_stats::launcher(hardware, problem);
    };
    matrix_key_stats::launcher(hardware, problem, matrices).expect("checked with `forward`")
}
