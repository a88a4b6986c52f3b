//! What a cache asks of the device: its steps, and the changes between them.

mod changes;
mod step;

pub use changes::{edit, relocate, save};
pub use step::{Form, lower};

use crate::gpu::dispatch::{Operand, Placed};
use crate::gpu::kernels::common::{CacheMemory, StateLayout};
use crate::spec::CacheConfig;

impl<'a> CacheMemory<'a> {
    /// Each pool is `[kv_heads, slots, words]`.
    pub fn new(
        config: &'a CacheConfig,
        layout: StateLayout,
        state: &Placed,
        pools: [&Placed; 2],
    ) -> Self {
        Self { config, layout, state: whole(state), pools: pools.map(whole) }
    }
}

/// A tensor of rank 4 or less, with leading axes of 1.
fn whole(tensor: &Placed) -> Operand {
    let shape = tensor.layout.shape();
    let len = |axis: usize| (axis + shape.len()).checked_sub(4).map_or(1, |axis| shape[axis]);
    tensor.operand(&[], std::array::from_fn(len))
}
