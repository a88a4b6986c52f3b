//! The bounds of the kernels for software drivers, which are unrolled over features.

use crate::gpu::hardware::Hardware;

/// One SIMD vector of lavapipe.
pub const THREADS: usize = 8;
/// Few enough for f32 sums to meet the accuracy table, and for Mesa 22.3's loop limit.
pub const MOST_KEYS: usize = 2048;
/// Past this a shader takes a minute to compile.
const MOST_FEATURES: usize = 256;

/// Whether a shader unrolled over rows of these sizes compiles in a few seconds.
pub fn fits(hardware: &Hardware, sizes: &[usize]) -> bool {
    // Other sizes are read an element at a time.
    let cost = |&features: &usize| if features.is_multiple_of(4) { features } else { 4 * features };
    !hardware.has_fxc && sizes.iter().map(cost).sum::<usize>() <= MOST_FEATURES
}
