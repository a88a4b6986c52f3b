//! What the per-key statistics say about one head's mask: where its padding ends, and what uniform
//! attention under it would give each key.

use ndarray::ArrayView1;
use std::ops::Range;

/// Who sees the keys of one head in one sequence.
pub struct Viewers {
    /// How many queries see each key.
    pub of_key: Vec<usize>,
    /// How many queries see any key.
    rows: usize,
    /// From the first key that is seen to the last.
    pub seen: Range<usize>,
}

impl Viewers {
    /// `rows` may be too low: no key has more viewers than there are rows.
    pub fn new(visible_queries: ArrayView1<'_, f32>, rows: usize) -> Self {
        let of_key: Vec<_> = visible_queries.iter().map(|&count| count as usize).collect();
        let end = of_key.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        let seen = of_key.iter().position(|&count| count > 0).unwrap_or(0)..end;
        Self { rows: of_key.iter().copied().fold(rows, usize::max), of_key, seen }
    }

    /// How many first keys are padding, if any key is seen. `widest` is the longest `seen` of the
    /// call.
    pub fn left_padding(&self, widest: usize) -> Option<usize> {
        let first = self.seen.clone().next()?;
        // A window also hides first keys, from queries that come late in a text. It then leaves
        // its oldest key to the first query alone, and no sequence sees more keys.
        let is_windows_edge = self.rows < self.seen.len()
            && self.of_key[first] == 1
            && (self.rows > 1 || self.seen.len() == widest);
        Some(if is_windows_edge { 0 } else { first })
    }

    /// Each key's `key_mass` if every query spread its weight evenly.
    ///
    /// It takes a key's viewers to be consecutive, and to start a query later with each key. That
    /// is exact for every rule by position, with padding on either side.
    pub fn uniform_mass(&self) -> Vec<f64> {
        let Some(last) = self.seen.clone().next_back() else { return vec![0.0; self.of_key.len()] };
        let viewers = |key: usize| {
            let count = self.of_key[key];
            let after = (self.of_key[last] + last.saturating_sub(key)).max(count);
            let first = self.rows.saturating_sub(after);
            first..first + count
        };
        let mut changes = vec![0i64; self.rows + 1];
        for queries in self.seen.clone().map(viewers) {
            changes[queries.start] += 1;
            changes[queries.end] -= 1;
        }
        // For each query, the sum of one key's share over all the queries before it.
        let (mut before, mut visible_keys) = (vec![0.0], 0);
        for (query, change) in changes.into_iter().enumerate() {
            visible_keys += change;
            before.push(before[query] + 1.0 / visible_keys.max(1) as f64);
        }
        let mass = |queries: Range<usize>| before[queries.end] - before[queries.start];
        (0..self.of_key.len()).map(viewers).map(mass).collect()
    }
}
