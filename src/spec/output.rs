//! The results of a call, on the host.

use super::{Element, Float, Gradients, HeadSummary, PairTensor, Tensor};
use crate::error::{Error, Result};
use crate::functions::TABLES;
use ndarray::{ArrayD, ArrayViewD, ArrayViewMutD};
use std::ops::Range;

/// The results of a call, and what computed them.
///
/// Results keep the rank of the input. Asking for one that was not computed is an error.
#[derive(Clone, Debug)]
pub struct Output {
    pub(crate) tensors: Vec<(&'static str, Tensor<'static>)>,
    pub(crate) backend: &'static str,
    pub(crate) kernel: String,
    pub(crate) passed_over: Vec<PassedOver>,
    /// Of each sequence, for the sink measures. Only calls on host tensors know it.
    pub(crate) left_padding: Option<Vec<Span>>,
}

/// Where a sequence lies along the last axis of per-row and per-key results.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub left_padding: usize,
}

/// A kernel or an optional feature that a device offers, but that is not used there, usually
/// because it failed a small known problem. It prints as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// Such as `"matrix-16 in f16"` or `"subgroup"`.
    pub name: String,
    /// What went wrong.
    pub reason: String,
}

impl std::fmt::Display for PassedOver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "passed over {} for a portable kernel: {}", self.name, self.reason)
    }
}

impl Output {
    /// The weighted values, `[B, H, Nq, Dv]`. `T` is the type of `q`.
    pub fn out<T: Float>(&self) -> Result<ArrayViewD<'_, T>> {
        self.array("out")
    }

    /// Takes [`out`](Self::out) with no copy.
    pub fn into_out<T: Float>(self) -> Result<ArrayD<T>> {
        self.into_array("out")
    }

    /// Takes every result, with its name and no copy.
    pub fn into_tensors(self) -> Vec<(&'static str, Tensor<'static>)> {
        self.tensors
    }

    /// The gradient of `q`, in its shape and type. A call gives gradients if one comes in.
    ///
    /// ```
    /// use attnscope::{Attention, Gpu, Inputs, ndarray::array};
    ///
    /// let (q, k, v) = (array![[0.0f32]], array![[1.0f32], [-1.0]], array![[3.0f32], [1.0]]);
    /// let inputs = Inputs::new(&q, &k, &v).d_out(array![[1.0f32]]);
    /// let result = Attention::new().run(&Gpu::new()?, &inputs)?;
    /// // `out` is 2 + tanh(q).
    /// assert!((result.d_q::<f32>()?[[0, 0]] - 1.0).abs() < 1e-5);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    pub fn d_q<T: Float>(&self) -> Result<ArrayViewD<'_, T>> {
        self.array("d_q")
    }

    /// The gradient of `k`, in its shape and type.
    pub fn d_k<T: Float>(&self) -> Result<ArrayViewD<'_, T>> {
        self.array("d_k")
    }

    /// The gradient of `v`, in its shape and type.
    pub fn d_v<T: Float>(&self) -> Result<ArrayViewD<'_, T>> {
        self.array("d_v")
    }

    /// The gradient of `scores`, in their shape.
    pub fn d_scores(&self) -> Result<ArrayViewD<'_, f32>> {
        self.array("d_scores")
    }

    /// The gradient of the `sink` tensor, in its shape.
    pub fn d_sink(&self) -> Result<ArrayViewD<'_, f32>> {
        self.array("d_sink")
    }

    /// The gradient of the `temperature` tensor, in its shape.
    pub fn d_temperature(&self) -> Result<ArrayViewD<'_, f32>> {
        self.array("d_temperature")
    }

    /// The gradient of `bias`, in its shape, if [`Attention::gradients`](crate::Attention::gradients)
    /// asked for it.
    pub fn d_bias(&self) -> Result<ArrayViewD<'_, f32>> {
        self.array("d_bias")
    }

    /// The same for `alibi`.
    pub fn d_alibi(&self) -> Result<ArrayViewD<'_, f32>> {
        self.array("d_alibi")
    }

    /// The same for the table of this number.
    pub fn d_table(&self, number: usize) -> Result<ArrayViewD<'_, f32>> {
        if number >= TABLES {
            return Err(Error::argument("number", number, format!("0 to {}", TABLES - 1)));
        }
        self.array(PairTensor::Table(number).gradient_name())
    }

    /// [`Stats::HEAD_SUMMARY`](crate::Stats::HEAD_SUMMARY), one for each head.
    pub fn head_summaries(&self) -> Result<Vec<HeadSummary>> {
        Ok(HeadSummary::of_each_head(self.array("head_summary")?))
    }

    /// From a cache, beside a per-key statistic: which token of its stream each column stands for,
    /// `[B, Hkv, Nk]`. It is -1 for a column that has no key.
    pub fn key_tokens(&self) -> Result<ArrayViewD<'_, i32>> {
        self.array("key_tokens")
    }

    /// The result with this name: `"out"`, a gradient such as `"d_q"`, or one of
    /// [`Stats::names`](crate::Stats::names).
    pub fn get(&self, name: &str) -> Option<Tensor<'_>> {
        self.iter().find_map(|(known, tensor)| (known == name).then_some(tensor))
    }

    /// Every result, with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Tensor<'_>)> {
        self.tensors.iter().map(|(name, tensor)| (*name, tensor.view()))
    }

    /// The backend that ran: `"gpu"`, `"cpu"` or `"reference"`.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// The kernel that ran; on the CPU, the [`SimdLevel`](crate::SimdLevel).
    pub fn kernel(&self) -> &str {
        &self.kernel
    }

    /// What would have run, had it not failed a known problem on this device. Usually nothing.
    pub fn passed_over(&self) -> &[PassedOver] {
        &self.passed_over
    }

    pub(crate) fn into_array<T: Element>(mut self, name: &'static str) -> Result<ArrayD<T>> {
        let index = self.position(name)?;
        self.tensors.swap_remove(index).1.into_array()
    }

    /// Changes an f32 result in place, if there is one of this name.
    pub(crate) fn edit(
        &mut self,
        name: &'static str,
        change: impl FnOnce(&mut ArrayViewMutD<'_, f32>),
    ) -> Result<()> {
        if let Ok(index) = self.position(name) {
            let mut array = self.tensors.remove(index).1.into_array()?;
            change(&mut array.view_mut());
            self.tensors.insert(index, (name, array.into()));
        }
        Ok(())
    }

    pub(super) fn array<T: Element>(&self, name: &'static str) -> Result<ArrayViewD<'_, T>> {
        self.tensors[self.position(name)?].1.as_array()
    }

    fn position(&self, name: &'static str) -> Result<usize> {
        self.tensors.iter().position(|(known, _)| *known == name).ok_or_else(|| {
            let expected = match name {
                "out" => "a call with `v`",
                "key_tokens" => "a cache's step with a per-key statistic",
                _ if Gradients::all().tensors().any(|tensor| tensor.gradient_name() == name) => {
                    "a backward pass that asks for it with `Attention::gradients`"
                }
                _ if name.starts_with("d_") => {
                    "a call with that tensor, and with `d_out`, `d_weights`, `d_entropy` or `d_lse`"
                }
                _ => "a call that asks for it with `Attention::stats`",
            };
            Error::argument(name, "no such result", expected)
        })
    }
}
