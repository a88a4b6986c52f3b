//! What `mask` and `bias` imply beyond single pairs: each row's floor, at or under which a bias
//! hides its key, and each sequence's left padding.

use super::call::Call;
use super::view::View;
use crate::spec::{HIDING_GAP, hiding_value};
use crate::{DType, Tensor};
use rayon::prelude::*;
use std::ops::Range;

/// Keys that are read at a time.
const RUN: usize = 512;

#[derive(Default)]
pub struct Hiding {
    /// Sequences, heads and queries, with 1 along each axis that no rule tells apart.
    shape: [usize; 3],
    floors: Vec<f32>,
    paddings: Vec<usize>,
}

impl Hiding {
    /// Fills in `call.hiding`.
    pub fn find(call: &mut Call<'_>) {
        let (problem, inputs) = (call.problem, call.inputs);
        if (inputs.mask.is_none() && inputs.bias.is_none()) || problem.rows() == 0 {
            return;
        }
        call.hiding.shape = distinct_rows(call);
        call.hiding.floors = floors(call, |_| 0);
        if problem.counts_from_first_key() {
            let sequences = (0..call.hiding.shape[0]).into_par_iter();
            call.hiding.paddings = sequences.map(|batch| left_padding(call, batch)).collect();
        }
        // Only now is it known which keys are kept.
        if problem.keeps_first_keys() {
            call.hiding.floors = floors(call, |batch| call.kept_keys(batch));
        }
    }

    pub fn floor(&self, batch: usize, head: usize, query: usize) -> f32 {
        if self.floors.is_empty() {
            return f32::NEG_INFINITY;
        }
        let [sequences, heads, queries] = self.shape;
        self.floors[(batch % sequences * heads + head % heads) * queries + query % queries]
    }

    pub fn left_padding(&self, batch: usize) -> usize {
        if self.paddings.is_empty() { 0 } else { self.paddings[batch % self.paddings.len()] }
    }
}

fn distinct_rows(call: &Call<'_>) -> [usize; 3] {
    let (problem, inputs, rule) = (call.problem, call.inputs, &call.problem.options.mask);
    let scores = inputs.scores.as_ref().filter(|_| inputs.bias.is_some());
    let shapes = || inputs.mask.iter().chain(&inputs.bias).chain(scores).map(Tensor::shape);
    let has_axis = |from_end: Range<usize>| {
        let mut axes = shapes().flat_map(|shape| shape.iter().rev().enumerate());
        axes.any(|(axis, &len)| from_end.contains(&axis) && len > 1)
    };
    let has_lengths = inputs.key_lengths.is_some() || inputs.query_lengths.is_some();
    let by_position = inputs.bias.is_some() && rule.hides_by_position();
    [
        (has_lengths || has_axis(3..usize::MAX), problem.batch()),
        (has_axis(2..3), problem.heads),
        (by_position || has_axis(1..2), problem.queries),
    ]
    .map(|(differs, len)| if differs { len } else { 1 })
}

/// None without a bias. `kept` gives where each sequence's kept keys end.
fn floors(call: &Call<'_>, kept: impl Fn(usize) -> usize + Sync) -> Vec<f32> {
    let (inputs, [sequences, heads, queries]) = (call.inputs, call.hiding.shape);
    let Some(lowest) = inputs.bias.as_ref().map(|bias| hiding_value(bias.dtype())) else {
        return Vec::new();
    };
    let lowest_score = hiding_value(inputs.scores.as_ref().map_or(DType::F32, Tensor::dtype));
    let mut floors = vec![0.0; sequences * heads * queries];
    floors.par_chunks_mut(heads * queries).enumerate().for_each(|(batch, floors)| {
        let (pairs, sights) = (Pairs::new(call, batch), call.sights(batch));
        let (scores, kept) = (call.view(&inputs.scores, batch), kept(batch));
        floors.par_iter_mut().enumerate().with_min_len(16).for_each(|(row, floor)| {
            let (head, query, mut highest) = (row / queries, row % queries, lowest);
            let (sight, mut biases) = (sights(query), [0.0; RUN]);
            let seen =
                [0..kept.min(sight.window_start).min(sight.end), sight.window_start..sight.end];
            for keys in seen.into_iter().flat_map(runs) {
                let biases = &mut biases[..keys.len()];
                pairs.read(head, query, keys.start, biases);
                // Few runs raise it, and this test is vectorised.
                if !biases.iter().fold(false, |any, &bias| any | (bias > highest)) {
                    continue;
                }
                for (key, &bias) in keys.zip(&*biases) {
                    let hides = |scores: View<'_>| scores.at(head, query, key) <= lowest_score;
                    if bias > highest && bias.is_finite() && !scores.is_some_and(hides) {
                        highest = bias;
                    }
                }
            }
            *floor = floor_under(highest).max(lowest);
        });
    });
    floors
}

/// The highest bias that lies the gap or more below this one.
fn floor_under(bias: f32) -> f32 {
    let rounded = bias - HIDING_GAP;
    if bias - rounded < HIDING_GAP { rounded.next_down() } else { rounded }
}

fn left_padding(call: &Call<'_>, batch: usize) -> usize {
    let (pairs, [_, heads, queries]) = (Pairs::new(call, batch), call.hiding.shape);
    let (mut padding, mut biases) = (call.problem.keys, [0.0; RUN]);
    // From the last query, which under a causal mask leaves the others least to read.
    for query in (0..queries.min(call.query_length(batch))).rev() {
        for head in 0..heads {
            let floor = call.hiding.floor(batch, head, query);
            let first_visible = runs(0..padding).find_map(|keys| {
                let biases = &mut biases[..keys.len()];
                pairs.read(head, query, keys.start, biases);
                Some(keys.start + biases.iter().position(|&bias| bias > floor || bias.is_nan())?)
            });
            padding = first_visible.unwrap_or(padding);
        }
    }
    padding
}

fn runs(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    keys.clone().step_by(RUN).map(move |first| first..keys.end.min(first + RUN))
}

/// One sequence's `mask` and `bias`.
struct Pairs<'a> {
    mask: Option<View<'a>>,
    bias: Option<View<'a>>,
}

impl<'a> Pairs<'a> {
    fn new(call: &Call<'a>, batch: usize) -> Self {
        Self {
            mask: call.view(&call.inputs.mask, batch),
            bias: call.view(&call.inputs.bias, batch),
        }
    }

    /// A run of a row's biases, with -inf where the mask hides the key.
    fn read(&self, head: usize, query: usize, first_key: usize, to: &mut [f32]) {
        match self.bias {
            Some(bias) => bias.read(head, query, first_key, to),
            None => to.fill(0.0),
        }
        if let Some(mask) = self.mask {
            let visible = &mut [0.0; RUN][..to.len()];
            mask.read(head, query, first_key, visible);
            for (bias, &visible) in to.iter_mut().zip(&*visible) {
                *bias = if visible == 0.0 { f32::NEG_INFINITY } else { *bias };
            }
        }
    }
}
