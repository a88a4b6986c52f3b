//! A call stated as one score and one value per key, run through every operation that can give it.

use crate::support::Owned;
use crate::support::backends::{backends, describe};
use crate::support::inputs::{FEATURES, WITH_WEIGHTS, shard};
use crate::support::runs::{Runs, run_everywhere};
use attnscope::half::f16;
use attnscope::ndarray::Array2;
use attnscope::{Attention, DType, Inputs, Stats, Tensor, finish};

/// Queries and keys: inside one tile, one past the edges of tiles, split for having few rows, and
/// split for being long.
pub const LENGTHS: [(usize, usize); 5] = [(1, 3), (9, 65), (129, 129), (2, 1025), (1, 8193)];

pub struct Scenario {
    pub queries: usize,
    pub scores: Vec<f32>,
    pub values: Vec<f32>,
    /// The optional tensors.
    pub extras: Owned,
}

impl Scenario {
    /// Every score is 0 and every value is `value`.
    pub fn new(queries: usize, keys: usize, value: f32) -> Self {
        Self {
            queries,
            scores: vec![0.0; keys],
            values: vec![value; keys],
            extras: Inputs::default(),
        }
    }

    /// Every score is 0, and key `j` has the value `j + 1`.
    pub fn counting(queries: usize, keys: usize) -> Self {
        Self { values: (1..=keys).map(|j| j as f32).collect(), ..Self::new(queries, keys, 0.0) }
    }

    pub fn key(mut self, index: usize, score: f32, value: f32) -> Self {
        (self.scores[index], self.values[index]) = (score, value);
        self
    }

    pub fn with(self, add: impl FnOnce(Owned) -> Owned) -> Self {
        Self { extras: add(self.extras), ..self }
    }

    /// Masks every key but these.
    pub fn only(self, visible: &[usize]) -> Self {
        let mask: Vec<bool> = (0..self.scores.len()).map(|key| visible.contains(&key)).collect();
        self.with(|inputs| inputs.mask(mask))
    }

    /// Attention with its weights, the same in f16 (some kernels take nothing else), attention in
    /// two shards, and the standalone softmax, each on every backend.
    pub fn run(&self, attn: &Attention) -> Runs {
        let attn = attn.clone().scale(1.0).stats(WITH_WEIGHTS);
        let fused = attn.clone().stats(Stats::all().per_row());
        let routes = [
            run_everywhere(&attn, &self.qkv(DType::F32)),
            run_everywhere(&fused, &self.qkv(DType::F16)),
            self.run_in_shards(&fused),
            run_everywhere(&attn, &self.given_scores()),
        ];
        Runs(routes.into_iter().flat_map(|runs| runs.0).collect())
    }

    /// Each score is `4 * high + low`, so that f16 holds scores past its range and precision.
    pub fn qkv(&self, dtype: DType) -> Owned {
        let keys = self.scores.len();
        let mut q = Array2::<f32>::zeros((self.queries, FEATURES));
        q.column_mut(0).fill(4.0);
        q.column_mut(FEATURES - 1).fill(1.0);
        let mut k = Array2::<f32>::zeros((keys, FEATURES));
        for (mut key, &score) in k.rows_mut().into_iter().zip(&self.scores) {
            key[0] = f16::from_f32(score / 4.0).to_f32();
            key[FEATURES - 1] = if score.is_finite() { score - 4.0 * key[0] } else { 0.0 };
        }
        let v = Array2::from_shape_fn((keys, FEATURES), |(key, _)| self.values[key]);
        let mut inputs = self.extras.clone();
        [inputs.q, inputs.k, inputs.v] = [q, k, v].map(|x| Some(Tensor::from(x).cast(dtype)));
        inputs
    }

    pub fn given_scores(&self) -> Owned {
        let shape = (self.queries, self.scores.len());
        let mut inputs = self.extras.clone();
        inputs.scores = Some(Array2::from_shape_fn(shape, |(_, key)| self.scores[key]).into());
        inputs
    }

    fn run_in_shards(&self, attn: &Attention) -> Runs {
        let (inputs, keys) = (self.qkv(DType::F32), self.scores.len());
        let runs = backends(attn, &inputs).into_iter().map(|(name, backend)| {
            let parts = [keys / 2..keys, 0..keys / 2].map(|held| {
                attn.partial(&*backend, &shard(&inputs, held.clone()), held.start, keys).unwrap()
            });
            let label = format!("{name} on two shards of {}", describe(attn, &inputs));
            (label, finish(&*backend, &parts).unwrap())
        });
        Runs(runs.collect())
    }
}
