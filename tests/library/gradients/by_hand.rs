//! The edge cases of `docs/semantics.md` as they bear on gradients, with values worked out by hand.

use super::{edit, neutral_options, with_neutral_tensors};
use crate::scenario::LENGTHS;
use crate::support::Owned;
use crate::support::inputs::{FEATURES, Shape};
use crate::support::runs::{Runs, run_everywhere};
use attnscope::ndarray::{Array2, s};
use attnscope::{Attention, Inputs};

/// The weights of two logits that are 1 apart, and their product.
const HIGH: f64 = 0.731_058_58;
const LOW: f64 = 1.0 - HIGH;
const BOTH: f64 = 0.196_611_93;

/// A row that every query repeats. Only its first and last keys are visible, and each pair below
/// is for those two. `d_out` is 1.
#[derive(Clone, Copy)]
struct Row {
    /// Added to both scores, by way of `q`.
    offset: f32,
    scores: [f32; 2],
    bias: [f32; 2],
    values: [f32; 2],
    sink: f32,
    d_entropy: f32,
    d_lse: f32,
}

const EVEN: Row = Row {
    offset: 0.0,
    scores: [0.0; 2],
    bias: [0.0; 2],
    values: [1.0, 0.0],
    sink: f32::NEG_INFINITY,
    d_entropy: 0.0,
    d_lse: 0.0,
};

/// What one query gives.
#[derive(Default)]
struct Gives {
    weights: [f64; 2],
    d_scores: [f64; 2],
    d_sink: f64,
    d_temperature: f64,
}

/// `pair` at the first and last of `keys`, and 0 between them.
fn at_ends<T: Copy + Default>(pair: [T; 2], key: usize, keys: usize) -> T {
    [0, keys - 1].iter().position(|&end| end == key).map_or(T::default(), |end| pair[end])
}

impl Row {
    /// `q` is `(1, offset, 0, ...)` and a key is `(score, 1, 0, ...)`.
    fn attention(&self, queries: usize, keys: usize) -> Owned {
        let rows = |count, first_two: &dyn Fn(usize) -> [f32; 2]| {
            let feature = |(row, f): (usize, usize)| first_two(row).get(f).copied().unwrap_or(0.0);
            let rows = Array2::from_shape_fn((count, FEATURES), feature);
            rows.into_shape_with_order((1, 1, count, FEATURES)).unwrap()
        };
        let q = rows(queries, &|_| [1.0, self.offset]);
        let k = rows(keys, &|key| [at_ends(self.scores, key, keys), 1.0]);
        let v = rows(keys, &|key| [at_ends(self.values, key, keys), 0.0]);
        Inputs::new(q, k, v).d_out(rows(queries, &|_| [1.0, 0.0]))
    }

    fn softmax(&self, queries: usize, keys: usize) -> Owned {
        let rows =
            |pair| Array2::from_shape_fn((queries, keys), |(_, key)| at_ends(pair, key, keys));
        Inputs::from_scores(rows(self.scores) + self.offset).d_weights(rows(self.values))
    }

    fn run(&self, attn: &Attention, queries: usize, keys: usize) -> Runs {
        let runs = [self.attention(queries, keys), self.softmax(queries, keys)].map(|main| {
            let mut inputs = with_neutral_tensors(Shape::new(queries, keys), main)
                .sink(vec![self.sink])
                .d_entropy(vec![self.d_entropy; queries])
                .d_lse(vec![self.d_lse; queries]);
            edit(&mut inputs, "mask", |mask| mask.slice_mut(s![.., .., .., 1..keys - 1]).fill(0.0));
            edit(&mut inputs, "bias", |bias| {
                bias.indexed_iter_mut().for_each(|(at, x)| *x = at_ends(self.bias, at[2], keys));
            });
            run_everywhere(&attn.clone().scale(1.0), &inputs)
        });
        Runs(runs.into_iter().flat_map(|runs| runs.0).collect())
    }

    #[track_caller]
    fn assert_gives(&self, attn: &Attention, gives: &Gives) {
        let ([first, last], scores) = (gives.d_scores, self.scores.map(f64::from));
        let feature = |first_two: [f64; 2], at: &[usize]| *first_two.get(at[3]).unwrap_or(&0.0);
        for (queries, keys) in LENGTHS.into_iter().chain([(4100, 3)]) {
            let summed = |pair, key| queries as f64 * at_ends(pair, key, keys);
            self.run(attn, queries, keys)
                .each_is("d_scores", |at| at_ends(gives.d_scores, at[1], keys))
                .each_is("d_q", |at| {
                    feature([first * scores[0] + last * scores[1], first + last], at)
                })
                .each_is("d_k", |at| {
                    summed(gives.d_scores, at[2]) * feature([1.0, self.offset.into()], at)
                })
                .each_is("d_v", |at| summed(gives.weights, at[2]) * feature([1.0, 0.0], at))
                .all_are("d_sink", queries as f64 * gives.d_sink)
                .all_are("d_temperature", gives.d_temperature);
        }
    }
}

#[test]
fn equal_scores_move_towards_the_larger_value() {
    let gives = Gives { weights: [0.5; 2], d_scores: [0.25, -0.25], ..Gives::default() };
    EVEN.assert_gives(&neutral_options(), &gives);
    // Their entropy is at its peak, so it adds nothing.
    Row { d_entropy: 5.0, ..EVEN }.assert_gives(&neutral_options(), &gives);
}

#[test]
fn the_gradient_of_lse_is_the_weights() {
    let row = Row { scores: [1.0, 0.0], values: [0.0; 2], d_lse: 1.0, ..EVEN };
    let weights = [HIGH, LOW];
    let gives = Gives { weights, d_scores: weights, d_sink: 0.0, d_temperature: -HIGH };
    row.assert_gives(&neutral_options(), &gives);
}

/// Weights made again from an f32 `lse` would be off by up to 0.8% here.
#[test]
fn logits_of_60_000_and_180_000_keep_gradients_exact() {
    for offset in [-60_000.0, 180_000.0] {
        // A larger gap between the logits raises `out` at the rate BOTH, and lowers entropy at it.
        for (d_entropy, d_gap) in [(0.0, BOTH), (3.0, -2.0 * BOTH)] {
            let (weights, d_scores) = ([HIGH, LOW], [d_gap, -d_gap]);
            let gives = Gives { weights, d_scores, d_sink: 0.0, d_temperature: -d_gap };
            Row { offset, scores: [0.0, -1.0], d_entropy, ..EVEN }
                .assert_gives(&neutral_options(), &gives);
        }
    }
}

#[test]
fn a_weight_that_rounds_to_zero_gives_zero() {
    let row = Row { scores: [0.0, -60_000.0], d_entropy: 1.0, ..EVEN };
    row.assert_gives(&neutral_options(), &Gives { weights: [1.0, 0.0], ..Gives::default() });
}

/// The bias brings the second logit up to the first one's 50.
#[test]
fn softcap_50_passes_nothing_back_to_a_score_of_5000() {
    let row = Row { scores: [5000.0, 0.0], bias: [0.0, 50.0], ..EVEN };
    let gives = Gives { weights: [0.5; 2], d_scores: [0.0, -0.25], ..Gives::default() };
    row.assert_gives(&neutral_options().softcap(50.0), &gives);
}

#[test]
fn the_sink_counts_once_however_the_keys_are_split() {
    let row = Row { bias: [-1e38, 0.0], values: [9.0, 1.0], sink: 0.0, ..EVEN };
    let gives =
        Gives { weights: [0.0, 0.5], d_scores: [0.0, 0.25], d_sink: -0.25, d_temperature: 0.0 };
    row.assert_gives(&neutral_options(), &gives);
}

#[test]
fn a_row_that_sees_no_key_gives_only_its_d_lse_to_a_sink() {
    let row = Row { bias: [-1e38; 2], d_entropy: 2.0, d_lse: 0.5, ..EVEN };
    row.assert_gives(&neutral_options(), &Gives::default());
    let gives = Gives { d_sink: 0.5, ..Gives::default() };
    Row { sink: -200.0, ..row }.assert_gives(&neutral_options(), &gives);
}
