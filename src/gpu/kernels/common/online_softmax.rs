//! What `shaders/common/online_softmax.wgsl` takes, with the terms in `weighted_sums.wgsl`.

use super::{Logits, Sequence};
use crate::gpu::dispatch::{Pass, interface};

interface! {
    /// All that adds keys to a row's state.
    pub struct OnlineSoftmax {
        params {
            prefix: usize,
            /// How many workgroups share each row's keys.
            splits: usize,
        }
        shared {
            logits: Logits,
        }
    }
}

impl OnlineSoftmax {
    pub fn new(pass: &Pass<'_>) -> Self {
        let prefix = Sequence::first_keys(pass.call.problem.options.prefix);
        Self { prefix, splits: pass.splits, logits: Logits::new(pass) }
    }
}
