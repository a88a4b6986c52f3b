//! A linear layer whose spectral norm is one learned number.

use super::direction::Direction;
use crate::{Error, Result};
use burn::config::Config;
use burn::module::{Flag, Initializer, Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::module::linear;
use burn::tensor::{DType, Device, Distribution, FloatDType, Tensor, assert_shape};

/// Power iterations in a new layer. A random matrix's largest singular values lie close together.
const FIRST_ITERATIONS: usize = 50;
/// Keeps weights of 0 from giving NaN. Its square is a normal f32.
const TINY: f32 = 1e-12;

/// Settings of a [`SigmaReparamLinear`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct SigmaReparamLinearConfig {
    /// The size of the input features.
    pub d_input: usize,
    /// The size of the output features.
    pub d_output: usize,
    /// Whether there is a bias. The default is true.
    #[config(default = true)]
    pub bias: bool,
    /// The first weights and bias. The default is that of [`Linear`].
    #[config(default = "LinearConfig::new(1, 1).initializer")]
    pub initializer: Initializer,
    /// The first spectral norm. The default is 1.
    #[config(default = 1.0)]
    pub gamma: f64,
    // Later settings must be `Option`s, or stored configs stop loading: see `mod.rs`.
}

impl SigmaReparamLinearConfig {
    /// Makes the layer, on any backend.
    pub fn init(&self, device: &Device) -> Result<SigmaReparamLinear> {
        Error::check_not_zero("d_input", self.d_input)?;
        Error::check_not_zero("d_output", self.d_output)?;
        if !self.gamma.is_finite() {
            return Err(Error::argument("gamma", self.gamma, "a finite number"));
        }
        let linear = LinearConfig::new(self.d_input, self.d_output)
            .with_bias(self.bias)
            .with_initializer(self.initializer.clone());
        let gamma = Initializer::Constant { value: self.gamma }.init([1], device);
        Ok(SigmaReparamLinear::settled(linear.init(device), gamma, Param::from_bool(true)))
    }
}

/// A linear layer with weights `(gamma / sigma(W)) W`, where `sigma` is the largest singular value
/// and `gamma` is learned (Zhai et al., 2023). Logits then grow only as fast as `gamma` does.
///
/// `sigma` is `u W v`, for unit vectors that follow `W` by power iteration and are saved in
/// records. Clones share them until an optimiser or a record changes one's weights.
#[derive(Module, Debug)]
pub struct SigmaReparamLinear {
    /// `W` and the bias. Replace it through [`with_linear`](Self::with_linear): after an
    /// assignment, `sigma` is too low until training has made some iterations.
    pub linear: Linear,
    /// The spectral norm of the weights in use, `[1]`.
    pub gamma: Param<Tensor<1>>,
    /// `[d_input, 1]`.
    u: Direction,
    /// `[1, d_output]`.
    v: Direction,
    training: Param<Flag>,
}

impl SigmaReparamLinear {
    /// From `[..., d_input]` to `[..., d_output]`.
    ///
    /// In training, that is with autodiff and unless frozen, each call makes one power iteration.
    ///
    /// # Panics
    ///
    /// Like [`Linear`], if the last axis is not `d_input`.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let d_input = self.linear.weight.lazy_shape()[0];
        assert_shape!(x, [.., d_input]);
        if self.training.is_enabled() && self.gamma.val().is_autodiff() {
            self.iterate();
        }
        linear(x, self.weight(), self.linear.bias.as_ref().map(Param::val))
    }

    /// The same layer with other weights and bias, such as trained ones, and their `sigma`.
    #[must_use]
    pub fn with_linear(self, linear: Linear) -> Self {
        Self::settled(linear, self.gamma, self.training)
    }

    /// The estimate of `W`'s largest singular value, f32 `[1]`. Gradients flow through it to `W`.
    pub fn sigma(&self) -> Tensor<1> {
        let weight = self.linear.weight.val().cast(FloatDType::F32);
        let device = weight.device();
        let row = (weight * self.u.on(&device)).sum_dim(0);
        // Just after an iteration this is the stored `v`. If `W` has changed since, that could
        // give a sigma near 0 or below it, and so huge weights.
        let v = unit(row.clone().without_autodiff(), self.v.on(&device));
        (row * v).sum()
    }

    /// The weights in use, `[d_input, d_output]`.
    pub fn weight(&self) -> Tensor<2> {
        let stored = self.linear.weight.val();
        let dtype = stored.dtype();
        let factor = self.gamma.val().cast(FloatDType::F32) / self.sigma().clamp_min(TINY);
        (stored.cast(FloatDType::F32) * factor.unsqueeze()).cast(dtype)
    }

    /// The plain layer that gives the same results, for inference.
    pub fn fold(self) -> Linear {
        let folded = self.weight().detach();
        let Linear { weight, bias } = self.linear;
        Linear { weight: weight.map(|old| folded.set_require_grad(old.is_require_grad())), bias }
    }

    fn settled(linear: Linear, gamma: Param<Tensor<1>>, training: Param<Flag>) -> Self {
        let weight = linear.weight.val();
        let ([d_input, d_output], device) = (weight.dims(), weight.device());
        let start = |shape| {
            let normal = Distribution::Normal(0.0, 1.0);
            Direction::new(Tensor::random(shape, normal, (&device, DType::F32)))
        };
        let layer =
            Self { linear, gamma, u: start([d_input, 1]), v: start([1, d_output]), training };
        (0..FIRST_ITERATIONS).for_each(|_| layer.iterate());
        layer
    }

    fn iterate(&self) {
        let weight = self.linear.weight.val();
        let device = weight.device();
        let weight = weight.without_autodiff().cast(FloatDType::F32);
        let (u, v) = (self.u.on(&device), self.v.on(&device));
        let u = unit((weight.clone() * v.clone()).sum_dim(1), u);
        let v = unit((weight * u.clone()).sum_dim(0), v);
        for (direction, vector) in [(&self.u, u), (&self.v, v)] {
            direction.set(match device.gradient_checkpointing_strategy() {
                Some(strategy) => vector.autodiff().with_gradient_checkpointing_strategy(strategy),
                None => vector,
            });
        }
    }
}

/// `vector` at length 1, or `previous` if it is 0, from which the iteration would never recover.
fn unit(vector: Tensor<2>, previous: Tensor<2>) -> Tensor<2> {
    let vector = vector + previous * TINY;
    vector.clone() / vector.square().sum().sqrt().unsqueeze()
}
