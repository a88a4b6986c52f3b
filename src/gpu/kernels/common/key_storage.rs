//! What `shaders/common/key_storage.wgsl` takes.

use crate::gpu::dispatch::{PackedView, Pass, interface};

interface! {
    /// How keys and values are stored. The parameters are a cache's.
    pub struct KeyStorage {
        params {
            rings: PackedView,
            kept_slots: usize,
            ring_slots: usize,
            last_slot: usize,
            /// Whether the segment's keys are the kept tokens, and not the ring.
            has_kept_tokens: bool,
        }
        constants {
            is_ring: bool,
        }
    }
}

impl KeyStorage {
    pub fn new(pass: &Pass<'_>) -> Self {
        let ring = pass.call.ring;
        let [kept_slots, ring_slots, last_slot] =
            ring.map_or([0; 3], |ring| [ring.kept_slots, ring.slots, ring.last_slot]);
        Self {
            rings: pass.block.packed_rows(ring.map(|ring| ring.states)),
            kept_slots,
            ring_slots,
            last_slot,
            has_kept_tokens: pass.keys.start < kept_slots,
            is_ring: ring.is_some(),
        }
    }
}
