//! What `shaders/common/dropout.wgsl` takes.

use crate::gpu::dispatch::{Call, PackedList, interface};

interface! {
    pub struct Dropout {
        params {
            dropout_threshold: u32,
            dropout_gain: f32,
            /// A tensor that takes the place of the next two.
            seed: PackedList,
            seed_low: u32,
            seed_high: u32,
        }
    }
}

impl Dropout {
    /// None for a pass that reads no values.
    pub fn new(call: &Call<'_>) -> Option<Self> {
        let dropout = call.problem.dropout().filter(|_| call.v.is_some())?;
        let [seed_low, seed_high] = dropout.seed_words();
        Some(Self {
            dropout_threshold: dropout.threshold(),
            dropout_gain: dropout.gain() as f32,
            seed: PackedList(call.packed.seed),
            seed_low,
            seed_high,
        })
    }
}
