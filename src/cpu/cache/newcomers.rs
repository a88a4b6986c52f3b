//! What one part of a step brings to each sequence, and which keys its queries see.
//!
//! A sequence's keys are numbered from 0 in the order of their slots: those that it held before the
//! part, and then the part's own.

use crate::cpu::memory::View;
use crate::cpu::tiling::{Band, Columns, Span};
use crate::paging::Extent;
use crate::spec::{Arrival, CacheConfig, Inputs, Mask, Step, Tensor};
use std::ops::Range;

/// One sequence's real rows in a part.
pub struct Newcomers<'a> {
    pub sequence: usize,
    /// Along the tensors' batch axis, and their token axis.
    pub batch: usize,
    pub rows: Range<usize>,
    /// What the sequence held before them.
    pub extent: Extent,
    /// How many tokens they bring: none with `q` alone.
    pub tokens: usize,
    pub mask: Option<Columns<'a>>,
    pub bias: Option<Columns<'a>>,
    positions: Option<View<'a>>,
    policy: Mask,
}

impl<'a> Newcomers<'a> {
    pub fn new(
        config: &CacheConfig,
        (step, inputs): (&Step, &'a Inputs<Tensor<'_>>),
        arrival: &Arrival,
        part: &Range<usize>,
        extent: Extent,
    ) -> Self {
        let (&Arrival { sequence, batch, .. }, rows) = (arrival, arrival.within(part));
        let (has_tokens, problem) = (step.chunk.has_tokens, &step.chunk.problem);
        let last_row = if step.is_packed { arrival.rows.end } else { problem.queries };
        let to_come = if has_tokens { last_row.saturating_sub(rows.start) } else { 0 };
        let columns = |tensor: &'a Option<Tensor<'_>>, earlier| {
            let view = View::new(tensor.as_ref()?, &problem.batch_shape, batch);
            let first = extent.tokens as i64 + to_come as i64 - view.shape()[2] as i64;
            Some(Columns::OfLatest { view, first, earlier })
        };
        // Beside heavy keys, a query sees all that was held before its chunk.
        let window = config.window.filter(|_| config.keep_heavy.is_none());
        Self {
            sequence,
            batch,
            tokens: if has_tokens { rows.len() } else { 0 },
            rows,
            extent,
            mask: columns(&inputs.mask, 1.0),
            bias: columns(&inputs.bias, 0.0),
            positions: inputs.positions.as_ref().map(|tensor| View::new(tensor, &[], 0)),
            policy: Mask { window, ..problem.options.mask },
        }
    }

    /// For a grid, in which they have this index.
    pub fn span(&self, index: usize) -> Span {
        Span { sequence: index, batch: self.batch, rows: self.rows.clone() }
    }

    pub fn keys(&self) -> usize {
        self.extent.held() + self.tokens
    }

    /// Where a row stands in the stream.
    pub fn place(&self, row: usize) -> u64 {
        self.extent.tokens + self.tokens_before(row) as u64
    }

    /// The position by which a row's key is rotated, and its query but for the kept keys.
    pub fn rotary_position(&self, row: usize) -> u64 {
        let in_tree = |positions: View<'_>| positions.at(0, self.batch, row) as u64;
        self.positions.map_or(self.place(row), |positions| self.extent.tokens + in_tree(positions))
    }

    pub fn band(&self, row: usize) -> Band {
        // With `q` alone, every row stands where one more key would.
        let (query, queries) = (self.tokens_before(row), self.tokens.max(1));
        let keys = self.policy.band(query, [queries, self.extent.held() + queries]);
        Band::new(keys.start..keys.end.min(self.keys()), (self.extent.held() + query) as i64)
    }

    fn tokens_before(&self, row: usize) -> usize {
        if self.tokens == 0 { 0 } else { row - self.rows.start }
    }
}
