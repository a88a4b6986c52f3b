//! The tensors of a call.

use crate::device::check_same;
use crate::{Error, Result};
use attnscope::Inputs;
use burn::backend::DispatchTensor;
use burn::tensor::{Bool, Device, Int, Tensor};

/// The tensors of one call to [`attention`](crate::attention()). They may have any strides.
#[derive(Clone, Debug)]
#[must_use]
pub struct AttentionInput {
    pub(crate) tensors: Inputs<DispatchTensor>,
    pub(crate) summarize: bool,
}

impl AttentionInput {
    /// Queries `[B, H, Nq, D]`, keys `[B, Hkv, Nk, D]` and values `[B, Hkv, Nk, Dv]`, all in f32,
    /// all in f16 or all in bf16. `Hkv` divides `H`.
    pub fn new(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Self {
        let tensors = Inputs::new(q.into_dispatch(), k.into_dispatch(), v.into_dispatch());
        Self { tensors, summarize: false }
    }

    /// Hides keys; **true is hidden**, as elsewhere in Burn. It broadcasts to `[B, H, Nq, Nk]`.
    pub fn mask(self, hidden: Tensor<4, Bool>) -> Self {
        Self { tensors: self.tensors.mask(hidden.into_dispatch()), ..self }
    }

    /// Added to the scores. It broadcasts to `[B, H, Nq, Nk]`, and must not require a gradient.
    pub fn bias(self, bias: Tensor<4>) -> Self {
        Self { tensors: self.tensors.bias(bias.into_dispatch()), ..self }
    }

    /// One ALiBi slope per head, `[H]`. They must not require a gradient.
    pub fn alibi(self, slopes: Tensor<1>) -> Self {
        Self { tensors: self.tensors.alibi(slopes.into_dispatch()), ..self }
    }

    /// One extra logit per head, `[H]`, which takes weight and has no value. It can be learned.
    pub fn sink(self, logits: Tensor<1>) -> Self {
        Self { tensors: self.tensors.sink(logits.into_dispatch()), ..self }
    }

    /// Temperatures that broadcast to `[B, H, Nq]`. They can be learned; one that is not above 0
    /// makes its rows NaN.
    pub fn temperature(self, temperature: Tensor<3>) -> Self {
        Self { tensors: self.tensors.temperature(temperature.into_dispatch()), ..self }
    }

    /// How many keys of each sequence are real, `[B]`. The rest are never read.
    pub fn key_lengths(self, lengths: Tensor<1, Int>) -> Self {
        Self { tensors: self.tensors.key_lengths(lengths.into_dispatch()), ..self }
    }

    /// How many queries of each sequence are real, `[B]`. The rest see no key.
    pub fn query_lengths(self, lengths: Tensor<1, Int>) -> Self {
        Self { tensors: self.tensors.query_lengths(lengths.into_dispatch()), ..self }
    }

    /// Whether to compute [`Summaries`](crate::Summaries) too. The default is not to.
    pub fn summarize(self, summarize: bool) -> Self {
        Self { summarize, ..self }
    }

    /// The device of every tensor, with autodiff if any of them has it.
    pub(crate) fn device(&self) -> Result<Device> {
        let devices: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (name, device_of(tensor))).collect();
        let mut common = devices[0].1.clone();
        for (name, device) in devices {
            check_same(name, &device, &common)?;
            if device.is_autodiff() {
                common = device;
            }
        }
        Ok(common)
    }

    /// Whether a gradient must flow back through the call.
    pub(crate) fn is_tracked(&self) -> Result<bool> {
        let mut any = false;
        for (name, tensor) in self.tensors.iter() {
            let tracked = crate::bridge::is_tracked(tensor);
            if tracked && matches!(name, "bias" | "alibi") {
                return Err(Error::argument(
                    name,
                    "a tensor that requires a gradient",
                    "a constant, since the kernels give it no gradient: use \
                     `set_require_grad(false)` if it is not meant to be learned",
                ));
            }
            any |= tracked;
        }
        Ok(any)
    }
}

fn device_of(tensor: &DispatchTensor) -> Device {
    Device::new(burn::backend::TensorMetadata::device(tensor))
}
