//! The fused pass over a tile: the online softmax, its statistics and the weighted values.

use super::row_state::{FinishedRow, RowState};
use super::top_keys::TopKeys;
use super::weighted_sums::{self, KeyRun};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Accumulation, Product, padded};
use crate::cpu::tiling::{Places, Row, STRIP_ROWS, Strip, Tile};
use crate::spec::{CacheConfig, Problem, Stats, record};
use rayon::prelude::*;
use std::ops::Range;

/// Splitting stops here, where merging would cost more than it gains.
const FEWEST_KEYS_IN_A_SPLIT: usize = 1024;

/// Each row's state, and its values weighted relative to that.
pub struct TileState {
    pub states: Vec<RowState>,
    pub values: Buffer,
    pub top: TopKeys,
}

impl TileState {
    pub fn new(rows: usize, problem: &Problem) -> Self {
        Self {
            states: vec![RowState::EMPTY; rows],
            values: Buffer::zeros(rows, padded(problem.value_dim)),
            top: TopKeys::new(rows, problem.top_keys()),
        }
    }

    /// Adds a state and values over other keys to one row.
    pub fn merge_row(&mut self, row: usize, state: RowState, values: &[f32], sharpness: f32) {
        let [own, other] = self.states[row].merge(state, sharpness);
        self.values
            .row_mut(row)
            .iter_mut()
            .zip(values)
            .for_each(|(sum, x)| *sum = *sum * own + x * other);
    }

    /// Its `rows` are those of `other` from `first` on.
    pub fn merge(&mut self, other: &Self, first: usize, rows: &[Row]) {
        for (index, (there, row)) in (first..).zip(rows).enumerate() {
            self.merge_row(index, other.states[there], other.values.row(there), row.sharpness());
            self.top.merge_row(index, &other.top, there);
        }
    }

    pub fn finish(&self, rows: &[Row]) -> Vec<FinishedRow> {
        self.states
            .iter()
            .zip(rows)
            .map(|(state, row)| state.finish(row.temperature, row.sink))
            .collect()
    }

    fn has_non_finite(&self) -> bool {
        let mut rows = self.states.iter().enumerate();
        rows.any(|(row, state)| !state.is_poisoned() && !is_finite(self.values.row(row)))
    }
}

/// Over all the tile's keys, in at most `splits` parts at once.
pub fn attend(tile: &Tile<'_>, splits: usize) -> TileState {
    let chunks = tile.chunks().count();
    let splits = splits
        .min(chunks * tile.call.chunk_keys() / FEWEST_KEYS_IN_A_SPLIT)
        .clamp(1, chunks.max(1));
    let of_split = |split: usize| {
        let own = tile.chunks().take((split + 1) * chunks / splits).skip(split * chunks / splits);
        // 0 times a NaN in a hidden key's value is NaN. That is rare, so instead of guarding each
        // product, sums that came out wrong are made again with such values set aside.
        Some(sum(tile, own.clone(), false))
            .filter(|total| !total.has_non_finite())
            .unwrap_or_else(|| sum(tile, own, true))
    };
    if splits == 1 {
        return of_split(0);
    }
    let mut parts: Vec<_> = (0..splits).into_par_iter().with_max_len(1).map(of_split).collect();
    let mut total = parts.remove(0);
    parts.iter().for_each(|part| total.merge(part, 0, &tile.rows));
    total
}

fn sum(
    tile: &Tile<'_>,
    chunks: impl Iterator<Item = Range<usize>>,
    sets_non_finite_aside: bool,
) -> TileState {
    let (arithmetic, value_dim) = (tile.call.arithmetic, tile.call.problem.value_dim);
    let mut total = TileState::new(tile.rows.len(), tile.call.problem);
    let mut gains = tile.call.dropout.map(|_| Buffer::new(1, tile.call.chunk_keys()));
    for chunk in chunks {
        let mut values = None;
        tile.each_strip(&chunk, |strip| {
            let Some(v) = tile.keys.v else {
                add_keys(tile, strip, &mut total);
                return;
            };
            let (v, set_aside) = values.get_or_insert_with(|| {
                let mut v = tile.read(v, &chunk, value_dim);
                let set_aside = if sets_non_finite_aside {
                    take_non_finite(&mut v, chunk.start)
                } else {
                    Vec::new()
                };
                (v, set_aside)
            });
            let seen = kept_pairs(tile, strip, set_aside);
            let factors = add_keys(tile, strip, &mut total);
            if let Some(gains) = &mut gains {
                let (first_key, gains) = (strip.keys.start, &mut gains[..strip.keys.len()]);
                for (row, weights) in strip.each_row() {
                    tile.gains(row, first_key, gains);
                    weights.iter_mut().zip(&*gains).for_each(|(weight, gain)| *weight *= gain);
                }
            }
            let product = Product {
                a: strip.logits.matrix(),
                b: v.matrix().starting_at(strip.keys.start - chunk.start, 0),
                rows: strip.rows.len(),
                depth: strip.keys.len(),
                columns: v.stride,
                accumulation: Accumulation::AddedAfter(&factors),
            };
            arithmetic.multiply(
                &product,
                &mut total.values[strip.rows.start * v.stride..],
                v.stride,
            );
            for (row, column, value) in seen {
                let p = strip.logits.row(row)[column];
                let sums = total.values.row_mut(strip.rows.start + row);
                sums.iter_mut().zip(value).for_each(|(sum, x)| *sum += p * x);
            }
        });
    }
    total
}

/// Turns the logits into weights, and returns the factor that each row's earlier values need.
fn add_keys(tile: &Tile<'_>, strip: &mut Strip<'_>, total: &mut TileState) -> [f32; STRIP_ROWS] {
    let TileState { states, top, .. } = total;
    let (arithmetic, problem) = (tile.call.arithmetic, tile.call.problem);
    let (wanted, first_row) = (problem.stats(), strip.rows.start);
    let (keys, places) = (&strip.keys.clone(), &tile.keys.places);

    let mut factors = [1.0; STRIP_ROWS];
    // Apart from the loop below, so that no row waits for its own maximum.
    for (row, logits) in strip.each_row() {
        let (state, m) = (&mut states[row], arithmetic.largest(logits));
        factors[row - first_row] = state.raise(m, tile.rows[row].sharpness());
        if wanted.contains(Stats::ARGMAX) && m == state.m && m != f32::NEG_INFINITY {
            let place = places.earliest_with(keys, logits, m).expect("the largest is one of them");
            let place = i32::try_from(place).unwrap_or(CacheConfig::ARGMAX_TOO_FAR);
            state.argmax = state.argmax.min(place.cast_unsigned());
        }
        if wanted.contains(Stats::TOP_KEYS) {
            top.add(row, logits, m, keys.start, places);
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
    }
    for statistic in wanted.weighted_sums() {
        let prefix_end =
            tile.call.visibility.end_of_first(tile.sequence, problem.options.prefix) as u64;
        for (row, weights) in strip.each_row() {
            let run = |weights, first_key| {
                let position = tile.rows[row].position;
                weighted_sums::over(KeyRun { weights, first_key, position, prefix_end }, statistic)
            };
            states[row].weighted_sums[record::index_of(statistic)] += match places {
                Places::After(_) => run(weights, places.of(keys.start)),
                Places::Listed(places) => {
                    let each = weights.chunks(1).zip(&places[keys.clone()]);
                    each.map(|(weight, &place)| run(weight, place)).sum()
                }
            };
        }
    }
    factors
}

/// Makes zeros of the values that are not finite, and returns each with its key.
fn take_non_finite(values: &mut Buffer, first_key: usize) -> Vec<(usize, Vec<f32>)> {
    let stride = values.stride;
    let non_finite =
        values.chunks_mut(stride).zip(first_key..).filter(|(value, _)| !is_finite(value));
    let take =
        |(value, key): (&mut [f32], _)| (key, value.iter_mut().map(std::mem::take).collect());
    non_finite.map(take).collect()
}

/// The row and column in the strip of each pair that has one of these values, and is neither hidden
/// nor dropped.
fn kept_pairs<'v>(
    tile: &Tile<'_>,
    strip: &Strip<'_>,
    values: &'v [(usize, Vec<f32>)],
) -> Vec<(usize, usize, &'v [f32])> {
    let inside = values.iter().filter(|(key, _)| strip.keys.contains(key));
    let pairs = inside.flat_map(|(key, value)| {
        (0..strip.rows.len()).map(move |row| (row, key - strip.keys.start, &value[..]))
    });
    let is_kept = |&(row, column, _): &(usize, usize, _)| {
        let mut gain = [0.0];
        tile.gains(strip.rows.start + row, strip.keys.start + column, &mut gain);
        strip.logits.row(row)[column] != f32::NEG_INFINITY && gain != [0.0]
    };
    pairs.filter(is_kept).collect()
}

/// With no early exit, so that it is vectorised.
fn is_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, x| all & x.is_finite())
}

/// The second pass: gives `visit` each row's index, and its weights from some key of the chunk on.
/// Weights that it is not given are 0, or NaN in a row that is NaN.
pub fn each_weight(
    tile: &Tile<'_>,
    finished: &[FinishedRow],
    chunk: &Range<usize>,
    mut visit: impl FnMut(usize, usize, &[f32]),
) {
    tile.each_strip(chunk, |strip| {
        let keys = strip.keys.clone();
        for (row, logits) in strip.each_row() {
            let FinishedRow { state, factor, .. } = finished[row];
            tile.call
                .arithmetic
                .weigh(state.weighing(tile.rows[row].sharpness(), factor as f32), logits);
            visit(row, keys.start, &logits[..keys.len()]);
        }
    });
}
