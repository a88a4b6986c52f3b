//! The dQ pass: `d_q` or `d_scores`, from a tile of rows and all the keys that it sees.

use super::row_gradient::{Incoming, RowGradient};
use super::tile::BackwardTile;
use crate::cpu::attention::{FinishedRow, TileState};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Accumulation, Product, padded};
use crate::cpu::tiling::{Parts, Region, Strip, Tile};
use crate::functions::Leaf;

/// Writes the tile's `d_q` or `d_scores`, and returns what the dK/dV pass needs of its rows.
pub fn of_tile(
    tile: &Tile<'_>,
    region: &Region,
    tile_state: &TileState,
    finished: &[FinishedRow],
    parts: &mut Parts<'_>,
) -> Vec<RowGradient> {
    let (call, backward, head_dim) =
        (tile.call, BackwardTile::new(tile, region), tile.call.problem.head_dim);
    let [d_entropy, d_lse] = [&call.inputs.d_entropy, &call.inputs.d_lse]
        .map(|tensor| call.per_row(tensor, tile.sequence, 0.0));
    let rows = tile.rows.iter().zip(finished).zip(backward.means(tile_state, finished));
    let mut row_gradients: Vec<_> = rows
        .map(|((row, finished_row), mean)| {
            let (entropy, lse) = (d_entropy(row.head, row.query), d_lse(row.head, row.query));
            RowGradient::new(row, finished_row, Incoming { mean, entropy, lse })
        })
        .collect();

    let scale = call.problem.scale() as f32;
    let mut of_temperatures = vec![0.0f64; row_gradients.len()];
    let mut d_q = Buffer::zeros(row_gradients.len(), padded(head_dim));
    for chunk in tile.chunks() {
        let mut k = tile.keys.k.map(|k| tile.read(k, &chunk, head_dim));
        k.iter_mut().for_each(Buffer::zero_non_finite);
        backward.each_strip(&chunk, Some(Leaf::Score), |strip, gradients| {
            backward.differentiate(&row_gradients, scale, strip, gradients, |row, x| {
                of_temperatures[row] += f64::from(x)
            });
            let Strip { rows, keys, .. } = strip;
            let Some(k) = &k else {
                let d_scores = parts.get("d_scores").expect("given scores have it");
                for (index, row) in rows.clone().enumerate() {
                    d_scores.row_mut(row)[keys.clone()]
                        .copy_from_slice(&gradients.row(index)[..keys.len()]);
                }
                return;
            };
            let (a, b) = (gradients.matrix(), k.matrix().starting_at(keys.start - chunk.start, 0));
            let product = Product {
                a,
                b,
                rows: rows.len(),
                depth: keys.len(),
                columns: head_dim,
                accumulation: Accumulation::Added,
            };
            call.arithmetic.multiply(&product, &mut d_q[rows.start * k.stride..], k.stride);
        });
    }
    if let Some(part) = parts.get("d_q") {
        (0..row_gradients.len()).for_each(|row| part.write(row, d_q.row(row)));
    }
    row_gradients
        .iter_mut()
        .zip(of_temperatures)
        .for_each(|(row, sum)| row.of_temperature += sum as f32);
    row_gradients
}
