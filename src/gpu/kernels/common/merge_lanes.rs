//! What `shaders/common/merge_lanes.wgsl` takes.

use crate::gpu::dispatch::interface;
use crate::gpu::hardware::Hardware;

interface! {
    /// How the threads that share a row merge their states.
    pub struct MergeLanes {
        constants {
            subgroups: bool,
            numbered_subgroups: bool,
        }
    }
}

impl MergeLanes {
    pub const WITHOUT_SUBGROUPS: Self = Self { subgroups: false, numbered_subgroups: false };

    pub fn new(hardware: &Hardware, threads: usize) -> Self {
        Self {
            subgroups: hardware.has_subgroups(threads),
            numbered_subgroups: hardware.numbers_subgroups,
        }
    }
}
