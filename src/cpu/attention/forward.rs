//! The fused pass over a tile: the online softmax, its statistics and the weighted values.

use super::row_state::{FinishedRow, RowState};
use super::top_keys::TopKeys;
use super::weighted_sums::{self, KeyRun};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Accumulation, Arithmetic, Matrix, Product, Weighing, padded};
use crate::cpu::tiling::{PIECE, Places, Row, STRIP_ROWS, Strip, Tile};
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

    fn has_non_finite(&self, arithmetic: &dyn Arithmetic) -> bool {
        let (mut rows, is_finite) = (self.states.iter().enumerate(), |x| arithmetic.are_finite(x));
        !is_finite(&self.values)
            && rows.any(|(row, state)| !state.is_poisoned() && !is_finite(self.values.row(row)))
    }
}

/// Over all the tile's keys, in at most `splits` parts at once.
pub fn attend(tile: &Tile<'_>, splits: usize) -> TileState {
    // 0 times a NaN in a hidden key's value is NaN. That is rare, so instead of guarding each
    // product, sums that came out wrong are made again with such values set aside.
    let (all, chunk_keys) = (tile.chunks(), tile.call.chunk_keys());
    let over = |skipped: usize, end: usize| {
        let own = all.clone().take(end).skip(skipped);
        let total = sum(tile, own.clone(), false);
        if total.has_non_finite(tile.call.arithmetic) { sum(tile, own, true) } else { total }
    };
    let chunks = if splits > 1 { all.clone().count() } else { 0 };
    let splits = splits.min(chunks * chunk_keys / FEWEST_KEYS_IN_A_SPLIT).min(chunks);
    if splits <= 1 {
        return over(0, usize::MAX);
    }
    let of_split = |split: usize| over(split * chunks / splits, (split + 1) * chunks / splits);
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
        let (mut values, mut set_aside) = (None, Vec::new());
        tile.each_strip(&chunk, |strip| {
            let Some(v) = tile.keys.v else {
                add_keys(tile, strip, &mut total);
                return;
            };
            if values.is_none() && (sets_non_finite_aside || !tile.has_few_rows) {
                let copy = values.insert(tile.read(v, &chunk, value_dim));
                if sets_non_finite_aside {
                    set_aside = take_non_finite(arithmetic, copy, chunk.start);
                }
            }
            let seen = kept_pairs(tile, strip, &set_aside);
            let factors = add_keys(tile, strip, &mut total);
            if let Some(gains) = &mut gains {
                let (first_key, gains) = (strip.keys.start, &mut gains[..strip.keys.len()]);
                for (row, weights) in strip.each_row() {
                    tile.gains(row, first_key, gains);
                    weights.iter_mut().zip(&*gains).for_each(|(weight, gain)| *weight *= gain);
                }
            }
            let stride = total.values.stride;
            let sums = &mut total.values[strip.rows.start * stride..];
            let mut add = |keys: Range<usize>, values: Matrix<'_>| {
                let product = Product {
                    a: strip.logits.matrix().starting_at(0, keys.start),
                    b: values,
                    rows: strip.rows.len(),
                    depth: keys.len(),
                    columns: value_dim,
                    accumulation: match keys.start {
                        0 => Accumulation::AddedAfter(&factors),
                        _ => Accumulation::Added,
                    },
                };
                arithmetic.multiply(&product, sums, stride);
            };
            if let Some(copy) = &values {
                // Setting values aside must not change the order of the other sums.
                let (len, skipped) = (strip.keys.len(), strip.keys.start - chunk.start);
                let at_once = if tile.has_few_rows { PIECE } else { len };
                for first in (0..len).step_by(at_once) {
                    let values = copy.matrix().starting_at(skipped + first, 0);
                    add(first..len.min(first + at_once), values);
                }
            } else {
                tile.each_piece(v, &strip.keys, value_dim, add);
            }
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

    let (states, rows) = (&mut states[strip.rows.clone()], &tile.rows[strip.rows.clone()]);
    let (mut largest, mut factors) = ([0.0; STRIP_ROWS], [1.0; STRIP_ROWS]);
    let mut weighings = [Weighing { m: 0.0, sharpness: 0.0, factor: 1.0 }; STRIP_ROWS];
    arithmetic.largest(strip.logits.matrix(), keys.len(), &mut largest[..rows.len()]);
    for (own, (state, row)) in states.iter_mut().zip(rows).enumerate().take(STRIP_ROWS) {
        let sharpness = row.sharpness();
        factors[own] = state.raise(largest[own], sharpness);
        weighings[own] = state.weighing(sharpness, 1.0);
    }
    if wanted.intersects(Stats::ARGMAX | Stats::TOP_KEYS | Stats::VISIBLE_KEYS) {
        for (((row, logits), state), m) in strip.each_row().zip(&mut *states).zip(largest) {
            if wanted.contains(Stats::ARGMAX) && m == state.m && m != f32::NEG_INFINITY {
                let place = places.earliest_with(keys, logits, m).expect("one has the largest");
                let place = i32::try_from(place).unwrap_or(CacheConfig::ARGMAX_TOO_FAR);
                state.argmax = state.argmax.min(place.cast_unsigned());
            }
            if wanted.contains(Stats::TOP_KEYS) {
                top.add(arithmetic, row, logits, m, keys.start, places);
            }
            if wanted.contains(Stats::VISIBLE_KEYS) {
                state.count += logits.iter().filter(|&&z| z != f32::NEG_INFINITY).count() as f64;
            }
        }
    }
    let (stride, mut sums) = (strip.logits.stride, [[0.0; 2]; STRIP_ROWS]);
    arithmetic.weigh_each(&weighings[..rows.len()], (strip.logits, stride), keys.len(), &mut sums);
    for (state, [l, t]) in states.iter_mut().zip(sums) {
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
            states[row - first_row].weighted_sums[record::index_of(statistic)] += match places {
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
fn take_non_finite(
    arithmetic: &dyn Arithmetic,
    values: &mut Buffer,
    first_key: usize,
) -> Vec<(usize, Vec<f32>)> {
    let stride = values.stride;
    let non_finite = values
        .chunks_mut(stride)
        .zip(first_key..)
        .filter(|(value, _)| !arithmetic.are_finite(value));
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
