//! The same two rates, of all the threads that the CPU backend uses.

use super::{Peaks, rate};
use crate::SimdLevel;
use rayon::prelude::*;
use std::hint::black_box;
use std::time::{Duration, Instant};

/// A few milliseconds, in which waking the threads counts for little.
const TURNS: usize = 1 << 20;
/// Far larger than most caches.
const COPY_BYTES: usize = 64 << 20;
const PIECE_BYTES: usize = 1 << 20;
const RUNS: usize = 5;

impl Peaks {
    /// The same for the threads of the current rayon pool, at one SIMD level.
    pub fn of_cpu(level: SimdLevel) -> Self {
        let mut multiply_adds = 0;
        let computing = fastest(|| {
            multiply_adds =
                rayon::broadcast(|_| level.idle_multiply_adds(TURNS) as u64).iter().sum()
        });
        let (from, mut to) = (vec![1u8; COPY_BYTES], vec![0; COPY_BYTES]);
        let copying = fastest(|| {
            let pieces = to.par_chunks_mut(PIECE_BYTES).zip(from.par_chunks(PIECE_BYTES));
            pieces.for_each(|(to, from)| black_box(to).copy_from_slice(from));
        });
        Self {
            copy_gb_per_s: rate(2.0 * COPY_BYTES as f64, copying),
            fma_gflops: rate(2.0 * multiply_adds as f64, computing),
        }
    }
}

fn fastest(mut run: impl FnMut()) -> Duration {
    let time = |_| {
        let start = Instant::now();
        run();
        start.elapsed()
    };
    (0..RUNS).map(time).min().expect("there are runs")
}
