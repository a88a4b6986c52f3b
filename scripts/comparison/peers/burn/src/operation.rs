//! A case's inputs on the device, and the call that is timed.

use crate::Stop;
use crate::case::Case;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Bool, Device, Distribution, Tensor, TensorData, activation, module};

/// WGSL has no bytes, so each entry of a mask takes four, and a buffer holds under 2 GiB.
const MOST_MASK_ENTRIES: usize = 1 << 28;

pub enum Operation {
    Softmax { scores: Tensor<4> },
    Attention { q: Tensor<4>, k: Tensor<4>, v: Tensor<4>, mask: Mask },
}

pub enum Mask {
    None,
    Causal,
    Hidden(Tensor<4, Bool>),
}

impl Operation {
    pub fn new(case: &Case, device: &Device) -> Result<Self, Stop> {
        let Case { batch, heads, kv_heads, queries, keys, dim, .. } = *case;
        let random = |shape: [usize; 4]| {
            Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), (device, case.dtype))
        };
        if case.is_softmax {
            if case.hides_keys() {
                return Err(Stop::Unsupported("its softmax takes no mask".into()));
            }
            return Ok(Self::Softmax { scores: random([batch, heads, queries, keys]) });
        }
        let mask = Mask::new(case, device)?;
        // Burn has no grouped heads. Without a mask a group's heads can be the queries of one
        // head, which reads each key once. With one, each head gets keys of its own.
        let stored_heads = if case.hides_keys() { heads } else { kv_heads };
        let q = random([batch, stored_heads, heads / stored_heads * queries, dim]);
        let [k, v] = [[batch, stored_heads, keys, dim]; 2].map(random);
        Ok(Self::Attention { q, k, v, mask })
    }

    pub fn submit(&self) -> Tensor<4> {
        match self {
            Self::Softmax { scores } => activation::softmax(scores.clone(), 3),
            Self::Attention { q, k, v, mask } => {
                // Any explicit scale, even the default one, would select Burn's unfused route.
                let is_causal = matches!(mask, Mask::Causal);
                let options = AttentionModuleOptions { scale: None, softcap: None, is_causal };
                let hidden = match mask {
                    Mask::Hidden(hidden) => Some(hidden.clone()),
                    Mask::None | Mask::Causal => None,
                };
                module::attention(q.clone(), k.clone(), v.clone(), hidden, None, options)
            }
        }
    }
}

impl Mask {
    fn new(case: &Case, device: &Device) -> Result<Self, Stop> {
        let Case { batch, heads, queries, keys, .. } = *case;
        if case.window == 0 {
            return Ok(if case.hides_keys() { Self::Causal } else { Self::None });
        }
        if queries * keys > MOST_MASK_ENTRIES {
            return Err(Stop::Unsupported("a window needs a mask too large for a buffer".into()));
        }
        let hidden: Vec<_> =
            (0..queries * keys).map(|at| !case.is_visible(at / keys, at % keys)).collect();
        let data = TensorData::new(hidden, [1, 1, queries, keys]);
        let shared = Tensor::<4, Bool>::from_data(data, device);
        Ok(Self::Hidden(shared.expand([batch, heads, queries, keys])))
    }
}
