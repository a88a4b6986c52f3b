//! How a tile reads its keys and values, and multiplies by them.

use super::tile::Tile;
use crate::cpu::memory::{Buffer, KeyStore};
use crate::cpu::simd::{Accumulation, LANES, Matrix, Product, padded};
use std::ops::Range;

/// Up to this many rows cannot repay transposing the keys or copying the values.
pub const FEW_ROWS: usize = 8;
/// Keys that are read at a time, few enough to stay in the first-level cache.
pub const PIECE: usize = 2 * LANES;

impl Tile<'_> {
    /// A chunk of `k` or `v`. For many rows copying pays even where the rows are f32 and padded
    /// already, since it reads memory in order, which the products do not.
    pub fn read(&self, store: &dyn KeyStore, chunk: &Range<usize>, features: usize) -> Buffer {
        let mut to = Buffer::new(chunk.len(), padded(features));
        store.find(self.keys.head, &self.keys.map, chunk, &mut |stored| {
            self.call.arithmetic.unpack(stored, &mut to);
        });
        to
    }

    /// Gives `visit` each [`PIECE`] of `keys`, counted from the first of them, with its rows. Those are
    /// read where they lie if they can be.
    pub fn each_piece(
        &self,
        store: &dyn KeyStore,
        keys: &Range<usize>,
        features: usize,
        mut visit: impl FnMut(Range<usize>, Matrix<'_>),
    ) {
        let (stride, mut spare) = (padded(features), None);
        store.find(self.keys.head, &self.keys.map, keys, &mut |stored| {
            for first in (0..keys.len()).step_by(PIECE) {
                let len = PIECE.min(keys.len() - first);
                let values = match stored.borrow(len) {
                    Some(values) => values,
                    None => {
                        let spare = spare.get_or_insert_with(|| Buffer::new(PIECE, stride));
                        self.call.arithmetic.unpack(stored, &mut spare[..len * stride]);
                        &spare[..len * stride]
                    }
                };
                visit(first..first + len, Matrix { values, stride });
            }
        });
    }

    /// A chunk with a row for each feature.
    pub fn transposed(
        &self,
        store: &dyn KeyStore,
        chunk: &Range<usize>,
        features: usize,
    ) -> Buffer {
        let mut to = Buffer::staggered(padded(features), chunk.len());
        let stride = to.stride;
        self.each_piece(store, chunk, features, |piece, rows| {
            self.call.arithmetic.transpose(rows, piece.len(), &mut to[piece.start..], stride);
        });
        to
    }

    /// The scores of a few rows, with no transposing.
    pub fn dots(
        &self,
        k: &dyn KeyStore,
        rows: &Range<usize>,
        keys: &Range<usize>,
        to: &mut Buffer,
    ) {
        let (problem, arithmetic) = (self.call.problem, self.call.arithmetic);
        let scale = problem.scale() as f32;
        self.each_piece(k, keys, problem.head_dim, |piece, k| {
            for (index, row) in rows.clone().enumerate() {
                let to = &mut to.row_mut(index)[piece.clone()];
                arithmetic.dots(self.q.row(row), index == 0, k, scale, to);
            }
        });
    }

    /// The dot products of a strip's rows of `vectors` with its keys' columns of `transposed`.
    pub fn multiply(
        &self,
        vectors: &Buffer,
        transposed: &Buffer,
        depth: usize,
        scale: f32,
        (rows, keys, chunk): (&Range<usize>, &Range<usize>, &Range<usize>),
        to: &mut Buffer,
    ) {
        let product = Product {
            a: vectors.matrix().starting_at(rows.start, 0),
            b: transposed.matrix().starting_at(0, keys.start - chunk.start),
            rows: rows.len(),
            depth,
            columns: keys.len(),
            accumulation: Accumulation::Scaled(scale),
        };
        let stride = to.stride;
        self.call.arithmetic.multiply(&product, to, stride);
    }
}
