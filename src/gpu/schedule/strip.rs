//! The weights of a block of rows, for only those keys that position lets any of them see.

use crate::gpu::dispatch::{Block, Operand};
use crate::spec::Mask;
use std::ops::Range;

/// Ranges start and end on multiples of this where they can, so that rows are read in quads.
const ALIGNMENT: usize = 4;

/// The keys that a strip has columns for: some first ones, and then a band.
#[derive(Clone, Debug, PartialEq)]
pub struct StripKeys {
    /// 0, or fewer than the keys before the band.
    pub kept: usize,
    /// Empty only if there are no keys, so a row that is NaN always has a weight to show it.
    pub band: Range<usize>,
}

/// A sequence's queries and keys, without padding.
pub type Lengths = [usize; 2];

impl StripKeys {
    /// Of `total` keys, those `allowed`, under these rules together. `lengths` has an entry for each
    /// sequence.
    pub fn seen_by(
        block: &Block,
        (total, allowed): (usize, Range<usize>),
        rules: &[Mask],
        lengths: &[Lengths],
    ) -> Self {
        let (mut kept, mut start, mut end) = (0, total, 0);
        for &[queries, keys] in &lengths[block.batch.clone()] {
            let real = block.queries.start..block.queries.end.min(queries);
            for rule in rules.iter().filter(|_| !real.is_empty()) {
                let first = rule.band(real.start, [queries, keys]).start;
                let past = rule.band(real.end - 1, [queries, keys]).end;
                kept = kept.max(rule.keep_first.min(first).min(past));
                (start, end) = (start.min(first), end.max(past));
            }
        }
        let (start, end) = (start.max(allowed.start), end.min(allowed.end));
        let end = end.max(1).next_multiple_of(ALIGNMENT).min(total);
        let start = start.min(end.saturating_sub(1)) / ALIGNMENT * ALIGNMENT;
        match kept.next_multiple_of(ALIGNMENT) {
            kept if kept < start => Self { kept, band: start..end },
            _ => Self { kept: 0, band: 0..end },
        }
    }

    pub fn columns(&self) -> usize {
        self.kept + self.band.len()
    }

    /// Each range of keys, and a view of the strip in which those keys have their own indices.
    pub fn views(&self, strip: Operand) -> Vec<(Range<usize>, Operand)> {
        let skipped = 4 * (self.band.start - self.kept) as u64;
        let band =
            (self.band.clone(), Operand { start: strip.start.wrapping_sub(skipped), ..strip });
        (self.kept > 0).then_some((0..self.kept, strip)).into_iter().chain([band]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strip_has_the_keys_that_its_rows_see_and_few_others() {
        let block = Block { batch: 0..1, heads: 0..1, queries: 4096..4352, group: 1 };
        let streaming = Mask::causal().window(129).keep_first(3);
        for (masks, lengths, kept, band) in [
            (&[Mask::none()][..], [8192, 8192], 0, 0..8192),
            (&[Mask::causal()], [8192, 8192], 0, 0..4352),
            (&[streaming], [8192, 8192], 4, 3968..4352),
            (&[streaming.query_offset(-4000)], [8192, 8192], 0, 0..352),
            (&[streaming, Mask::causal()], [8192, 8192], 0, 0..4352),
            (&[Mask::none()], [8192, 1000], 0, 0..1000),
            (&[streaming], [4200, 5200], 4, 4968..5200),
            (&[Mask::none()], [4096, 8192], 0, 0..4),
        ] {
            let found = StripKeys::seen_by(&block, (8192, 0..8192), masks, &[lengths]);
            assert_eq!(found, StripKeys { kept, band }, "{masks:?}, {lengths:?}");
        }
    }
}
