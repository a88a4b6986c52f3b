//! What `shaders/common/logits.wgsl` takes.

use super::{SoftmaxOptions, Visibility};
use crate::gpu::dispatch::{PackedList, Pass, interface};

interface! {
    /// All that turns scores into logits.
    pub struct Logits {
        params {
            scale: f32,
            softcap: f32,
            slopes: PackedList,
        }
        constants {
            has_softcap: bool,
            has_alibi: bool,
        }
        shared {
            visibility: Visibility,
            options: SoftmaxOptions,
        }
    }
}

impl Logits {
    pub fn new(pass: &Pass<'_>) -> Self {
        let (call, softcap) = (pass.call, pass.call.problem.options.softcap);
        Self {
            scale: call.problem.scale() as f32,
            softcap: softcap.unwrap_or(1.0),
            slopes: PackedList(call.packed.alibi),
            has_softcap: softcap.is_some(),
            has_alibi: call.packed.alibi.is_some(),
            visibility: Visibility::new(pass),
            options: SoftmaxOptions::new(call, pass.block),
        }
    }
}
