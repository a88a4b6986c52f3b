//! Launches `shaders/backward/backward_tiles.wgsl`.

use crate::gpu::dispatch::{Arguments, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{
    BackwardPass, Bf16Scaling, GradientBuffers, GradientPass, TileSize,
};
use crate::gpu::kernels::launcher::{Launch, Launcher};
use crate::gpu::shader::source;

const INNER: usize = 64;
const CHUNK_QUADS: usize = 8;
/// More than 64 sums a thread would spill.
const MOST_PART_CHUNKS: usize = 4;
/// Mesa 22.3 allows each thread 65,535 turns of all its loops.
const MOST_INNER_ITEMS: usize = 4096;

interface! {
    struct BackwardTiles {
        constants {
            /// The size of its workgroup memory.
            shared_quads: usize,
            /// The features that are staged at once, for the products.
            chunk_quads: usize,
            /// The inner items that are staged at once, for the sums.
            chunk_items: usize,
            /// Of 64 features of the sums, which `parts` workgroups share.
            chunks: usize,
            parts: usize,
            part_chunks: usize,
            /// These three count a thread's loads.
            outer_passes: usize,
            inner_passes: usize,
            vector_passes: usize,
        }
        shared {
            size: TileSize,
        }
    }
}

impl Launch<GradientBuffers> for BackwardTiles {
    fn add_arguments(&self, pass: &Pass<'_>, buffers: &GradientBuffers, to: &mut Arguments) {
        let scaling = Bf16Scaling::new(pass.call, pass.block);
        to.add(&[self, &BackwardPass::new(pass, buffers), &scaling]);
    }
}

pub fn launcher(hardware: &Hardware, kind: GradientPass) -> Launcher<GradientBuffers> {
    let shared_quads = |(outer, chunk_items): (usize, usize)| {
        (CHUNK_QUADS * (outer + INNER + 1)).max(outer * (INNER / 4 + 2) + chunk_items * 16)
    };
    let fits =
        |&shape: &(usize, usize)| 16 * (shared_quads(shape) + 1) <= hardware.workgroup_bytes();
    let shape @ (outer, chunk_items) = Some((64, 32)).filter(fits).unwrap_or((32, 16));
    let threads = 4 * outer;

    let value_chunks = if kind.is_dkv { kind.value_dim.div_ceil(64) } else { 0 };
    let chunks = if kind.has_pair_sums { 1 } else { kind.head_dim.div_ceil(64) + value_chunks };
    let parts = chunks.div_ceil(MOST_PART_CHUNKS);
    let kernel = BackwardTiles {
        shared_quads: shared_quads(shape),
        chunk_quads: CHUNK_QUADS,
        chunk_items,
        chunks,
        parts,
        part_chunks: chunks.div_ceil(parts),
        outer_passes: outer * CHUNK_QUADS / threads,
        inner_passes: INNER * CHUNK_QUADS / threads,
        vector_passes: chunk_items * 16 / threads,
        size: TileSize { tile_rows: outer, tile_keys: INNER },
    };
    let (source, division) =
        (source!("backward/backward_tiles"), super::division(kind, [outer, INNER]));
    let most_items = MOST_INNER_ITEMS / (kind.head_dim + kind.value_dim).div_ceil(1024);
    Launcher::new(kernel, source, threads, division, most_items).in_parts(parts)
}
