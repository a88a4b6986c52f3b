//! Matrix products in register tiles, and the transposition that feeds them.

use super::{Accumulation, LANES, Matrix, Product, padded, vectorized};
use fearless_simd::prelude::*;

/// A loop to a constant of at most 16, written out. Compilers keep an array in registers only if
/// every index into it is a constant from the start.
macro_rules! unrolled {
    (for $index:ident in 0..$count:expr, $body:block) => {
        unrolled!(@ $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $index:ident, $count:expr, $body:block, $($turn:literal)*) => {{$(
        if const { $turn < $count } {
            let $index: usize = $turn;
            $body
        }
    )*}};
}

/// A panel of `b`'s columns stays in the cache while all of `a`'s rows pass.
pub fn multiply<S: Simd, const MANY_REGISTERS: bool>(
    simd: S,
    product: &Product<'_>,
    to: &mut [f32],
    stride: usize,
) {
    let mut column = 0;
    while column < product.columns {
        let vectors = match (product.columns - column) / S::f32s::LEN {
            4.. if MANY_REGISTERS => panel::<S, 4>(simd, product, column, to, stride),
            2.. => panel::<S, 2>(simd, product, column, to, stride),
            _ => panel::<S, 1>(simd, product, column, to, stride),
        };
        column += vectors * S::f32s::LEN;
    }
}

/// Returns `VECTORS`.
fn panel<S: Simd, const VECTORS: usize>(
    simd: S,
    product: &Product<'_>,
    column: usize,
    to: &mut [f32],
    stride: usize,
) -> usize {
    let mut row = 0;
    while row < product.rows {
        let (at, to) = ([row, column], &mut to[row * stride + column..]);
        row += match product.rows - row {
            6.. => vectorized!(simd, block::<S, 6, VECTORS>(simd, product, at, to, stride)),
            4.. => vectorized!(simd, block::<S, 4, VECTORS>(simd, product, at, to, stride)),
            2.. => vectorized!(simd, block::<S, 2, VECTORS>(simd, product, at, to, stride)),
            _ => vectorized!(simd, block::<S, 1, VECTORS>(simd, product, at, to, stride)),
        };
    }
    VECTORS
}

/// Returns `ROWS`. Every element is one chain of multiply-adds, whatever the block's size.
#[inline(always)]
fn block<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    product: &Product<'_>,
    [row, column]: [usize; 2],
    to: &mut [f32],
    stride: usize,
) -> usize {
    let (lanes, depth, b) = (S::f32s::LEN, product.depth, product.b);
    let mut a = [&[][..]; ROWS];
    unrolled!(for r in 0..ROWS, { a[r] = &product.a.starting_at(row + r, 0).values[..depth] });
    let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS];
    #[allow(clippy::needless_range_loop, reason = "it indexes each of the rows")]
    for step in 0..depth {
        let b_row = load::<S, VECTORS>(simd, b.starting_at(step, column).values);
        unrolled!(for r in 0..ROWS, { sums[r] = multiply_add::<S, VECTORS>(simd, a[r][step], b_row, sums[r]) });
    }
    unrolled!(for r in 0..ROWS, {
        join::<S, VECTORS>(simd, product.accumulation, row + r, sums[r], &mut to[r * stride..][..VECTORS * lanes]);
    });
    ROWS
}

#[inline(always)]
fn load<S: Simd, const VECTORS: usize>(simd: S, values: &[f32]) -> [S::f32s; VECTORS] {
    let (lanes, mut vectors) = (S::f32s::LEN, [S::f32s::splat(simd, 0.0); VECTORS]);
    let values = &values[..VECTORS * lanes];
    unrolled!(for v in 0..VECTORS, { vectors[v] = S::f32s::from_slice(simd, &values[v * lanes..][..lanes]) });
    vectors
}

#[inline(always)]
fn multiply_add<S: Simd, const VECTORS: usize>(
    simd: S,
    x: f32,
    vectors: [S::f32s; VECTORS],
    mut sums: [S::f32s; VECTORS],
) -> [S::f32s; VECTORS] {
    let x = S::f32s::splat(simd, x);
    unrolled!(for v in 0..VECTORS, { sums[v] = x.mul_add(vectors[v], sums[v]) });
    sums
}

#[inline(always)]
fn join<S: Simd, const VECTORS: usize>(
    simd: S,
    accumulation: Accumulation<'_>,
    row: usize,
    mut sums: [S::f32s; VECTORS],
    to: &mut [f32],
) {
    match accumulation {
        Accumulation::Scaled(scale) => unrolled!(for v in 0..VECTORS, { sums[v] *= scale }),
        Accumulation::Added | Accumulation::AddedAfter(_) => {
            let factor = if let Accumulation::AddedAfter(factors) = accumulation {
                factors[row]
            } else {
                1.0
            };
            sums = multiply_add::<S, VECTORS>(simd, factor, load::<S, VECTORS>(simd, to), sums);
        }
    }
    unrolled!(for v in 0..VECTORS, { sums[v].store_slice(&mut to[v * S::f32s::LEN..][..S::f32s::LEN]) });
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = S::f32s::splat(simd, 0.0);
    for (&a, &b) in a.iter().zip(b) {
        sum = S::f32s::splat(simd, a).mul_add(b, sum);
    }
    sum.as_slice()[0]
}

#[inline(always)]
pub fn transpose<S: Simd>(simd: S, from: Matrix<'_>, rows: usize, to: &mut [f32], stride: usize) {
    let lanes = S::f32s::LEN;
    for row in (0..padded(rows)).step_by(lanes) {
        for column in (0..from.stride).step_by(lanes) {
            let mut block = [S::f32s::splat(simd, 0.0); LANES];
            unrolled!(for r in 0..S::f32s::LEN, {
                if row + r < rows {
                    [block[r]] = load::<S, 1>(simd, from.starting_at(row + r, column).values);
                }
            });
            unrolled!(for _round in 0..S::f32s::LEN.ilog2(), { block = interleaved::<S>(block) });
            unrolled!(for c in 0..S::f32s::LEN, { block[c].store_slice(&mut to[(column + c) * stride + row..][..lanes]) });
        }
    }
}

/// Moves one bit of each element's index from its row to its column.
#[inline(always)]
fn interleaved<S: Simd>(before: [S::f32s; LANES]) -> [S::f32s; LANES] {
    let mut after = before;
    unrolled!(for r in 0..S::f32s::LEN / 2, {
        (after[2 * r % LANES], after[(2 * r + 1) % LANES]) = before[r].interleave(before[r + S::f32s::LEN / 2]);
    });
    after
}
