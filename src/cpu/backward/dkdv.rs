//! The dK/dV pass: `d_k` and `d_v`, from a chunk of keys and all the rows that see it.

use super::row_gradient::RowGradient;
use super::tables;
use super::tile::BackwardTile;
use crate::cpu::memory::{Buffer, Table};
use crate::cpu::simd::{Accumulation, Matrix, Product};
use crate::cpu::tiling::{Call, Parts, Region, STRIP_ROWS, Strip, Tile, each_tile_that_sees};
use crate::error::Result;
use crate::functions::Leaf;
use std::ops::Range;

const NAMES: [&str; 2] = ["d_k", "d_v"];

/// `d_k` and `d_v`, if the call gives them.
pub fn compute(call: &Call<'_>, all_rows: &[RowGradient]) -> Result<Vec<Table>> {
    let mut tables = tables(call.problem, &NAMES)?;
    call.chunks_of(call.problem.kv_heads).run(&mut tables, |chunk, parts| {
        let first_row = call.sequence(chunk.sequence).key_rows.start;
        let mut sums = Sums::new(call, chunk.rows.start - first_row..chunk.rows.end - first_row);
        sums.add_every_row(all_rows, chunk, |_, _, _, _| ());
        sums.write(parts, 0);
    });
    Ok(tables)
}

/// Both gradients of a chunk.
pub struct Sums<'a> {
    call: &'a Call<'a>,
    keys: Range<usize>,
    features: [usize; 2],
    /// With a row for each feature, the strips' rows serve as they are.
    sums: [Buffer; 2],
}

impl<'a> Sums<'a> {
    pub fn new(call: &'a Call<'a>, keys: Range<usize>) -> Self {
        let features = [call.problem.head_dim, call.problem.value_dim];
        let mut sums = features.map(|features| Buffer::staggered(features, keys.len()));
        sums.iter_mut().for_each(|sums| sums.fill(0.0));
        Self { call, keys, features, sums }
    }

    /// Those of the region's sequence and KV head. `visit` is given each strip, the gradients of its
    /// scores, and what each of its rows' temperatures gets.
    pub fn add_every_row(
        &mut self,
        all_rows: &[RowGradient],
        Region { sequence, heads, .. }: &Region,
        mut visit: impl FnMut(&Tile<'_>, &Strip<'_>, &Buffer, &[f32]),
    ) {
        let (call, keys) = (self.call, &self.keys.clone());
        // A call may have KV heads and no query heads.
        let (group, scale) =
            (call.problem.heads / call.problem.kv_heads, call.problem.scale() as f32);
        let seen = (*sequence, heads.start * group..heads.end * group, keys);
        each_tile_that_sees(call, all_rows, seen, |tile, region, rows| {
            let backward = BackwardTile::new(tile, region);
            let vectors = [Some(&tile.q), backward.d_out.as_ref()].map(|vectors| {
                let mut transposed = call.transposed(vectors?, rows.len());
                transposed.zero_non_finite(call.arithmetic);
                Some(transposed)
            });
            backward.each_strip(keys, Some(Leaf::Score), |strip, gradients| {
                let (first, mut of_temperatures) = (strip.rows.start, [0.0; STRIP_ROWS]);
                backward.differentiate(rows, scale, strip, gradients, |row, x| {
                    of_temperatures[row - first] = x;
                });
                for (which, b) in
                    [gradients.matrix(), strip.logits.matrix()].into_iter().enumerate()
                {
                    let Some(a) = vectors[which].as_ref().map(Buffer::matrix) else { continue };
                    self.add_strip(which, a, b, strip);
                }
                visit(tile, strip, gradients, &of_temperatures[..strip.rows.len()]);
            });
        });
    }

    /// To the parts' rows from `first_row` on.
    pub fn write(&self, parts: &mut Parts<'_>, first_row: usize) {
        for (which, name) in NAMES.into_iter().enumerate() {
            let Some(part) = parts.get(name) else { continue };
            let rows = self.call.transposed(&self.sums[which], self.features[which]);
            (0..self.keys.len()).for_each(|key| part.write(first_row + key, rows.row(key)));
        }
    }

    fn add_strip(
        &mut self,
        which: usize,
        vectors: Matrix<'_>,
        multipliers: Matrix<'_>,
        strip: &Strip<'_>,
    ) {
        let product = Product {
            a: vectors.starting_at(0, strip.rows.start),
            b: multipliers,
            rows: self.features[which],
            depth: strip.rows.len(),
            columns: strip.keys.len(),
            accumulation: Accumulation::Added,
        };
        let (sums, first) = (&mut self.sums[which], strip.keys.start - self.keys.start);
        let stride = sums.stride;
        self.call.arithmetic.multiply(&product, &mut sums[first..], stride);
    }
}
