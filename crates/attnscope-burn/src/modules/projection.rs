//! A linear layer of either kind.

use super::SigmaReparamLinear;
use burn::module::Module;
use burn::nn::Linear;
use burn::tensor::Tensor;

/// A linear layer, with or without sigma-reparam.
#[derive(Module, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a box is not a module")]
pub enum Projection {
    /// Burn's own.
    Plain(Linear),
    /// One whose spectral norm is learned.
    SigmaReparam(SigmaReparamLinear),
}

impl Projection {
    /// From `[..., d_input]` to `[..., d_output]`. Like [`Linear`], it panics on another shape.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Plain(linear) => linear.forward(x),
            Self::SigmaReparam(linear) => linear.forward(x),
        }
    }

    /// The plain layer that gives the same results.
    pub fn fold(self) -> Linear {
        match self {
            Self::Plain(linear) => linear,
            Self::SigmaReparam(linear) => linear.fold(),
        }
    }

    /// The weights as they are stored, `[d_input, d_output]`.
    pub(super) fn stored_weight(&self) -> Tensor<2> {
        match self {
            Self::Plain(linear) => linear.weight.base(),
            Self::SigmaReparam(layer) => layer.linear.weight.base(),
        }
    }
}

impl From<Linear> for Projection {
    fn from(linear: Linear) -> Self {
        Self::Plain(linear)
    }
}

impl From<SigmaReparamLinear> for Projection {
    fn from(linear: SigmaReparamLinear) -> Self {
        Self::SigmaReparam(linear)
    }
}
