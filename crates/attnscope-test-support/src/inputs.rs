//! Seeded inputs, and the few sets of options that tests share: each new set compiles shaders.

use super::Owned;
use attnscope::ndarray::ArrayD;
use attnscope::{Attention, DType, Inputs, Mask, Stats, Tensor};
use fastrand::Rng;

/// The head size of every test that is not about head sizes.
pub const FEATURES: usize = 16;

/// The statistics that every kernel gives.
pub const WITH_WEIGHTS: Stats = Stats::all().per_row().union(Stats::WEIGHTS);

/// No option, and every statistic of the fused pass.
pub fn plain() -> Attention {
    Attention::new().stats(Stats::all().per_row())
}

/// Every option that can go with [`Shape::with_every_tensor`], and every statistic.
pub fn every_option() -> Attention {
    let mask = Mask::none().lookahead(3).window(150).keep_first(5);
    Attention::new().mask(mask).scale(0.3).softcap(4.0).prefix(7).stats(WITH_WEIGHTS)
}

/// Unit-normal values.
pub fn normal(seed: u64, shape: &[usize]) -> ArrayD<f32> {
    let mut rng = Rng::with_seed(seed);
    ArrayD::from_shape_simple_fn(shape, || {
        (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos()
    })
}

/// Rows of uneven weights that each sum to `total`.
pub fn weights(seed: u64, shape: &[usize], total: f64) -> ArrayD<f32> {
    let mut weights = normal(seed, shape).mapv(|z| f64::from(z).exp());
    for mut row in weights.rows_mut() {
        row *= total / row.sum();
    }
    weights.mapv(|p| p as f32)
}

/// The inputs with only `keys` of `k` and `v`.
pub fn shard<'a>(
    inputs: &'a Inputs<Tensor<'_>>,
    keys: std::ops::Range<usize>,
) -> Inputs<Tensor<'a>> {
    let cut = |name, tensor: &'a Tensor<'_>| match name {
        "k" | "v" => tensor.view().slice(tensor.shape().len() - 2, keys.clone()),
        _ => Ok(tensor.view()),
    };
    inputs.try_map(cut).unwrap()
}

/// The sizes and type of a call, from which it makes random tensors.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub dtype: DType,
    pub seed: u64,
}

impl Shape {
    /// One f32 head of one sequence.
    pub fn new(queries: usize, keys: usize) -> Self {
        let (head_dim, value_dim, dtype) = (FEATURES, FEATURES, DType::F32);
        Self { batch: 1, heads: 1, kv_heads: 1, queries, keys, head_dim, value_dim, dtype, seed: 0 }
    }

    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    pub fn heads(self, heads: usize, kv_heads: usize) -> Self {
        Self { heads, kv_heads, ..self }
    }

    pub fn features(self, head_dim: usize, value_dim: usize) -> Self {
        Self { head_dim, value_dim, ..self }
    }

    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub fn qkv(&self) -> Owned {
        Inputs::new(
            self.stored(0, &[self.batch, self.heads, self.queries, self.head_dim]),
            self.stored(1, &[self.batch, self.kv_heads, self.keys, self.head_dim]),
            self.stored(2, &[self.batch, self.kv_heads, self.keys, self.value_dim]),
        )
    }

    pub fn qk(&self) -> Owned {
        let mut inputs = self.qkv();
        inputs.v = None;
        inputs
    }

    pub fn scores(&self) -> Owned {
        Inputs::from_scores(self.stored(3, &[self.batch, self.heads, self.queries, self.keys]))
    }

    /// `main` with all seven optional tensors. Each sequence is shorter than the one before.
    pub fn with_every_tensor(&self, main: Owned) -> Owned {
        let Self { batch, heads, queries, keys, .. } = *self;
        let lengths = |most: usize| -> Vec<i32> {
            (0..batch).map(|sequence| (most - most * sequence / (batch + 1)) as i32).collect()
        };
        main.mask(self.normal(4, &[batch, 1, queries, keys]).mapv(|x| x > -1.0))
            .bias(self.stored(5, &[heads, queries, keys]))
            .temperature(self.normal(6, &[batch, heads, queries]).mapv(|x| 1.5 + x.tanh() / 2.0))
            .sink(self.normal(7, &[heads]))
            .alibi(self.normal(8, &[heads]).mapv(|x| x.abs() / 128.0))
            .key_lengths(lengths(keys))
            .query_lengths(lengths(queries))
    }

    /// `q`, `k`, `v` and all seven optional tensors.
    pub fn every_tensor(&self) -> Owned {
        self.with_every_tensor(self.qkv())
    }

    fn normal(&self, stream: u64, shape: &[usize]) -> ArrayD<f32> {
        normal(self.seed.wrapping_mul(16).wrapping_add(stream), shape)
    }

    fn stored(&self, stream: u64, shape: &[usize]) -> Tensor<'static> {
        Tensor::from(self.normal(stream, shape)).cast(self.dtype)
    }
}
