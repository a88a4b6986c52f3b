//! The work that a case cannot avoid, which rates are measured against.

use super::{Case, Operation};
use crate::Stats;

/// A maximum, a subtraction, an exponential, a sum and a division.
const SOFTMAX_FLOPS_PER_PAIR: f64 = 5.0;

impl Case {
    /// The operations that a run needs. It counts visible pairs only, and for attention only the
    /// matrix products: two forward, and five backward, where the scores are made again.
    pub fn flops(&self) -> f64 {
        self.unrolled().requests().iter().map(Self::request_flops).sum()
    }

    /// The bytes that a run moves if it reads each needed input once, and writes each result once.
    pub fn bytes(&self) -> f64 {
        self.unrolled().requests().iter().map(Self::request_bytes).sum()
    }

    /// With every key that a step's queries see: the cache is full for the first, and each of the
    /// others brings one more.
    fn unrolled(&self) -> Self {
        Self {
            keys: self.keys + if self.streamed { self.queries.saturating_sub(1) } else { 0 },
            ..*self
        }
    }

    fn request_flops(&self) -> f64 {
        self.visible_pairs()
            * match self.operation {
                Operation::Attention { head_dim, value_dim, .. } if self.backward => {
                    let forward = if self.with_forward { head_dim + value_dim } else { 0 };
                    2.0 * (forward + 3 * head_dim + 2 * value_dim) as f64
                }
                Operation::Attention { head_dim, value_dim, .. } => {
                    2.0 * (head_dim + value_dim) as f64
                }
                Operation::Softmax => SOFTMAX_FLOPS_PER_PAIR,
            }
    }

    fn request_bytes(&self) -> f64 {
        let (stats, element) = (self.options.stats(), self.dtype.size() as f64);
        let rows = self.batch as f64 * self.heads as f64 * self.queries as f64;
        let weights = 4.0 * rows * self.keys as f64;
        let columns = self.batch as f64 * self.heads as f64 * self.keys as f64;
        let count = |some: Stats| some.names().count() as f64;
        let statistics = 4.0 * (rows * count(stats.per_row()) + columns * count(stats.per_key()));
        match self.operation {
            Operation::Attention { kv_heads, head_dim, value_dim } => {
                let keys = self.batch as f64
                    * kv_heads as f64
                    * self.keys_seen(0, self.queries.saturating_sub(1));
                let tensors = (rows + keys) * (head_dim + value_dim) as f64 * element;
                if self.backward {
                    // It reads the gradients of what the forward pass writes, and writes three more.
                    let keys = self.batch as f64 * kv_heads as f64 * self.keys as f64;
                    let written = rows * head_dim as f64 + keys * (head_dim + value_dim) as f64;
                    let results = rows * value_dim as f64 * element + statistics;
                    let forward = if self.with_forward { results } else { 0.0 };
                    return tensors + statistics + written * element + forward;
                }
                tensors + statistics + if stats.contains(Stats::WEIGHTS) { weights } else { 0.0 }
            }
            Operation::Softmax => self.visible_pairs() * element + weights + statistics,
        }
    }

    fn visible_pairs(&self) -> f64 {
        let per_head: f64 = (0..self.queries).map(|query| self.keys_seen(query, query)).sum();
        per_head * self.batch as f64 * self.heads as f64
    }

    /// How many keys are visible to at least one of the queries from `first` to `last`.
    pub(super) fn keys_seen(&self, first: usize, last: usize) -> f64 {
        let (options, keys) = (&self.options, self.keys as i128);
        let after = |query| i128::from(self.position(query)) + 1;
        let end =
            options.lookahead().map_or(keys, |ahead| after(last) + ahead as i128).clamp(0, keys);
        let start = options.window.map_or(0, |window| after(first) - window as i128).clamp(0, end);
        let kept = start.min(options.keep_first.unwrap_or(0) as i128);
        (kept + end - start) as f64
    }
}
