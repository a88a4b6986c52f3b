//! A box of rows: the unit that is halved until it fits the device.

use super::{Operand, PackedView};
use std::ops::Range;

/// Its heads are whole groups, or part of one group.
#[derive(Clone, Debug)]
pub struct Block {
    pub batch: Range<usize>,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
    /// Query heads to a KV head, in the whole problem.
    pub group: usize,
}

impl Block {
    /// All the rows of a tensor of this shape, each head on its own.
    pub fn of_rows([batch, heads, rows, _]: [usize; 4]) -> Self {
        Self { batch: 0..batch, heads: 0..heads, queries: 0..rows, group: 1 }
    }

    pub fn shape(&self, columns: usize) -> [usize; 4] {
        [self.batch.len(), self.heads.len(), self.queries.len(), columns]
    }

    pub fn rows(&self) -> usize {
        self.shape(1).iter().product()
    }

    pub fn kv_heads(&self) -> Range<usize> {
        self.heads.start / self.group..self.heads.end.div_ceil(self.group)
    }

    /// Rows that share one KV head.
    pub fn rows_per_kv_head(&self) -> usize {
        self.queries.len() * self.heads.len().min(self.group)
    }

    /// The block's part of a tensor that has a row per query.
    pub fn query_rows(&self, columns: Range<usize>) -> [Range<usize>; 4] {
        [self.batch.clone(), self.heads.clone(), self.queries.clone(), columns]
    }

    /// The block's rows of such a tensor, whole.
    pub fn rows_of(&self, tensor: Operand) -> Operand {
        tensor.part(self.query_rows(0..tensor.shape[3]))
    }

    /// The same, of a tensor in the packed inputs that a call may lack.
    pub fn packed_rows(&self, tensor: Option<Operand>) -> PackedView {
        PackedView(tensor.map(|tensor| self.rows_of(tensor)))
    }

    /// The block's part of `k` or `v`.
    pub fn key_rows(&self, keys: Range<usize>, features: usize) -> [Range<usize>; 4] {
        [self.batch.clone(), self.kv_heads(), keys, 0..features]
    }

    /// The axis to halve when any would do. Heads of one group stay together longest, since they
    /// share their reads of `k` and `v`.
    pub fn outermost_axis(&self) -> Option<usize> {
        let choices = [
            (0, self.batch.len()),
            (1, self.kv_heads().len()),
            (2, self.queries.len()),
            (1, self.heads.len()),
        ];
        choices.into_iter().find(|&(_, len)| len > 1).map(|(axis, _)| axis)
    }

    /// The axis must be longer than 1.
    pub fn halves(&self, axis: usize) -> [Self; 2] {
        let unit = match axis {
            1 if self.heads.len() > self.group => self.group,
            // Whole tiles, so that neither half wastes threads.
            2 if self.queries.len() >= 256 => 128,
            _ => 1,
        };
        [false, true].map(|second| {
            let mut half = self.clone();
            let range = match axis {
                0 => &mut half.batch,
                1 => &mut half.heads,
                _ => &mut half.queries,
            };
            let middle = range.start + range.len() / unit / 2 * unit;
            *range = if second { middle..range.end } else { range.start..middle };
            half
        })
    }
}
