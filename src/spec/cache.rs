//! What a streaming cache holds, and the checks on what it is fed.

use super::attention::MAX_POSITION;
use super::problem::MAX_FEATURES;
use super::{Attention, DType, Inputs, Layout, Mask, Problem, Rope};
use crate::error::{Error, Result};
use std::f64::consts::TAU;

/// The shape and the policy of a [`Stream`](crate::Stream) or a [`KvCache`](crate::KvCache).
///
/// A cache keeps everything, or the last `window` tokens, or those and the first `keep_first`.
/// Each new token is appended, an old one is evicted if need be, and then its query attends.
///
/// ```
/// use attnscope::{CacheConfig, DType, Rope};
///
/// let streaming = CacheConfig::new(DType::F16, 8, 128).window(1020).keep_first(4).rope(Rope::new(1e4));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct CacheConfig {
    pub(crate) dtype: DType,
    pub(crate) batch: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) window: Option<usize>,
    keep_first: usize,
    pub(crate) rope: Option<Rope>,
    pub(crate) tokens_at_once: usize,
}

impl CacheConfig {
    /// The `argmax` of a key whose place in the stream is past what an i32 holds.
    pub const ARGMAX_TOO_FAR: i32 = -2;

    /// One sequence, all of which is kept, with no rotary embedding.
    pub fn new(dtype: DType, kv_heads: usize, head_dim: usize) -> Self {
        let (window, rope) = (None, None);
        Self {
            dtype,
            batch: 1,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            window,
            keep_first: 0,
            rope,
            tokens_at_once: 512,
        }
    }

    /// Holds this many sequences, each with a length of its own.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Gives the values another size than the keys.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// Keeps only this many recent tokens, the current one counted.
    pub fn window(self, tokens: usize) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// Keeps the first tokens too, beside the window.
    pub fn keep_first(self, tokens: usize) -> Self {
        Self { keep_first: tokens, ..self }
    }

    /// Rotates each key by its slot in the cache, and the query by the last slot. `q` and `k` then
    /// arrive unrotated.
    pub fn rope(self, rope: Rope) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Sets how many tokens of a chunk a device takes in one go; longer chunks go in parts, with
    /// the same result. A window needs that many spare slots. The default is 512.
    pub fn tokens_at_once(self, tokens: usize) -> Self {
        Self { tokens_at_once: tokens, ..self }
    }

    /// Without a window no token needs keeping apart.
    pub(crate) fn kept(&self) -> usize {
        self.window.map_or(0, |_| self.keep_first)
    }

    /// Empty without rotary embedding.
    pub(crate) fn frequencies(&self) -> Result<Vec<f64>> {
        self.rope.as_ref().map_or(Ok(Vec::new()), |rope| rope.frequencies(self.head_dim))
    }

    /// What a backend multiplies queries and keys by as it rotates them. Rotating can make a feature
    /// 1.42 times as large, which must still fit its type. Queries are rotated into f32.
    pub(crate) fn shrinking(&self) -> [f32; 2] {
        match (&self.rope, self.dtype) {
            (None, _) => [1.0, 1.0],
            (_, DType::F16) => [1.0, 0.5],
            _ => [0.5, 0.5],
        }
    }

    /// The problem for queries and keys that have [shrunk](Self::shrinking).
    pub(crate) fn for_shrunk(&self, problem: &Problem) -> Problem {
        let [queries, keys] = self.shrinking();
        let mut shrunk = problem.clone();
        shrunk.options.scale = Some(problem.scale() as f32 / (queries * keys));
        shrunk
    }

    /// The fraction of a turn that each slot adds to each pair, in 64 bits.
    pub(crate) fn turns(&self) -> Result<Vec<u64>> {
        let turn = |radians: &f64| ((radians / TAU).fract() * 2f64.powi(64)) as i128 as u64;
        Ok(self.frequencies()?.iter().map(turn).collect())
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !self.dtype.is_float() {
            return Err(Error::argument("dtype", self.dtype, "f32, f16 or bf16"));
        }
        let most = MAX_POSITION as usize / 4;
        for (name, value, range) in [
            ("batch", self.batch, 1..=most),
            ("kv_heads", self.kv_heads, 1..=most),
            ("head_dim", self.head_dim, 1..=MAX_FEATURES),
            ("value_dim", self.value_dim, 1..=MAX_FEATURES),
            ("window", self.window.unwrap_or(1), 1..=most),
            ("keep_first", self.kept(), 0..=most),
            ("tokens_at_once", self.tokens_at_once, 1..=most),
        ] {
            if !range.contains(&value) {
                return Err(Error::argument(
                    name,
                    value,
                    format!("{} to {}", range.start(), range.end()),
                ));
            }
        }
        self.frequencies().map(drop)
    }

    pub(crate) fn check_sequence(&self, sequence: usize) -> Result<()> {
        if sequence >= self.batch {
            return Err(Error::argument("sequence", sequence, format!("one of 0..{}", self.batch)));
        }
        Ok(())
    }

    /// Checks a chunk of new tokens. The problem's keys are those tokens, and its mask the policy.
    pub(crate) fn chunk(&self, options: &Attention, inputs: &Inputs<Layout>) -> Result<Problem> {
        let allowed = ["q", "k", "v", "temperature", "sink", "alibi", "query_lengths"];
        if let Some((name, layout)) = inputs.iter().find(|(name, _)| !allowed.contains(name)) {
            return Err(Error::argument(
                name,
                layout,
                format!("none: a cache takes only {}", allowed.join(", ")),
            ));
        }
        let (Some(_), Some(k), Some(v)) = (&inputs.q, &inputs.k, &inputs.v) else {
            let missing = allowed
                .into_iter()
                .find(|name| inputs.get(name).is_none())
                .expect("one is missing");
            return Err(Error::argument(missing, "none", "`q`, `k` and `v` for each new token"));
        };
        if ![Mask::none(), Mask::causal()].contains(&options.mask) {
            return Err(Error::argument(
                "mask",
                format!("{:?}", options.mask),
                "none or causal: the cache's policy is the mask",
            ));
        }
        if options.stats != options.stats.per_row() {
            return Err(Error::argument("stats", options.stats, "only per-row ones from a cache"));
        }
        let policy = Mask { window: self.window, keep_first: self.kept(), ..Mask::causal() };
        let problem = Problem::new(&options.unsaved().mask(policy), inputs)?;
        for (name, layout, found, wanted) in
            [("k", k, problem.head_dim, self.head_dim), ("v", v, problem.value_dim, self.value_dim)]
        {
            let shape = [self.batch, self.kv_heads, problem.queries, wanted];
            if (problem.dtype, [problem.batch(), problem.kv_heads, problem.keys, found])
                != (self.dtype, shape)
            {
                return Err(Error::argument(
                    name,
                    layout,
                    format!("{} for this cache and `q`", Layout::new(self.dtype, &shape)),
                ));
            }
        }
        Ok(problem)
    }
}
