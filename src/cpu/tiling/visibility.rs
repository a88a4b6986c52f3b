//! Which keys each query sees: the CPU backend's one account of it.
//!
//! A key is visible if it is in the query's band or among the kept first keys, `mask` and the mask
//! function allow it, its bias is above the row's *bias cutoff*, and any given score is above the
//! lowest of its type. The cutoff depends on the whole row, and left padding on the whole sequence, so
//! a call with `mask` or `bias` reads them once beforehand.

use super::mask_function::{MaskFunction, RowMasks};
use super::sequence::Sequence;
use crate::cpu::memory::View;
use crate::functions::graph::Arguments;
use crate::spec::{DType, HIDING_GAP, Inputs, Problem, Request, Tensor, hiding_value};
use rayon::prelude::*;
use std::ops::Range;

/// The logit or bias of a hidden key.
const HIDDEN: f32 = f32::NEG_INFINITY;
/// Keys that are read at a time.
const RUN: usize = 512;
/// Keys that are looked at closely because one of them may have a row's largest bias.
const CANDIDATES: usize = 64;

/// The keys that the window and the lookahead let a query see. A padded query has none.
#[derive(Clone, Copy, Default)]
pub struct Band {
    pub start: usize,
    pub end: usize,
    /// Where ALiBi measures distance from.
    pub position: i64,
}

impl Band {
    pub fn new(keys: Range<usize>, position: i64) -> Self {
        Self { start: keys.start, end: keys.end, position }
    }

    /// Hides those of `keys` that are neither in it nor before `kept_keys`, and any padding.
    #[inline]
    pub fn hide_the_rest(&self, kept_keys: usize, keys: &Range<usize>, logits: &mut [f32]) {
        let column = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
        let start = column(self.start);
        logits[column(kept_keys).min(start)..start].fill(HIDDEN);
        logits[column(self.end)..].fill(HIDDEN);
    }
}

pub struct Visibility<'a> {
    pub function: Option<MaskFunction<'a>>,
    counts_bias: Option<MaskFunction<'a>>,
    request: &'a Request<'a>,
    problem: &'a Problem,
    /// Sequences, heads and queries, with 1 along each axis that no rule tells apart.
    shape: [usize; 3],
    bias_cutoffs: Vec<f32>,
    left_paddings: Vec<usize>,
}

impl<'a> Visibility<'a> {
    /// For the request's tensors under the problem's options.
    pub fn new(request: &'a Request<'a>, problem: &'a Problem) -> Self {
        let inputs = &request.inputs;
        let mut found = Self {
            function: MaskFunction::new(request, problem),
            counts_bias: MaskFunction::counting_bias(request, problem),
            request,
            problem,
            shape: [0; 3],
            bias_cutoffs: Vec::new(),
            left_paddings: Vec::new(),
        };
        if (inputs.mask.is_none() && inputs.bias.is_none()) || problem.rows() == 0 {
            return found;
        }
        found.shape = found.distinct_rows();
        found.bias_cutoffs = found.find_bias_cutoffs(|_| 0);
        if problem.counts_from_first_key() {
            let sequences = (0..found.shape[0]).into_par_iter();
            found.left_paddings = sequences.map(|batch| found.find_left_padding(batch)).collect();
        }
        // Only now is it known which keys are kept.
        if problem.keeps_first_keys() {
            found.bias_cutoffs = found.find_bias_cutoffs(|batch| found.kept_keys(batch));
        }
        found
    }

    /// Those that must allow a key for its bias to count towards its row's largest.
    fn functions_on_bias(&self) -> impl Iterator<Item = &MaskFunction<'a>> {
        self.function.iter().chain(&self.counts_bias)
    }

    /// The highest bias that hides a key from this row.
    #[inline]
    pub fn bias_cutoff(&self, batch: usize, head: usize, query: usize) -> f32 {
        if self.bias_cutoffs.is_empty() {
            return HIDDEN;
        }
        let [sequences, heads, queries] = self.shape;
        self.bias_cutoffs[(batch % sequences * heads + head % heads) * queries + query % queries]
    }

    /// 0 unless some result counts from it.
    pub fn left_padding(&self, batch: usize) -> usize {
        if self.left_paddings.is_empty() {
            0
        } else {
            self.left_paddings[batch % self.left_paddings.len()]
        }
    }

    /// Where a sequence's first `count` keys after its left padding end.
    pub fn end_of_first(&self, batch: usize, count: usize) -> usize {
        if count == 0 { 0 } else { count.saturating_add(self.left_padding(batch)) }
    }

    /// Where the keys that are exempt from the window end.
    pub fn kept_keys(&self, batch: usize) -> usize {
        self.end_of_first(batch, self.problem.options.mask.keep_first)
    }

    /// The band of each query of a sequence, by its row along the token axis.
    pub fn bands(&self, batch: usize) -> impl Fn(usize) -> Band {
        let mask = self.problem.options.mask;
        let Sequence { query_rows, queries, keys, .. } = Sequence::new(self.request, batch);
        let (position, reach) = (mask.position(0, [queries, keys]), mask.reach());
        // Query 0's ends, cut short where no query's would differ.
        let [start, end] = [reach.start, reach.end]
            .map(|offset| (position + offset).clamp(-(queries as i128), keys as i128) as i64);
        move |row| {
            let query = row - query_rows.start;
            if query >= queries {
                return Band::default();
            }
            let key = |first: i64| ((first + query as i64).max(0) as usize).min(keys);
            Band::new(key(start)..key(end), (position as i64).wrapping_add(query as i64))
        }
    }

    /// The `b`, `h` and `i` of each of a sequence's heads and rows along the token axis.
    pub fn indices(&self, batch: usize) -> impl Fn(usize, usize) -> [i32; 3] + use<> {
        let first_row = self.problem.packing.map(|_| Sequence::new(self.request, batch).query_rows);
        let (b, first_row) =
            (self.problem.first_sequence + batch, first_row.map_or(0, |x| x.start));
        move |head, row| [b, head, row - first_row].map(|index| index as i32)
    }

    /// Takes from a row's band the tiles at either end that the mask function leaves empty for its query.
    /// It serves all the heads that share this one's KV head.
    pub fn narrowing(&self, batch: usize, head: usize) -> impl Fn(Band, i32) -> Band {
        let tiles = self.function.as_ref().and_then(|mask| mask.tiles(batch, head));
        move |band, query| {
            let Some(tiles) = tiles.filter(|_| band.end > 0) else { return band };
            let keys = tiles.keys_of_query(query as usize);
            let end = band.end.min(keys.end);
            Band { start: band.start.max(keys.start).min(end), end, ..band }
        }
    }

    /// The rows of a sequence's head that position and the mask's tiles may let see any of `keys`.
    pub fn queries_that_see(&self, batch: usize, head: usize, keys: &Range<usize>) -> Range<usize> {
        let (mut real, bands) = (Sequence::new(self.request, batch).real_rows(), self.bands(batch));
        if let Some(tiles) = self.function.as_ref().and_then(|mask| mask.tiles(batch, head)) {
            let (queries, row) = (tiles.queries_of(keys), |query| real.end.min(real.start + query));
            real = row(queries.start)..row(queries.end);
        }
        // Both ends of a band move on with the query.
        let first_where = |is_past: &dyn Fn(Band) -> bool| {
            let mut left = real.clone();
            while !left.is_empty() {
                let middle = left.start.midpoint(left.end);
                left =
                    if is_past(bands(middle)) { left.start..middle } else { middle + 1..left.end };
            }
            left.start
        };
        let is_kept = keys.start < self.kept_keys(batch);
        let first = first_where(&|band| band.end > keys.start);
        first..first_where(&|band| band.start >= keys.end && !is_kept)
    }

    /// Of `keys`, the kept ones and the window's that a query with any of these bands sees.
    pub fn seen(
        &self,
        batch: usize,
        bands: impl IntoIterator<Item = Band>,
        keys: &Range<usize>,
    ) -> [Range<usize>; 2] {
        let real = bands.into_iter().filter(|band| band.end > 0);
        let (start, end) = real
            .fold((usize::MAX, 0), |(start, end), band| (band.start.min(start), band.end.max(end)));
        let kept = self.kept_keys(batch).min(end);
        let ranges = if start <= kept { [0..0, 0..end] } else { [0..kept, start.min(end)..end] };
        ranges.map(|range| {
            range.start.clamp(keys.start, keys.end)..range.end.clamp(keys.start, keys.end)
        })
    }

    /// Says for each query of one head whether it sees any key. `rows` has the whole token axis.
    pub fn mark_rows_with_a_key(
        &self,
        [batch, head]: [usize; 2],
        may_show: Option<&MaskFunction<'_>>,
        rows: &mut [bool],
    ) {
        let (Pairs { mask, bias, scores }, lowest_score) = (self.pairs(batch), self.lowest_score());
        let (bands, real) = (self.bands(batch), self.left_padding(batch)..self.problem.keys);
        let mut functions = RowMasks::new(self.function.iter().chain(may_show), CANDIDATES);
        let indices = self.indices(batch);
        for query in Sequence::new(self.request, batch).real_rows() {
            let cutoff = self.bias_cutoff(batch, head, query);
            let is_hidden = |key| {
                mask.is_some_and(|mask| mask.at(head, query, key) == 0.0)
                    || bias.is_some_and(|bias| bias.at(head, query, key) <= cutoff)
                    || scores.is_some_and(|scores| scores.at(head, query, key) <= lowest_score)
            };
            let row = indices(head, query);
            let seen = self.seen(batch, [self.narrowing(batch, head)(bands(query), row[2])], &real);
            rows[query] = seen.into_iter().flat_map(|keys| runs(keys, CANDIDATES)).any(|keys| {
                let mut marks = [0.0; CANDIDATES];
                functions.hide(row, &keys, &mut marks);
                keys.zip(marks).any(|(key, mark)| mark != HIDDEN && !is_hidden(key))
            });
        }
    }

    /// Makes the bias -inf where the mask hides the key, so that the cutoff serves for both.
    pub fn fold_mask_into_bias(mask: &[f32], bias: &mut [f32]) {
        for (bias, &mask) in bias.iter_mut().zip(mask) {
            *bias = if mask == 0.0 { HIDDEN } else { *bias };
        }
    }

    /// The highest given score that hides its key.
    pub fn lowest_score(&self) -> f32 {
        hiding_value(self.request.inputs.scores.as_ref().map_or(DType::F32, Tensor::dtype))
    }

    fn pairs(&self, batch: usize) -> Pairs<'a> {
        let Inputs { mask, bias, scores, .. } = &self.request.inputs;
        let [mask, bias, scores] = [mask, bias, scores]
            .map(|tensor| Some(View::new(tensor.as_ref()?, &self.problem.batch_shape, batch)));
        Pairs { mask, bias, scores }
    }

    /// None without a bias. `kept` gives where each sequence's kept keys end.
    fn find_bias_cutoffs(&self, kept: impl Fn(usize) -> usize + Sync) -> Vec<f32> {
        let Some(bias) = &self.request.inputs.bias else { return Vec::new() };
        let (lowest, lowest_score) = (hiding_value(bias.dtype()), self.lowest_score());
        let [sequences, heads, queries] = self.shape;
        let mut cutoffs = vec![0.0; sequences * heads * queries];
        cutoffs.par_chunks_mut(heads * queries).enumerate().for_each(|(batch, cutoffs)| {
            let (pairs, bands, kept) = (self.pairs(batch), self.bands(batch), kept(batch));
            let (rows, indices) = (cutoffs.par_iter_mut().enumerate(), self.indices(batch));
            let functions = || RowMasks::new(self.functions_on_bias(), CANDIDATES);
            rows.with_min_len(16).for_each_init(functions, |functions, (row, cutoff)| {
                let (head, query, mut highest) = (row / queries, row % queries, lowest);
                let (row, mut biases) = (indices(head, query), [0.0; RUN]);
                let band = self.narrowing(batch, head)(bands(query), row[2]);
                let seen = [0..kept.min(band.start).min(band.end), band.start..band.end];
                let hides =
                    |key| pairs.scores.is_some_and(|x| x.at(head, query, key) <= lowest_score);
                for keys in seen.into_iter().flat_map(|keys| runs(keys, RUN)) {
                    pairs.read(head, query, keys.start, &mut biases[..keys.len()]);
                    let parts = biases[..keys.len()].chunks_mut(CANDIDATES);
                    for (keys, biases) in runs(keys, CANDIDATES).zip(parts) {
                        // Few parts raise it, and this test is vectorised.
                        if !biases.iter().fold(false, |any, &bias| any | (bias > highest)) {
                            continue;
                        }
                        functions.hide(row, &keys, biases);
                        for (key, &bias) in keys.zip(&*biases) {
                            if bias > highest && bias.is_finite() && !hides(key) {
                                highest = bias;
                            }
                        }
                    }
                }
                *cutoff = cutoff_under(highest).max(lowest);
            });
        });
        cutoffs
    }

    fn find_left_padding(&self, batch: usize) -> usize {
        let (pairs, [_, heads, queries]) = (self.pairs(batch), self.shape);
        let (mut padding, mut biases) = (self.problem.keys, [0.0; RUN]);
        // From the last query, which under a causal mask leaves the others least to read.
        for query in (0..queries.min(self.request.query_length(batch))).rev() {
            for head in 0..heads {
                let cutoff = self.bias_cutoff(batch, head, query);
                let first_visible = runs(0..padding, RUN).find_map(|keys| {
                    let biases = &mut biases[..keys.len()];
                    pairs.read(head, query, keys.start, biases);
                    Some(
                        keys.start
                            + biases.iter().position(|&bias| bias > cutoff || bias.is_nan())?,
                    )
                });
                padding = first_visible.unwrap_or(padding);
            }
        }
        padding
    }

    fn distinct_rows(&self) -> [usize; 3] {
        let (problem, inputs) = (self.problem, &self.request.inputs);
        let scores = inputs.scores.as_ref().filter(|_| inputs.bias.is_some());
        let shapes = || inputs.mask.iter().chain(&inputs.bias).chain(scores).map(Tensor::shape);
        let has_axis = |from_end: Range<usize>| {
            let mut axes = shapes().flat_map(|shape| shape.iter().rev().enumerate());
            axes.any(|(axis, &len)| from_end.contains(&axis) && len > 1)
        };
        let has_lengths = inputs.key_lengths.is_some() || inputs.query_lengths.is_some();
        let by_position = inputs.bias.is_some() && problem.options.mask.hides_by_position();
        let reads = |argument| {
            inputs.bias.is_some() && self.functions_on_bias().any(|x| x.depends_on(argument))
        };
        [
            (has_lengths || reads(Arguments::BATCH) || has_axis(3..usize::MAX), problem.batch()),
            (reads(Arguments::HEAD) || has_axis(2..3), problem.heads),
            (by_position || reads(Arguments::QUERY) || has_axis(1..2), problem.queries),
        ]
        .map(|(differs, len)| if differs { len } else { 1 })
    }
}

/// The highest bias that lies the gap or more below this one.
pub fn cutoff_under(bias: f32) -> f32 {
    let rounded = bias - HIDING_GAP;
    if bias - rounded < HIDING_GAP { rounded.next_down() } else { rounded }
}

fn runs(keys: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    keys.clone().step_by(len).map(move |first| first..keys.end.min(first + len))
}

/// One sequence's tensors that can hide a pair.
struct Pairs<'a> {
    mask: Option<View<'a>>,
    bias: Option<View<'a>>,
    scores: Option<View<'a>>,
}

impl Pairs<'_> {
    /// A run of a row's biases, with -inf where the mask hides the key.
    fn read(&self, head: usize, query: usize, first_key: usize, to: &mut [f32]) {
        match self.bias {
            Some(bias) => bias.read(head, query, first_key, to),
            None => to.fill(0.0),
        }
        if let Some(mask) = self.mask {
            let visible = &mut [0.0; RUN][..to.len()];
            mask.read(head, query, first_key, visible);
            Visibility::fold_mask_into_bias(visible, to);
        }
    }
}
