//! Launches `shaders/merge.wgsl`.

use crate::gpu::shader::{Source, source};

pub const SOURCE: Source = source!("merge");
pub const THREADS: usize = 64;

/// Threads that share a row's records: enough that each reads about four.
pub fn lanes(records: usize) -> usize {
    records.div_ceil(4).next_power_of_two().min(THREADS)
}
