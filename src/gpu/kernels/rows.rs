//! Launches `shaders/rows.wgsl`.

use super::{Hardware, Launcher};
use crate::gpu::shader::{Source, source};
use crate::spec::Problem;

pub const SOURCE: Source = source!("rows");
/// One SIMD vector of lavapipe.
pub const THREADS: usize = 8;
/// The shader is unrolled over features, and past this it takes a minute to compile.
const MOST_FEATURES: usize = 256;
/// Few enough for f32 sums to meet the accuracy table, and for Mesa 22.3's loop limit.
pub const MOST_KEYS: usize = 2048;

/// Whether a shader unrolled over rows of these sizes compiles in a few seconds.
pub fn can_unroll(hardware: &Hardware, sizes: &[usize]) -> bool {
    // Other sizes are read an element at a time.
    let cost = |&features: &usize| if features.is_multiple_of(4) { features } else { 4 * features };
    !hardware.has_fxc && sizes.iter().map(cost).sum::<usize>() <= MOST_FEATURES
}

pub fn launcher(hardware: &Hardware, problem: &Problem, rows_a_thread: usize) -> Option<Launcher> {
    let fits = can_unroll(hardware, &[problem.head_dim, problem.value_dim])
        && (1..=8).contains(&rows_a_thread);
    let tile = [THREADS * rows_a_thread, 4];
    fits.then(|| Launcher::tiled(SOURCE, THREADS, tile, MOST_KEYS).with([("ROWS", rows_a_thread)]))
}
