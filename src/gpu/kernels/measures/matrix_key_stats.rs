//! Launches `shaders/measures/matrix_key_stats.wgsl`.

use super::key_stats;
use crate::gpu::dispatch::{Arguments, Pass};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{
    Bf16Scaling, KeySums, Logits, Matrices, MatrixTile, QueriesAndKeys, Summed, ValueSize, Vectors,
};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;
use crate::spec::Problem;

#[derive(Debug)]
struct MatrixKeyStats(MatrixTile);

impl Launch<KeySums> for MatrixKeyStats {
    fn add_arguments(&self, pass: &Pass<'_>, sums: &KeySums, to: &mut Arguments) {
        let (operands, scaling) =
            (QueriesAndKeys::new(pass), Bf16Scaling::new(pass.call, pass.block));
        to.add(&[&self.0, &operands, &ValueSize::new(0), &scaling, &Logits::new(pass), sums]);
    }
}

/// None if no tile fits.
pub fn launcher(
    hardware: &Hardware,
    problem: &Problem,
    matrices: Matrices,
) -> Option<Launcher<KeySums>> {
    let (head_dim, summed) = (problem.head_dim, Summed::Nothing);
    let vectors = Vectors { keys_are_outer: true, head_dim, value_dim: 0, summed };
    let tile = matrices.tile(hardware, vectors, None)?;
    let (source, threads, keys) =
        (source!("measures/matrix_key_stats"), tile.threads(), tile.size.tile_rows);
    let mut launcher =
        Launcher::new(MatrixKeyStats(tile), source, threads, Division::KeysOfHead { keys }, keys);
    launcher.fallback = matrices.is_scaled.then(|| key_stats::launcher(hardware, problem).into());
    Some(launcher)
}
