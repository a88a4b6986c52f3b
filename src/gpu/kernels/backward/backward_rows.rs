//! Launches `shaders/backward/backward_rows.wgsl`.

use crate::gpu::dispatch::{Arguments, Pass, interface};
use crate::gpu::kernels::common::unrolled::{MOST_KEYS, THREADS};
use crate::gpu::kernels::common::{BackwardPass, GradientBuffers, GradientPass, TileSize};
use crate::gpu::kernels::launcher::{Launch, Launcher};
use crate::gpu::shader::source;

interface! {
    struct BackwardRows {
        constants {
            sums_d_v: bool,
        }
        shared {
            size: TileSize,
        }
    }
}

impl Launch<GradientBuffers> for BackwardRows {
    fn add_arguments(&self, pass: &Pass<'_>, buffers: &GradientBuffers, to: &mut Arguments) {
        to.add(&[self, &BackwardPass::new(pass, buffers)]);
    }
}

pub fn launcher(kind: GradientPass) -> Launcher<GradientBuffers> {
    let tile @ [tile_rows, tile_keys] = [4 * THREADS, 4];
    let sums_d_v = kind.is_dkv && kind.value_dim > 0;
    let kernel = BackwardRows { sums_d_v, size: TileSize { tile_rows, tile_keys } };
    let source = source!("backward/backward_rows");
    Launcher::new(kernel, source, THREADS, super::division(kind, tile), MOST_KEYS)
}
