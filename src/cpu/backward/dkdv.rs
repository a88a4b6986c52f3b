//! The dK/dV pass: `d_k` and `d_v`, from a chunk of keys and all the rows that see it.

use super::row_gradient::RowGradient;
use super::tables;
use super::tile::BackwardTile;
use crate::cpu::memory::{Buffer, Table};
use crate::cpu::simd::{Accumulation, Matrix, Product, padded};
use crate::cpu::tiling::{Call, Strip, each_tile_that_sees};
use crate::error::Result;
use crate::functions::Leaf;

/// `d_k` and `d_v`, if the call gives them.
pub fn compute(call: &Call<'_>, all_rows: &[RowGradient]) -> Result<Vec<Table>> {
    let (problem, scale) = (call.problem, call.problem.scale() as f32);
    let (mut tables, features) =
        (tables(problem, ["d_k", "d_v"])?, [problem.head_dim, problem.value_dim]);
    call.chunks_of(problem.kv_heads).run(&mut tables, |chunk, parts| {
        let first_row = call.sequence(chunk.sequence).key_rows.start;
        let keys = &(chunk.rows.start - first_row..chunk.rows.end - first_row);
        // With a row for each feature, the strips' rows serve as they are.
        let mut sums = features.map(|features| Buffer::staggered(features, keys.len()));
        sums.iter_mut().for_each(|sums| sums.fill(0.0));
        let group = problem.heads / problem.kv_heads;
        let heads = chunk.heads.start * group..chunk.heads.end * group;
        each_tile_that_sees(
            call,
            all_rows,
            (chunk.sequence, heads, keys),
            |tile, region, row_gradients| {
                let backward = BackwardTile::new(tile, region);
                let vectors = [Some(&tile.q), backward.d_out.as_ref()].map(|vectors| {
                    let mut transposed = call.transposed(vectors?, row_gradients.len());
                    transposed.zero_non_finite();
                    Some(transposed)
                });
                backward.each_strip(keys, Some(Leaf::Score), |strip, gradients| {
                    backward.differentiate(row_gradients, scale, strip, gradients, |_, _| ());
                    for (which, b) in
                        [gradients.matrix(), strip.logits.matrix()].into_iter().enumerate()
                    {
                        let Some(a) = vectors[which].as_ref().map(Buffer::matrix) else { continue };
                        add_strip(
                            call,
                            a,
                            b,
                            features[which],
                            strip,
                            (keys.start, &mut sums[which]),
                        );
                    }
                });
            },
        );
        for (which, name) in ["d_k", "d_v"].into_iter().enumerate() {
            let Some(part) = parts.get(name) else { continue };
            let rows = call.transposed(&sums[which], features[which]);
            (0..keys.len()).for_each(|key| part.write(key, rows.row(key)));
        }
    });
    Ok(tables)
}

fn add_strip(
    call: &Call<'_>,
    vectors: Matrix<'_>,
    multipliers: Matrix<'_>,
    features: usize,
    strip: &Strip<'_>,
    (first_key, sums): (usize, &mut Buffer),
) {
    let product = Product {
        a: vectors.starting_at(0, strip.rows.start),
        b: multipliers,
        rows: features,
        depth: strip.rows.len(),
        columns: padded(strip.keys.len()),
        accumulation: Accumulation::Added,
    };
    let stride = sums.stride;
    call.arithmetic.multiply(&product, &mut sums[strip.keys.start - first_key..], stride);
}
