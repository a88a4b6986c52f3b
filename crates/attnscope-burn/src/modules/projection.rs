//! A linear layer of either kind.

use super::SigmaReparamLinear;
use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor,
};
use burn::nn::Linear;
use burn::tensor::{Device, Tensor};
use std::fmt;

/// A linear layer, with or without sigma-reparam. Its records are those of the layer inside.
#[derive(Clone, Debug)]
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

/// Evaluates `$body` with `$layer` bound to the layer inside.
macro_rules! inside {
    ($projection:expr, $layer:ident => $body:expr) => {
        match $projection {
            Projection::Plain($layer) => $body,
            Projection::SigmaReparam($layer) => $body,
        }
    };
}

// The derive would put the variant's name in each parameter's path, which Burn's records lack.
impl Module for Projection {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        inside!(self, layer => layer.visit(visitor))
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        inside!(self, layer => layer.map(mapper).into())
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        inside!(self, layer => layer.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        inside!(self, layer => layer.fork(device).into())
    }

    fn to_device(self, device: &Device) -> Self {
        inside!(self, layer => layer.to_device(device).into())
    }

    fn train(self) -> Self {
        inside!(self, layer => layer.train().into())
    }

    fn valid(&self) -> Self {
        inside!(self, layer => layer.valid().into())
    }

    fn materialize(self) -> Self {
        inside!(self, layer => layer.materialize().into())
    }
}

impl ModuleDisplayDefault for Projection {
    fn content(&self, content: Content) -> Option<Content> {
        inside!(self, layer => content.add_single(layer).optional())
    }
}

impl ModuleDisplay for Projection {
    fn format(&self, settings: DisplaySettings) -> String {
        inside!(self, layer => layer.format(settings))
    }
}

impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        inside!(self, layer => fmt::Display::fmt(layer, f))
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
