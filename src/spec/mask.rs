//! The rules that hide keys by position.

use std::ops::Range;

/// Farther than any key can be.
const NO_LIMIT: i128 = 1 << 64;

/// Which keys a query sees, by position. For an explicit boolean mask see
/// [`Inputs::mask`](crate::Inputs::mask()).
///
/// Query `i` stands at `pos = i + query_offset`. By default the last query lines up with the last
/// key, which is what decoding from a cache needs.
///
/// ```
/// use attnscope::Mask;
///
/// let streaming = Mask::causal().window(1024).keep_first(4);
/// let banded = Mask::none().lookahead(16).window(17);
/// let like_pytorch = Mask::causal().query_offset(0);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Mask {
    pub(crate) lookahead: Option<usize>,
    pub(crate) window: Option<usize>,
    pub(crate) keep_first: usize,
    pub(crate) query_offset: Option<i64>,
}

impl Mask {
    /// Every query sees every key.
    pub fn none() -> Self {
        Self::default()
    }

    /// A query sees no key past its own position: a lookahead of 0.
    pub fn causal() -> Self {
        Self::none().lookahead(0)
    }

    /// Hides key `j` unless `j <= pos + keys`.
    pub fn lookahead(self, keys: usize) -> Self {
        Self { lookahead: Some(keys), ..self }
    }

    /// Hides key `j` unless `j > pos - keys`. The count includes the query's own key, and is at
    /// least 1. A window alone hides no later keys.
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    /// Exempts the first `keys` keys from the window. They count from the end of any left padding:
    /// the keys at a sequence's start that `mask` or `bias` hides from all its queries.
    pub fn keep_first(self, keys: usize) -> Self {
        Self { keep_first: keys, ..self }
    }

    /// Sets the position of query 0, which may be negative. The default is
    /// `key_length - query_length`. ALiBi measures distance from the same position.
    pub fn query_offset(self, offset: i64) -> Self {
        Self { query_offset: Some(offset), ..self }
    }

    /// Whether it has a window or a lookahead.
    pub(crate) fn hides_by_position(&self) -> bool {
        self.window.or(self.lookahead).is_some()
    }

    /// The offsets from a query's position that the window and the lookahead allow.
    pub(crate) fn reach(&self) -> Range<i128> {
        let limit = |keys: Option<usize>| keys.map_or(NO_LIMIT, |keys| keys as i128);
        1 - limit(self.window)..1 + limit(self.lookahead)
    }

    /// Where a query stands among the keys. `lengths` are its sequence's queries and keys.
    pub(crate) fn position(&self, query: usize, lengths: [usize; 2]) -> i128 {
        let [queries, keys] = lengths.map(|len| len as i128);
        query as i128 + self.query_offset.map_or(keys - queries, i128::from)
    }

    /// The keys of its sequence that the window and the lookahead let a query see. It may also see
    /// kept first keys before them.
    pub(crate) fn band(&self, query: usize, lengths: [usize; 2]) -> Range<usize> {
        let (position, reach) = (self.position(query, lengths), self.reach());
        let key = |offset: i128| (position + offset).clamp(0, lengths[1] as i128) as usize;
        key(reach.start)..key(reach.end)
    }
}
