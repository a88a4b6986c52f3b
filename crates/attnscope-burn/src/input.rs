//! The tensors of a call.

use crate::device::check_same;
use crate::{Error, Result};
use attnscope::functions::TABLES;
use attnscope::{Gradients, Inputs};
use burn::backend::DispatchTensor;
use burn::tensor::{Bool, Device, Int, Tensor};

/// The tensors of one call to [`attention`](crate::attention()). They may have any strides.
#[derive(Clone, Debug)]
#[must_use]
pub struct AttentionInput {
    pub(crate) tensors: Inputs<DispatchTensor>,
    pub(crate) summarize: bool,
    pub(crate) top_keys: Option<usize>,
    /// The number of a table that cannot be, for the call to refuse.
    stray_table: Option<usize>,
}

impl AttentionInput {
    /// Queries `[B, H, Nq, D]`, keys `[B, Hkv, Nk, D]` and values `[B, Hkv, Nk, Dv]`, all in f32,
    /// all in f16 or all in bf16. `Hkv` divides `H`.
    pub fn new(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Self {
        let tensors = Inputs::new(q.into_dispatch(), k.into_dispatch(), v.into_dispatch());
        Self { tensors, summarize: false, top_keys: None, stray_table: None }
    }

    /// Hides keys; **true is hidden**, as elsewhere in Burn. It broadcasts to `[B, H, Nq, Nk]`.
    pub fn mask(self, hidden: Tensor<4, Bool>) -> Self {
        Self { tensors: self.tensors.mask(hidden.into_dispatch()), ..self }
    }

    /// Added to the scores. It broadcasts to `[B, H, Nq, Nk]`, and can be learned.
    pub fn bias(self, bias: Tensor<4>) -> Self {
        Self { tensors: self.tensors.bias(bias.into_dispatch()), ..self }
    }

    /// One ALiBi slope per head, `[H]`. They can be learned.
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

    /// Packs sequences along the token axis of a batch of 1: sequence `b` has the queries from
    /// `starts[b]` up to `starts[b + 1]`. Without [`key_starts`](Self::key_starts) it has those keys too.
    pub fn query_starts(self, starts: Tensor<1, Int>) -> Self {
        Self { tensors: self.tensors.query_starts(starts.into_dispatch()), ..self }
    }

    /// The same for the keys and values.
    pub fn key_starts(self, starts: Tensor<1, Int>) -> Self {
        Self { tensors: self.tensors.key_starts(starts.into_dispatch()), ..self }
    }

    /// What a score or mask function reads as `Table::floats(number)`. It can be learned.
    pub fn table<const D: usize>(self, number: usize, table: Tensor<D>) -> Self {
        self.any_table(number, table.into_dispatch())
    }

    /// What one reads as `Table::integers(number)`.
    pub fn int_table<const D: usize>(self, number: usize, table: Tensor<D, Int>) -> Self {
        self.any_table(number, table.into_dispatch())
    }

    /// Two integers that take the place of dropout's seed. Give new ones at each step: a new seed in
    /// the options would need a new plan.
    pub fn seed(self, seed: Tensor<1, Int>) -> Self {
        Self { tensors: self.tensors.seed(seed.into_dispatch()), ..self }
    }

    /// Lists so many [`TopKeys`](crate::TopKeys) of each query, from 1 to 16.
    pub fn top_keys(self, count: usize) -> Self {
        Self { top_keys: Some(count), ..self }
    }

    /// Whether to compute [`Summaries`](crate::Summaries) too. The default is not to.
    pub fn summarize(self, summarize: bool) -> Self {
        Self { summarize, ..self }
    }

    pub(crate) fn any_table(mut self, number: usize, table: DispatchTensor) -> Self {
        match self.tensors.field_mut(&format!("table_{number}")) {
            Some(field) => *field = Some(table),
            None => self.stray_table = Some(number),
        }
        self
    }

    /// As the kernels take it: packed sequences have no batch axis.
    pub(crate) fn checked(mut self) -> Result<Self> {
        if let Some(number) = self.stray_table {
            return Err(Error::argument(
                "table",
                number,
                format!("a number from 0 to {}", TABLES - 1),
            ));
        }
        let Inputs { q, k, v, query_starts, .. } = &mut self.tensors;
        for (name, field) in [("q", q), ("k", k), ("v", v)] {
            let Some(tensor) = field.take_if(|_| query_starts.is_some()) else { continue };
            let tensor = Tensor::<4>::from_dispatch(tensor);
            if tensor.dims()[0] != 1 {
                let found = format!("{:?}", tensor.dims());
                return Err(Error::argument(name, found, "a batch of 1 beside `query_starts`"));
            }
            *field = Some(tensor.squeeze_dim::<3>(0).into_dispatch());
        }
        Ok(self)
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
    pub(crate) fn is_tracked(&self) -> bool {
        self.tensors.iter().any(|(_, tensor)| crate::bridge::is_tracked(tensor))
    }

    /// Those that the backward pass must be asked for.
    pub(crate) fn gradients(&self) -> Gradients {
        let tracked = self.tensors.iter().filter(|(_, tensor)| crate::bridge::is_tracked(tensor));
        tracked.filter_map(|(name, _)| name.parse::<Gradients>().ok()).collect()
    }
}

fn device_of(tensor: &DispatchTensor) -> Device {
    Device::new(burn::backend::TensorMetadata::device(tensor))
}
