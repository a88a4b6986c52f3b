//! Matrix products in register tiles, and the transposition that feeds them.

use super::read_ahead::prefetch_past;
use super::{Accumulation, LANES, Matrix, Product, Upcoming, padded, vectorized};
use fearless_simd::prelude::*;

/// Requests for more memory than this at once would wait for each other.
const MOST_LINES_IN_A_BLOCK: usize = 12;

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
    (to, stride): (&mut [f32], usize),
    next: &mut Upcoming,
) {
    let (mut column, lanes) = (0, S::f32s::LEN);
    while column < product.columns {
        let to = (&mut *to, stride);
        // Few rows need more columns, or each multiply-add would wait for the one before.
        let vectors = match ((product.columns - column).div_ceil(lanes), product.rows) {
            (8.., 1) => panel::<S, 1, 8>(simd, product, column, to, next),
            (4.., _) if MANY_REGISTERS => panel::<S, 6, 4>(simd, product, column, to, next),
            (4.., ..=3) => panel::<S, 2, 4>(simd, product, column, to, next),
            (3, _) if MANY_REGISTERS => panel::<S, 6, 3>(simd, product, column, to, next),
            // Four rows would need all 16 registers, and compilers then keep a sum in memory.
            (3, _) => panel::<S, 3, 3>(simd, product, column, to, next),
            (2.., _) => panel::<S, 6, 2>(simd, product, column, to, next),
            _ => panel::<S, 6, 1>(simd, product, column, to, next),
        };
        column += vectors * lanes;
    }
}

/// Returns `VECTORS`.
fn panel<S: Simd, const MOST_ROWS: usize, const VECTORS: usize>(
    simd: S,
    product: &Product<'_>,
    column: usize,
    (to, stride): (&mut [f32], usize),
    next: &mut Upcoming,
) -> usize {
    let mut row = 0;
    while row < product.rows {
        next.fetch((product.depth * VECTORS / 8).min(MOST_LINES_IN_A_BLOCK));
        let (at, to) = ([row, column], &mut to[row * stride + column..]);
        macro_rules! of {
            ($rows:literal) => {
                vectorized!(simd, block::<S, $rows, VECTORS>(simd, product, at, to, stride))
            };
        }
        row += match product.rows - row {
            // Two blocks of four fill the registers better than six and two do.
            6 | 7 | 9.. if const { MOST_ROWS >= 6 } => of!(6),
            4.. if const { MOST_ROWS >= 4 } => of!(4),
            3.. if const { MOST_ROWS == 3 } => of!(3),
            2.. if const { MOST_ROWS >= 2 } => of!(2),
            _ => of!(1),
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
    let (a, b) = (product.a.starting_at(row, 0), b.starting_at(0, column));
    assert!(a.has(ROWS, depth) && b.has(depth, VECTORS * lanes));
    let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS];
    macro_rules! add_step {
        ($step:expr) => {
            let columns = $step * b.stride..$step * b.stride + VECTORS * lanes;
            // SAFETY: `b` has these rows and columns, as asserted. A check here would slow the loop.
            let b_row = load::<S, VECTORS>(simd, unsafe { b.values.get_unchecked(columns) });
            unrolled!(for r in 0..ROWS, {
                // SAFETY: so has `a`.
                let x = unsafe { *a.values.get_unchecked(r * a.stride + $step) };
                sums[r] = multiply_add::<S, VECTORS>(simd, x, b_row, sums[r]);
            });
        };
    }
    // Two steps share the work of finding each row's address.
    for pair in 0..depth / 2 {
        add_step!(2 * pair);
        add_step!(2 * pair + 1);
    }
    if depth % 2 == 1 {
        add_step!(depth - 1);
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

#[cfg(feature = "bench")]
#[inline(always)]
pub fn idle_multiply_adds<S: Simd>(simd: S, turns: usize) -> usize {
    use std::hint::black_box;
    // Enough that none waits for the one before.
    const CHAINS: usize = 12;
    let (half, mut sums) =
        (S::f32s::splat(simd, black_box(0.5)), [S::f32s::splat(simd, 0.0); LANES]);
    unrolled!(for chain in 0..CHAINS, { sums[chain] += black_box(1.0) });
    for _ in 0..turns {
        unrolled!(for chain in 0..CHAINS, { sums[chain] = sums[chain].mul_add(half, half) });
    }
    unrolled!(for chain in 0..CHAINS, { black_box(sums[chain].reduce_sum()); });
    turns * CHAINS * S::f32s::LEN
}

/// The lanes go along the features, so the keys need no transposing.
#[inline(always)]
pub fn dots<S: Simd, const READS_AHEAD: bool>(
    simd: S,
    query: &[f32],
    keys: Matrix<'_>,
    scale: f32,
    to: &mut [f32],
) {
    let (lanes, features) = (S::f32s::LEN, query.len());
    for (index, to) in to.chunks_mut(lanes).enumerate() {
        let (keys, last) = (keys.starting_at(index * lanes, 0), to.len() - 1);
        assert!(keys.has(to.len(), features));
        let mut sums = [S::f32s::splat(simd, 0.0); LANES];
        // Few keys at a time, so that memory is read nearly in order.
        unrolled!(for four in 0..S::f32s::LEN / 4, {
            let mut own = [S::f32s::splat(simd, 0.0); LANES];
            for (line, query) in query.as_chunks::<LANES>().0.iter().enumerate() {
                unrolled!(for key in 0..4, {
                    let first = (4 * four + key).min(last) * keys.stride + line * LANES;
                    // SAFETY: `keys` has these rows and columns, as asserted.
                    let features = unsafe { keys.values.get_unchecked(first..first + LANES) };
                    if READS_AHEAD {
                        prefetch_past(&features[0]);
                    }
                    unrolled!(for v in 0..LANES / S::f32s::LEN, {
                        let [query, features] = [&query[v * lanes..][..lanes], &features[v * lanes..][..lanes]];
                        let query = S::f32s::from_slice(simd, query);
                        own[key] = query.mul_add(S::f32s::from_slice(simd, features), own[key]);
                    });
                });
            }
            unrolled!(for key in 0..4, { sums[(4 * four + key) % LANES] = own[key] });
        });
        // Each round halves the vectors, and the lanes that each key has. All keys add in one order.
        unrolled!(for round in 0..S::f32s::LEN.ilog2(), {
            let half = lanes >> (round + 1);
            unrolled!(for key in 0..S::f32s::LEN / 2, {
                if key < half {
                    let (low, high) = sums[key].interleave(sums[(key + half) % LANES]);
                    sums[key] = low + high;
                }
            });
        });
        let dots = sums[0] * scale;
        if to.len() == lanes {
            dots.store_slice(to);
        } else {
            to.copy_from_slice(&dots.as_slice()[..to.len()]);
        }
    }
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
