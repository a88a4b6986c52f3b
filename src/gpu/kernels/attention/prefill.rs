//! Launches `shaders/attention/prefill.wgsl`.

use crate::gpu::dispatch::{Arguments, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{Bf16Scaling, ForwardPass, RowResults, TileSoftmax};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;
use crate::spec::Problem;

const TILE_KEYS: usize = 64;
const CHUNK_QUADS: usize = 8;

interface! {
    struct Prefill {
        constants {
            /// That each thread takes.
            rows: usize,
            /// The size of its own workgroup memory.
            shared_quads: usize,
            /// The features of Q and K that are staged at once.
            chunk_quads: usize,
            /// The keys of V that are staged at once.
            chunk_keys: usize,
            /// Of 64 features each.
            value_chunks: usize,
            /// These four count a thread's loads.
            row_passes: usize,
            key_passes: usize,
            value_loads: usize,
            value_passes: usize,
        }
        shared {
            softmax: TileSoftmax,
        }
    }
}

impl Launch for Prefill {
    fn add_arguments(&self, pass: &Pass<'_>, results: &RowResults, to: &mut Arguments) {
        to.add(&[self, &ForwardPass::new(pass), &Bf16Scaling::new(pass.call, pass.block), results]);
    }
}

/// With the tallest tile that fits, unless `tile_rows` names one.
pub fn launcher(
    hardware: &Hardware,
    problem: &Problem,
    tile_rows: Option<usize>,
) -> Option<Launcher> {
    // FXC's time grows much faster than the rows that a thread holds.
    let usual = if hardware.has_fxc { vec![32, 16] } else { vec![64, 32, 16] };
    let heights = tile_rows.map_or(usual, |rows| vec![rows]);
    let mut shapes = heights.into_iter().flat_map(|rows| [(rows, 32), (rows, 16)]);
    shapes.find_map(|(rows, chunk_keys)| with_tile(hardware, problem, rows, chunk_keys))
}

fn with_tile(
    hardware: &Hardware,
    problem: &Problem,
    tile_rows: usize,
    chunk_keys: usize,
) -> Option<Launcher> {
    if ![16, 32, 64, 128].contains(&tile_rows) {
        return None;
    }
    let threads = (2 * tile_rows).max(128);
    let (rows, value_chunks) = (tile_rows * 16 / threads, problem.value_dim.div_ceil(64));
    let for_scores = CHUNK_QUADS * (tile_rows + TILE_KEYS + 1);
    let shared_quads = for_scores.max(tile_rows * (TILE_KEYS / 4 + 2) + chunk_keys * 16);
    // More than 64 sums a thread may spill, so only the lowest tile has them.
    if rows * value_chunks > 16 && tile_rows > 16 {
        return None;
    }
    let kernel = Prefill {
        rows,
        shared_quads,
        chunk_quads: CHUNK_QUADS,
        chunk_keys,
        value_chunks,
        row_passes: tile_rows * CHUNK_QUADS / threads,
        key_passes: TILE_KEYS * CHUNK_QUADS / threads,
        value_loads: TILE_KEYS * 16 / threads,
        value_passes: chunk_keys * 16 / threads,
        softmax: TileSoftmax::new(
            hardware,
            threads,
            [tile_rows, TILE_KEYS],
            16 * (shared_quads + 1),
        )?,
    };
    // Mesa 22.3 allows each thread 65,535 turns of all its loops.
    let most_keys = match problem.head_dim + problem.value_dim {
        ..=256 => 16_384,
        257..=1024 => 4096,
        _ => 2048,
    };
    let division = Division::RowTiles { rows: tile_rows, keys: TILE_KEYS };
    Some(Launcher::new(kernel, source!("attention/prefill"), threads, division, most_keys))
}
