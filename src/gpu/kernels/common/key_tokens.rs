//! What `shaders/common/key_tokens.wgsl` takes, in a cache.

use crate::gpu::dispatch::{PackedView, Pass, interface};

interface! {
    pub struct KeyTokens {
        params {
            cache_steps: PackedView,
            heavy_keys: PackedView,
            kept_slots: usize,
            fixed_slots: usize,
            last_slot: usize,
        }
    }
}

impl KeyTokens {
    pub fn new(pass: &Pass<'_>) -> Option<Self> {
        let slots = pass.call.cache?;
        let heavy_keys = slots.heavy_keys.map(|keys| keys.heads(pass.block.kv_heads()));
        Some(Self {
            cache_steps: pass.of_sequences(Some(slots.steps)),
            heavy_keys: pass.of_sequences(heavy_keys),
            kept_slots: slots.kept,
            fixed_slots: slots.fixed,
            last_slot: slots.last,
        })
    }
}
