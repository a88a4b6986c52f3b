//! Launches `shaders/attention/decode.wgsl`.

use crate::gpu::dispatch::{Arguments, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{ForwardPass, RowResults, TileSoftmax};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;
use crate::spec::Problem;

const THREADS: usize = 128;
const TILE_KEYS: usize = 64;
const MOST_KEYS: usize = 8192;
/// The threads that share four keys, for the scores.
const KEY_LANES: usize = THREADS * 4 / TILE_KEYS;
/// Several queries get a tile at least this tall. One height serves any number of them, so that a
/// new length compiles nothing.
const SHARED_ROWS: usize = 4;

interface! {
    struct Decode {
        constants {
            /// The threads that share a value's features.
            value_lanes: usize,
            /// These two count the passes whose loads a thread starts together.
            key_passes: usize,
            value_passes: usize,
        }
        shared {
            softmax: TileSoftmax,
        }
    }
}

impl Launch for Decode {
    fn add_arguments(&self, pass: &Pass<'_>, results: &RowResults, to: &mut Arguments) {
        to.add(&[self, &ForwardPass::new(pass), results]);
    }
}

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
    // A thread takes one quad of each value.
    if problem.value_dim > 4 * THREADS {
        return None;
    }
    let lowest = if problem.typical_queries() > 1 { SHARED_ROWS } else { 1 };
    let tallest = problem.group().next_power_of_two().max(lowest);
    let wanted = |rows: &usize| tile_rows.map_or(*rows <= tallest, |named| *rows == named);
    [16, 8, 4, 2, 1].into_iter().filter(wanted).find_map(|rows| {
        let key_quads = problem.head_dim.div_ceil(4);
        let value_lanes = problem.value_dim.div_ceil(4).next_power_of_two().max(KEY_LANES);
        // Each pass that is loaded ahead takes 16 registers, and a tall tile has few to spare.
        let most_value_passes = if rows <= 4 { 4 } else { 2 };
        let bytes = 16 * rows * (key_quads + THREADS + TILE_KEYS / 4);
        let kernel = Decode {
            value_lanes,
            key_passes: key_quads.div_ceil(KEY_LANES).min(2),
            value_passes: (value_lanes / KEY_LANES).min(most_value_passes),
            softmax: TileSoftmax::new(hardware, THREADS, [rows, TILE_KEYS], bytes)?,
        };
        let division = Division::RowTiles { rows, keys: TILE_KEYS };
        Some(Launcher::new(kernel, source!("attention/decode"), THREADS, division, MOST_KEYS))
    })
}
