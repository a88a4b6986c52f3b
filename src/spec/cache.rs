//! What a key-value cache holds.

use super::attention::MAX_POSITION;
use super::keys::MAX_FEATURES;
use super::{DType, Problem, Rope, SCALED_FEATURES};
use crate::error::{Error, Result};
use std::f64::consts::TAU;
use std::{fmt, str::FromStr};

/// How a cache stores keys and values. It prints as its name in lower case, and parses from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheType {
    /// 32-bit floats.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8 bits a number, and a scale for each 32 features: 8.5 bits in all.
    Q8,
    /// 4 bits a number, and a scale and a least value for each 32 features: 5 bits in all.
    Q4,
}

impl CacheType {
    const NAMES: [(Self, &str); 5] = [
        (Self::F32, "f32"),
        (Self::F16, "f16"),
        (Self::BF16, "bf16"),
        (Self::Q8, "q8"),
        (Self::Q4, "q4"),
    ];

    /// The type of the stored numbers. `Q4` has two in each byte.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Q8 | Self::Q4 => DType::I8,
        }
    }

    pub(crate) fn is_quantised(self) -> bool {
        self.dtype().is_quantised()
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES.iter().find(|(known, _)| known == self).expect("all are named").1)
    }
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(known, _)| *known).ok_or_else(|| {
            Error::argument("cache_type", format!("{text:?}"), "f32, f16, bf16, q8 or q4")
        })
    }
}

/// The shape and the policy of a [`Stream`](crate::Stream) or a [`KvCache`](crate::KvCache).
///
/// A cache keeps everything, or the last `window` tokens, or those and the first `keep_first`.
/// Its sequences take their memory from one pool of pages. Each new token is appended, an old one is evicted if need be, and then its query attends.
///
/// ```
/// use attnscope::{CacheConfig, DType, Rope};
///
/// let streaming = CacheConfig::new(DType::F16, 8, 128).window(1020).keep_first(4).rope(Rope::new(1e4));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct CacheConfig {
    /// That of the keys and values as they arrive.
    pub(crate) dtype: DType,
    pub(crate) cache_type: CacheType,
    pub(crate) batch: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) window: Option<usize>,
    keep_first: usize,
    pub(crate) keep_heavy: Option<usize>,
    pub(crate) margin: usize,
    pub(crate) capacity: Option<usize>,
    pub(crate) page_size: usize,
    pub(crate) rope: Option<Rope>,
    pub(crate) tokens_at_once: usize,
}

impl CacheConfig {
    /// The `argmax` or `key_tokens` of a key whose place in the stream is past what an i32 holds.
    pub const ARGMAX_TOO_FAR: i32 = -2;

    /// One sequence, all of which is kept, with no rotary embedding.
    pub fn new(dtype: DType, kv_heads: usize, head_dim: usize) -> Self {
        let cache_type = match dtype {
            DType::F16 => CacheType::F16,
            DType::BF16 => CacheType::BF16,
            _ => CacheType::F32,
        };
        Self {
            dtype,
            cache_type,
            batch: 1,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            window: None,
            keep_first: 0,
            keep_heavy: None,
            margin: 0,
            capacity: None,
            page_size: 16,
            rope: None,
            tokens_at_once: 512,
        }
    }

    /// Holds up to this many sequences, numbered from 0, each with a length of its own.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Gives the pool room for this many tokens, over all its sequences, in whole pages. A step that
    /// would not fit is an error. By default a cache with a window has room for every sequence's,
    /// and one without grows as needed.
    pub fn capacity(self, tokens: usize) -> Self {
        Self { capacity: Some(tokens), ..self }
    }

    /// Sets how many tokens a page holds. The default is 16.
    pub fn page_size(self, tokens: usize) -> Self {
        Self { page_size: tokens, ..self }
    }

    /// Stores keys and values in this type. By default they are stored as they arrive.
    pub fn cache_type(self, cache_type: CacheType) -> Self {
        Self { cache_type, ..self }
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

    /// Beside the window, each KV head also keeps this many older tokens: those that have drawn the
    /// most weight (H2O, Zhang et al., 2023). A chunk then attends to all that was held before it,
    /// and rotary and ALiBi positions are those in the stream.
    pub fn keep_heavy(self, tokens: usize) -> Self {
        Self { keep_heavy: Some(tokens), ..self }
    }

    /// Holds this many tokens beyond the window, unseen, so that `truncate` can take as many back.
    pub fn margin(self, tokens: usize) -> Self {
        Self { margin: tokens, ..self }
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

    /// The first slots of a sequence, which the window never passes: its kept and heavy tokens.
    pub(crate) fn fixed_slots(&self) -> usize {
        self.kept() + self.keep_heavy.unwrap_or(0)
    }

    /// Whether the kept tokens need the queries rotated by their slot, and not by their position.
    pub(crate) fn rotates_queries_twice(&self) -> bool {
        self.rope.is_some() && self.kept() > 0 && self.keep_heavy.is_none()
    }

    /// Empty without rotary embedding.
    pub(crate) fn frequencies(&self) -> Result<Vec<f64>> {
        self.rope.as_ref().map_or(Ok(Vec::new()), |rope| rope.frequencies(self.head_dim))
    }

    /// What a backend multiplies keys by as it rotates them. Rotating can make a feature 1.42 times
    /// as large, which must still fit its type.
    pub(crate) fn key_shrinking(&self) -> f32 {
        if self.rope.is_some() { 0.5 } else { 1.0 }
    }

    /// The same for queries of this type, which are rotated into f32.
    pub(crate) fn query_shrinking(&self, dtype: DType) -> f32 {
        if dtype == DType::F16 { 1.0 } else { self.key_shrinking() }
    }

    /// The problem for queries and keys that have been shrunk, rotated and
    /// [mixed](crate::paging::RowFormat::mix_key).
    pub(crate) fn for_stored(&self, problem: &Problem) -> Problem {
        let mixing = if self.cache_type.is_quantised() { SCALED_FEATURES as f64 } else { 1.0 };
        let shrinking = f64::from(self.query_shrinking(problem.dtype) * self.key_shrinking());
        let of_rope = self.rope.as_ref().map_or(1.0, |rope| rope.score_factor);
        let mut stored = Problem { kv_dtypes: [self.cache_type.dtype(); 2], ..problem.clone() };
        stored.options.scale = Some((problem.scale() * of_rope * mixing / shrinking) as f32);
        stored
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
            ("keep_heavy", self.keep_heavy.unwrap_or(0), 0..=most / 4),
            ("margin", self.margin, 0..=most / 4),
            ("capacity", self.capacity.unwrap_or(1), 1..=4 * most),
            ("page_size", self.page_size, 1..=1 << 16),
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
        match self.keep_heavy {
            Some(heavy) if self.window.is_none() => {
                Err(Error::argument("keep_heavy", heavy, "a window beside it"))
            }
            Some(_) if self.margin > 0 => {
                let expected = "0 with `keep_heavy`, whose choices cannot be taken back";
                Err(Error::argument("margin", self.margin, expected))
            }
            _ => self.frequencies().map(drop),
        }
    }

    pub(crate) fn check_sequence(&self, sequence: usize) -> Result<()> {
        if sequence >= self.batch {
            return Err(Error::argument("sequence", sequence, format!("one of 0..{}", self.batch)));
        }
        Ok(())
    }
}
