//! The dQ pass: `d_q` or `d_scores`, from a tile of rows and all the keys that it sees.

use super::row_gradient::RowGradient;
use super::tile::BackwardTile;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Accumulation, Product, padded};
use crate::cpu::tiling::{Parts, Strip, Tile};
use crate::functions::Leaf;
use std::ops::Range;

/// Writes the tile's `d_q` or `d_scores`, and adds what the keys give each row's temperature.
pub fn of_tile(backward: &BackwardTile<'_>, rows: &mut [RowGradient], parts: &mut Parts<'_>) {
    let (tile, problem) = (backward.tile, backward.tile.call.problem);
    let mut of_temperatures = vec![0.0f64; rows.len()];
    let mut d_q = Buffer::zeros(rows.len(), padded(problem.head_dim));
    for chunk in tile.aligned_chunks() {
        let k = finite_keys(tile, &chunk);
        backward.each_strip(&chunk, Some(Leaf::Score), |strip, gradients| {
            backward.differentiate(rows, problem.scale() as f32, strip, gradients, |row, x| {
                of_temperatures[row] += f64::from(x)
            });
            if let Some(k) = &k {
                return add_strip(tile, (strip, gradients), (k, &chunk), &mut d_q);
            }
            let (d_scores, keys) =
                (parts.get("d_scores").expect("given scores have it"), &strip.keys);
            for (index, row) in strip.rows.clone().enumerate() {
                d_scores.row_mut(row)[keys.clone()]
                    .copy_from_slice(&gradients.row(index)[..keys.len()]);
            }
        });
    }
    if let Some(part) = parts.get("d_q") {
        (0..rows.len()).for_each(|row| part.write(row, d_q.row(row)));
    }
    rows.iter_mut().zip(of_temperatures).for_each(|(row, sum)| row.of_temperature += sum as f32);
}

pub fn finite_keys(tile: &Tile<'_>, chunk: &Range<usize>) -> Option<Buffer> {
    let mut k = tile.read(tile.keys.k?, chunk, tile.call.problem.head_dim);
    k.zero_non_finite(tile.call.arithmetic);
    Some(k)
}

/// `d_q` starts at the tile's first row, and has the stride of `k`.
pub fn add_strip(
    tile: &Tile<'_>,
    (Strip { rows, keys, .. }, gradients): (&Strip<'_>, &Buffer),
    (k, chunk): (&Buffer, &Range<usize>),
    d_q: &mut [f32],
) {
    let product = Product {
        a: gradients.matrix(),
        b: k.matrix().starting_at(keys.start - chunk.start, 0),
        rows: rows.len(),
        depth: keys.len(),
        columns: tile.call.problem.head_dim,
        accumulation: Accumulation::Added,
    };
    tile.call.arithmetic.multiply(&product, &mut d_q[rows.start * k.stride..], k.stride);
}
