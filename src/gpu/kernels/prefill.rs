//! Launches `shaders/prefill.wgsl`.

use super::{Hardware, Launcher, weigh};
use crate::gpu::shader::source;
use crate::spec::Problem;

const TILE_KEYS: usize = 64;
const CHUNK_QUADS: usize = 8;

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
    // More than 64 sums a thread would spill.
    if rows * value_chunks > 16 {
        return None;
    }
    // Mesa 22.3 allows each thread 65,535 turns of all its loops.
    let most_keys = if problem.head_dim + problem.value_dim > 256 { 4096 } else { 16_384 };
    let launcher = Launcher::tiled(source!("prefill"), threads, [tile_rows, TILE_KEYS], most_keys)
        .with([
            ("ROWS", rows),
            ("SHARED_QUADS", shared_quads),
            ("CHUNK_QUADS", CHUNK_QUADS),
            ("CHUNK_KEYS", chunk_keys),
            ("VALUE_CHUNKS", value_chunks),
            ("ROW_PASSES", tile_rows * CHUNK_QUADS / threads),
            ("KEY_PASSES", TILE_KEYS * CHUNK_QUADS / threads),
            ("VALUE_LOADS", TILE_KEYS * 16 / threads),
            ("VALUE_PASSES", chunk_keys * 16 / threads),
        ]);
    weigh::add_to(launcher, hardware, threads, [tile_rows, TILE_KEYS], 16 * (shared_quads + 1))
}
