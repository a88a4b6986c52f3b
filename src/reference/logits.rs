//! From one row's scores to its logits, and their derivatives.

use super::functions::Evaluator;
use super::rows::{Key, Row};
use super::{Precision, dropout};
use crate::spec::{Dropout, Problem, Request};
use ndarray::ArrayView1;

/// The rules of a call that depend on a pair's indices.
pub struct PairRules<'a> {
    score: Option<Evaluator<'a>>,
    mask: Option<Evaluator<'a>>,
    dropout: Option<Dropout>,
    has_bias: bool,
}

impl<'a> PairRules<'a> {
    pub fn new(request: &'a Request<'_>) -> Self {
        let options = &request.problem.options;
        let score = options.score_function.as_ref().map(|score| {
            let of_reads = score.float_reads.iter().flat_map(|read| [read.place, read.slope]);
            Evaluator::new(request, &score.function, &Vec::from_iter(of_reads.chain([score.slope])))
        });
        let mask = options.mask_function.as_ref().map(|mask| Evaluator::new(request, mask, &[]));
        Self { score, mask, dropout: request.dropout(), has_bias: request.inputs.bias.is_some() }
    }

    /// Whether the mask function allows each of these keys, if there is one. `row` has `b`, `h` and `i`.
    pub fn allowed(
        &self,
        [b, h, i]: [i32; 3],
        keys: impl Iterator<Item = u64>,
    ) -> Option<Vec<bool>> {
        let mask = self.mask.as_ref()?;
        Some(keys.map(|j| mask.holds([b, h, i, j as i32])).collect())
    }

    /// Whether each one's bias counts towards the row's largest, if there is a score function to say.
    pub fn counted(
        &self,
        [b, h, i]: [i32; 3],
        keys: impl Iterator<Item = u64>,
    ) -> Option<Vec<bool>> {
        let function = self.score.as_ref().filter(|_| self.has_bias)?;
        let is_masked = |j: u64, score| function.result(score, [b, h, i, j as i32]) <= -9000.0;
        Some(keys.map(|j| ![-8.0, 0.0, 8.0].iter().all(|&score| is_masked(j, score))).collect())
    }
}

/// What turns one row's scores into its logits.
pub struct LogitOptions<'a> {
    pub problem: &'a Problem,
    pub rules: &'a PairRules<'a>,
    pub precision: Precision,
    /// The row's `b`, `h` and `i`.
    pub indices: [i32; 3],
    pub slope: Option<f32>,
    pub temperature: f64,
    pub sink: f64,
}

/// What a pair gives the gradient of a table.
pub struct TableRead {
    pub table: usize,
    pub place: usize,
    /// The derivative of the logit, before the temperature, by that element.
    pub slope: f64,
}

impl LogitOptions<'_> {
    /// `index` and `place` are as in [`Key`].
    pub fn key<'v>(
        &self,
        (index, place): (usize, u64),
        score: f64,
        bias: Option<f32>,
        distance: f64,
        value: Option<ArrayView1<'v, f64>>,
    ) -> Key<'v> {
        let &Self { problem, rules, precision, indices: [b, h, i], .. } = self;
        let indices = [b, h, i, place as i32];
        let mut logit = precision.stored(precision.stored(score) * problem.scale());
        let (mut slope, mut reads) = (1.0, Vec::new());
        if let Some((evaluator, score)) =
            rules.score.as_ref().zip(problem.options.score_function.as_ref())
        {
            let values = evaluator.values(logit, indices, precision);
            (logit, slope) = (precision.stored(values[score.function.result]), values[score.slope]);
            reads.extend(score.float_reads.iter().map(|read| TableRead {
                table: read.table,
                place: values[read.place] as usize,
                slope: values[read.slope],
            }));
        }
        let is_hidden = rules.score.is_some() && logit as f32 == f32::NEG_INFINITY;
        if let Some(cap) = problem.options.softcap.map(f64::from) {
            let squeezed = precision.working(logit / cap).tanh();
            logit = precision.stored(cap * squeezed);
            let of_softcap = 1.0 - precision.stored(squeezed).powi(2);
            slope *= of_softcap;
            reads.iter_mut().for_each(|read| read.slope *= of_softcap);
        }
        if let Some(bias) = bias {
            logit = precision.stored(logit + f64::from(bias));
        }
        if let Some(slope) = self.slope {
            logit = precision.stored(logit - precision.working(f64::from(slope) * distance));
        }
        let logit = if is_hidden { f64::NEG_INFINITY } else { logit };
        let gain = rules.dropout.map_or(1.0, |dropout| dropout::gain(&dropout, indices));
        Key { index, place, logit, slope, reads, gain, value }
    }

    pub fn row<'k>(&self, position: i64, keys: impl Iterator<Item = Key<'k>>) -> Row<'k> {
        // A logit of -inf weighs nothing, even as the only one.
        let visible = keys.filter(|key| key.logit as f32 != f32::NEG_INFINITY).collect();
        let prefix_end = self.problem.options.prefix;
        Row { visible, temperature: self.temperature, sink: self.sink, prefix_end, position }
    }
}

pub fn sink(problem: &Problem, given: Option<f32>) -> f64 {
    given.map_or(if problem.options.softmax_1 { 0.0 } else { f64::NEG_INFINITY }, f64::from)
}
