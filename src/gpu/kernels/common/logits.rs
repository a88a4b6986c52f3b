//! What `shaders/common/logits.wgsl` takes.

use super::dropout::Dropout;
use super::functions::Text;
use super::{SoftmaxOptions, Visibility};
use crate::functions::Leaf;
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
            has_score_function: bool,
            has_dropout: bool,
        }
        shared {
            visibility: Visibility,
            options: SoftmaxOptions,
            score_function: Option<Text>,
            dropout: Option<Dropout>,
        }
    }
}

impl Logits {
    pub fn new(pass: &Pass<'_>) -> Self {
        Self::with_slopes(pass, None)
    }

    /// With the score function's derivative by `leaf`.
    pub fn with_slopes(pass: &Pass<'_>, leaf: Option<Leaf>) -> Self {
        let (call, softcap) = (pass.call, pass.call.problem.options.softcap);
        let (score_function, dropout) = (Text::of_score(call, leaf), Dropout::new(call));
        Self {
            scale: call.problem.scale() as f32,
            softcap: softcap.unwrap_or(1.0),
            slopes: PackedList(call.packed.alibi),
            has_softcap: softcap.is_some(),
            has_alibi: call.packed.alibi.is_some(),
            has_score_function: score_function.is_some(),
            has_dropout: dropout.is_some(),
            score_function,
            dropout,
            visibility: Visibility::new(pass),
            options: SoftmaxOptions::new(call, pass.block),
        }
    }
}
