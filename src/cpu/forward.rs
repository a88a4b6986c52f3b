//! The fused pass over a tile: the online softmax, its statistics and the weighted values.

use super::buffer::Buffer;
use super::simd::{Joining, Product, padded};
use super::state::{Ending, State};
use super::tile::{STRIP_ROWS, Strip, Tile};
use crate::Stats;
use rayon::prelude::*;
use std::ops::Range;

/// Splitting stops here, where merging would cost more than it gains.
const FEWEST_KEYS_IN_A_SPLIT: usize = 1024;

/// Each row's state, and its values weighted relative to that.
pub struct Sums {
    pub states: Vec<State>,
    pub values: Buffer,
}

impl Sums {
    pub fn new(rows: usize, value_dim: usize) -> Self {
        Self { states: vec![State::EMPTY; rows], values: Buffer::zeros(rows, padded(value_dim)) }
    }

    /// Adds a state and values over other keys to one row.
    pub fn merge_row(&mut self, row: usize, state: State, values: &[f32], sharpness: f32) {
        let [own, other] = self.states[row].merge(state, sharpness);
        self.values
            .row_mut(row)
            .iter_mut()
            .zip(values)
            .for_each(|(sum, x)| *sum = *sum * own + x * other);
    }

    pub fn merge(&mut self, other: &Self, tile: &Tile<'_>) {
        for (index, row) in tile.rows.iter().enumerate() {
            self.merge_row(index, other.states[index], other.values.row(index), row.sharpness());
        }
    }

    pub fn endings(&self, tile: &Tile<'_>) -> Vec<Ending> {
        self.states
            .iter()
            .zip(&tile.rows)
            .map(|(state, row)| state.end(row.temperature, row.sink))
            .collect()
    }

    fn are_spoilt(&self) -> bool {
        let mut rows = self.states.iter().enumerate();
        rows.any(|(row, state)| !state.is_poisoned() && !is_finite(self.values.row(row)))
    }
}

/// Over all the tile's keys, in at most `splits` parts at once.
pub fn attend(tile: &Tile<'_>, splits: usize) -> Sums {
    let chunks = tile.chunks().count();
    let splits = splits
        .min(chunks * tile.call.chunk_keys() / FEWEST_KEYS_IN_A_SPLIT)
        .clamp(1, chunks.max(1));
    let of_split = |split: usize| {
        let own = tile.chunks().take((split + 1) * chunks / splits).skip(split * chunks / splits);
        // 0 times a NaN in a hidden key's value is NaN. That is rare, so instead of guarding each
        // product, sums that came out wrong are made again with such values set aside.
        Some(sum(tile, own.clone(), false))
            .filter(|sums| !sums.are_spoilt())
            .unwrap_or_else(|| sum(tile, own, true))
    };
    if splits == 1 {
        return of_split(0);
    }
    let mut parts: Vec<_> = (0..splits).into_par_iter().with_max_len(1).map(of_split).collect();
    let mut sums = parts.remove(0);
    parts.iter().for_each(|part| sums.merge(part, tile));
    sums
}

fn sum(tile: &Tile<'_>, chunks: impl Iterator<Item = Range<usize>>, is_careful: bool) -> Sums {
    let (arithmetic, value_dim) = (tile.call.arithmetic, tile.call.problem.value_dim);
    let mut sums = Sums::new(tile.rows.len(), value_dim);
    for chunk in chunks {
        let mut values = None;
        tile.sweep(&chunk, |strip| {
            let Some(v) = tile.keys.v else {
                add_keys(tile, strip, &mut sums.states);
                return;
            };
            let (v, set_aside) = values.get_or_insert_with(|| {
                let mut v = tile.keys.read(v, &chunk, value_dim);
                let set_aside =
                    if is_careful { take_non_finite(&mut v, chunk.start) } else { Vec::new() };
                (v, set_aside)
            });
            let seen = visible_pairs(strip, set_aside);
            let factors = add_keys(tile, strip, &mut sums.states);
            let product = Product {
                a: strip.logits.matrix(),
                b: v.matrix().starting_at(strip.keys.start - chunk.start, 0),
                rows: strip.rows.len(),
                depth: strip.keys.len(),
                columns: v.stride,
                joining: Joining::AddedAfter(&factors),
            };
            arithmetic.multiply(
                &product,
                &mut sums.values[strip.rows.start * v.stride..],
                v.stride,
            );
            for (row, column, value) in seen {
                let p = strip.logits.row(row)[column];
                let sums = sums.values.row_mut(strip.rows.start + row);
                sums.iter_mut().zip(value).for_each(|(sum, x)| *sum += p * x);
            }
        });
    }
    sums
}

/// Turns the logits into weights, and returns the factor that each row's earlier values need.
fn add_keys(tile: &Tile<'_>, strip: &mut Strip<'_>, states: &mut [State]) -> [f32; STRIP_ROWS] {
    let (arithmetic, problem) = (tile.call.arithmetic, tile.call.problem);
    let (wanted, first_row) = (problem.stats(), strip.rows.start);
    let first_token = strip.keys.start as u64 + tile.keys.evicted;
    let in_prefix = (tile.call.end_of_first(tile.batch, problem.options.prefix) as u64)
        .saturating_sub(first_token)
        .min(strip.keys.len() as u64) as usize;

    let mut factors = [1.0; STRIP_ROWS];
    // Apart from the loop below, so that no row waits for its own maximum.
    for (row, logits) in strip.each_row() {
        let (state, m) = (&mut states[row], arithmetic.largest(logits));
        let is_larger = m > state.m;
        factors[row - first_row] = state.raise(m, tile.rows[row].sharpness());
        if wanted.contains(Stats::ARGMAX) && is_larger {
            let column = logits.iter().position(|&z| z == m).expect("the largest is one of them");
            let token = i32::try_from(first_token + column as u64);
            state.argmax = token.unwrap_or(crate::CacheConfig::ARGMAX_TOO_FAR).cast_unsigned();
        }
        if wanted.contains(Stats::VISIBLE_KEYS) {
            state.count += logits.iter().filter(|&&z| z != f32::NEG_INFINITY).count() as f64;
        }
    }
    for (row, logits) in strip.each_row() {
        let state = &mut states[row];
        let [l, t] = arithmetic.weigh(state.weighing(tile.rows[row].sharpness(), 1.0), logits);
        state.l += f64::from(l);
        state.t += f64::from(t);
        if wanted.contains(Stats::PREFIX_MASS) {
            state.prefix += logits[..in_prefix].iter().map(|&p| f64::from(p)).sum::<f64>();
        }
    }
    factors
}

/// Makes zeros of the values that are not finite, and returns each with its key.
fn take_non_finite(values: &mut Buffer, first_key: usize) -> Vec<(usize, Vec<f32>)> {
    let stride = values.stride;
    let spoilt = values.chunks_mut(stride).zip(first_key..).filter(|(value, _)| !is_finite(value));
    let take =
        |(value, key): (&mut [f32], _)| (key, value.iter_mut().map(std::mem::take).collect());
    spoilt.map(take).collect()
}

/// The row and column in the strip of each visible pair that has one of these values.
fn visible_pairs<'v>(
    strip: &Strip<'_>,
    values: &'v [(usize, Vec<f32>)],
) -> Vec<(usize, usize, &'v [f32])> {
    let inside = values.iter().filter(|(key, _)| strip.keys.contains(key));
    let pairs = inside.flat_map(|(key, value)| {
        (0..strip.rows.len()).map(move |row| (row, key - strip.keys.start, &value[..]))
    });
    pairs.filter(|&(row, column, _)| strip.logits.row(row)[column] != f32::NEG_INFINITY).collect()
}

/// With no early exit, so that it is vectorised.
fn is_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, x| all & x.is_finite())
}

/// The second pass: gives `visit` each row's index, and its weights from some key of the chunk on.
/// Weights that it is not given are 0, or NaN in a row that is NaN.
pub fn each_weight(
    tile: &Tile<'_>,
    endings: &[Ending],
    chunk: &Range<usize>,
    mut visit: impl FnMut(usize, usize, &[f32]),
) {
    tile.sweep(chunk, |strip| {
        let keys = strip.keys.clone();
        for (row, logits) in strip.each_row() {
            let Ending { state, factor, .. } = endings[row];
            tile.call
                .arithmetic
                .weigh(state.weighing(tile.rows[row].sharpness(), factor as f32), logits);
            visit(row, keys.start, &logits[..keys.len()]);
        }
    });
}
