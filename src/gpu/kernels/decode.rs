//! Launches `shaders/decode.wgsl`.

use super::{Hardware, Launcher, weigh};
use crate::gpu::shader::source;
use crate::spec::Problem;

const THREADS: usize = 128;
const TILE_KEYS: usize = 64;
const MOST_KEYS: usize = 8192;

/// With a tile as tall as a group of heads where that fits, unless `tile_rows` names one.
pub fn launcher(
    hardware: &Hardware,
    problem: &Problem,
    tile_rows: Option<usize>,
) -> Option<Launcher> {
    // A second pass must get the very same logits, and this kernel sums them in another order.
    if problem.has_second_pass() {
        return None;
    }
    let tallest = problem.group().next_power_of_two().max(4);
    let wanted = |rows: &usize| tile_rows.map_or(*rows <= tallest, |named| *rows == named);
    [16, 8, 4, 2, 1].into_iter().filter(wanted).find_map(|rows| {
        let value_lanes =
            problem.value_dim.div_ceil(4).next_power_of_two().max(THREADS * 4 / TILE_KEYS);
        let launcher = Launcher::tiled(source!("decode"), THREADS, [rows, TILE_KEYS], MOST_KEYS);
        let bytes = 16 * rows * (problem.head_dim.div_ceil(4) + THREADS + TILE_KEYS / 4);
        weigh::add_to(
            launcher.with([("VALUE_LANES", value_lanes)]),
            hardware,
            THREADS,
            [rows, TILE_KEYS],
            bytes,
        )
    })
}
