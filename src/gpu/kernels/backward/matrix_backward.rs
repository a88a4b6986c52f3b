//! Launches `shaders/backward/matrix_backward.wgsl`.

use crate::gpu::dispatch::{Arguments, Input, Pass};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{
    BackwardPass, Bf16Scaling, GradientBuffers, GradientPass, Matrices, MatrixTile, Summed, Vectors,
};
use crate::gpu::kernels::launcher::{Launch, Launcher};
use crate::gpu::shader::source;

#[derive(Debug)]
struct MatrixBackward(MatrixTile);

impl Launch<GradientBuffers> for MatrixBackward {
    fn add_arguments(&self, pass: &Pass<'_>, buffers: &GradientBuffers, to: &mut Arguments) {
        let (Self(tile), mut tensors) = (self, BackwardPass::new(pass, buffers));
        if tile.halves {
            // Its `d_out` is in f16, but the row gradient before it is read as f32 words.
            let halves = pass.block.rows_of(buffers.row_gradients).as_halves();
            tensors.row_gradients = Input::of_rows(halves).wide().in_plain_words();
        }
        to.add(&[tile, &tensors, &Bf16Scaling::new(pass.call, pass.block)]);
    }
}

/// A launcher for each gradient of the pass, or none if a tile does not fit.
pub fn launchers(
    hardware: &Hardware,
    matrices: Matrices,
    kind: GradientPass,
) -> Option<Vec<Launcher<GradientBuffers>>> {
    let GradientPass { is_dkv, head_dim, value_dim, .. } = kind;
    let launcher = |summed| {
        let vectors = Vectors { keys_are_outer: is_dkv, head_dim, value_dim, summed };
        let tile = matrices.tile(hardware, vectors, None)?;
        let division = super::division(kind, [tile.size.tile_rows, tile.size.tile_keys]);
        let (source, threads, most) =
            (source!("backward/matrix_backward"), tile.threads(), tile.most_items());
        Some(Launcher::new(MatrixBackward(tile), source, threads, division, most))
    };
    let for_d_v = (is_dkv && value_dim > 0).then_some(Summed::ValueVectors);
    [Summed::QkVectors].into_iter().chain(for_d_v).map(launcher).collect()
}
