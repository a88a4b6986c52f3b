//! Launches `shaders/matrix.wgsl`.

use super::{Hardware, Launcher, weigh};
use crate::DType;
use crate::gpu::shader::source;
use crate::spec::Problem;

const THREADS: usize = 128;
const MOST_KEYS: usize = 16_384;

/// With the largest tile that fits; `tile_rows` may name its height.
pub fn launcher(
    hardware: &Hardware,
    problem: &Problem,
    size: usize,
    tile_rows: Option<usize>,
) -> Option<Launcher> {
    // A second pass must get the very same logits, and matrices sum them in their own order.
    if problem.dtype != DType::F16
        || problem.has_second_pass()
        || !hardware.matrix_sizes.contains(&size)
    {
        return None;
    }
    let (features, value_chunks) =
        (problem.head_dim.next_multiple_of(size), problem.value_dim.div_ceil(64));
    let tiles = [[64, 64], [32, 64], [64, 32], [32, 32], [16, 32]].into_iter();
    // More than 64 sums a thread would spill.
    let tiles = tiles.filter(|&[rows, _]| {
        tile_rows.is_none_or(|named| rows == named) && rows / 8 * value_chunks <= 16
    });
    tiles.into_iter().find_map(|[rows, keys]| {
        let halves = rows * (features + 8) + rows * (keys + 8) + keys * (features.max(64) + 8);
        let launcher = Launcher::tiled(source!("matrix"), THREADS, [rows, keys], MOST_KEYS).with([
            ("SIZE", size),
            ("SIZE_16", (size == 16).into()),
            ("PADDED_FEATURES", features),
            ("SHARED_HALVES", halves),
            ("ROW_MATRICES", rows / size),
            ("ROWS", rows * 16 / THREADS),
            ("VALUE_CHUNKS", value_chunks),
        ]);
        weigh::add_to(launcher, hardware, THREADS, [rows, keys], 2 * halves + 4 * rows * 68 + 16)
    })
}
