//! What `shaders/common/lanes.wgsl` takes.

use crate::gpu::dispatch::{Grid, interface};

interface! {
    /// For a kernel that gives each item to a few neighbouring threads, which share its sum.
    pub struct Lanes {
        params {
            lanes: usize,
        }
    }
}

impl Lanes {
    /// Mesa 22.3 allows each thread 65,535 turns of all its loops.
    pub const MOST_TERMS: u64 = Grid::THREADS as u64 * 65_000;

    /// About 16 terms a thread.
    pub fn sharing(terms: usize) -> Self {
        Self { lanes: terms.div_ceil(16).next_power_of_two().min(Grid::THREADS) }
    }

    pub fn grid(&self, items: usize) -> Grid {
        Grid { threads: Grid::THREADS, groups: items.div_ceil(Grid::THREADS / self.lanes) as u64 }
    }
}
