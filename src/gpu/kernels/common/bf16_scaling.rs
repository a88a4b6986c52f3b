//! What `shaders/common/bf16_scaling.wgsl` takes.

use crate::gpu::dispatch::{Block, Call, PackedView, interface};

/// Of each KV head: two for each of `q`, `k` and `v`.
pub const RANGE_WORDS: usize = 6;

interface! {
    /// What decides whether a KV head's bf16 tensors run on f16 matrices.
    pub struct Bf16Scaling {
        params {
            bf16_ranges: PackedView,
        }
    }
}

impl Bf16Scaling {
    pub fn new(call: &Call<'_>, block: &Block) -> Self {
        let own = call.bf16_ranges.map(|ranges| ranges.part(block.key_rows(0..1, RANGE_WORDS)));
        Self { bf16_ranges: PackedView(own) }
    }
}
