//! What can be asked of a call's weights without storing them all.

use super::{Attention, Inputs, Operation, Problem, Request, Stats, Tensor};
use crate::error::{Error, Result};
use ndarray::{ArrayD, Axis};
use std::ops::Range;

const ENTROPY_TOLERANCE: f32 = 1e-3;
const MOST_CELLS: usize = 16_384;

/// What the backends' searches for temperatures agree on.
pub(crate) mod search {
    /// It covers 1 over this, to this.
    pub const HIGHEST_TEMPERATURE: u32 = 10_000;
    /// A row ends once its entropy is this near the target.
    pub const CLOSE: f32 = 2e-5;
    /// Or this near, after so many passes. The rest of the tolerance is left for rounding.
    pub const CLOSE_ENOUGH: f32 = 5e-4;
    pub const PASSES_TO_COME_CLOSE: u32 = 6;
    /// After these, each pass halves a row's range.
    pub const MODELLED_PASSES: u32 = 9;
    /// With one at an end of the range, enough to pin any temperature to five parts in a million.
    pub const MOST_PASSES: u32 = 32;
    /// A row's temperature, its entropy, and the passes that it took, or 0 until it has ended.
    pub const RESULT_WORDS: usize = 3;
    /// What a device keeps of a row from one pass to the next.
    pub const PROGRESS_WORDS: usize = 8;
}

/// A view of a call's weights, for [`Attention::measure`]. None needs memory for all of them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Measure {
    /// The weights of some heads and queries: `[B, heads, queries, Nk]` whatever the input's rank.
    Weights {
        /// Which query heads.
        heads: Range<usize>,
        /// Which of their rows.
        queries: Range<usize>,
    },
    /// Each head's weights as a picture: `[B, H, min(rows, Nq), min(columns, Nk)]` whatever the
    /// input's rank.
    ///
    /// A cell is the sum over its keys, averaged over its queries, so a row of cells adds up as a
    /// row of weights does. Of `C` cells along `N` tokens, cell `c` starts at `floor(c N / C)`.
    PooledWeights {
        /// The picture's height, from 1 to 16,384.
        rows: usize,
        /// Its width, from 1 to 16,384.
        columns: usize,
    },
    /// For each row, the total variation from this other setting on the same tensors: half the sum
    /// of the weights' absolute differences. What a row lacks of 1 counts as one more outcome.
    TotalVariation(Attention),
}

/// The result of [`Attention::solve_temperature`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Temperatures {
    /// One per row, from 1e-4 to 1e4. Pass it as [`Inputs::temperature`](Inputs::temperature()).
    pub temperature: ArrayD<f32>,
    /// The entropy of each row's keys alone, at that temperature.
    pub entropy: ArrayD<f32>,
    /// How many of the rows that see a key are over 1e-3 from the target.
    pub unreached: usize,
    /// How many passes over its keys the slowest row took.
    pub passes: usize,
}

/// A measure or a search that passed every check.
#[derive(Clone, Debug, PartialEq)]
pub enum CheckedMeasure {
    Weights {
        heads: Range<usize>,
        queries: Range<usize>,
    },
    /// No more cells than tokens.
    Pooled([usize; 2]),
    Variation(Box<Problem>),
    /// Gives each row's [`search::RESULT_WORDS`].
    Temperatures(f32),
}

impl CheckedMeasure {
    pub fn shape(&self, problem: &Problem) -> Vec<usize> {
        match self {
            Self::Weights { heads, queries } => {
                vec![problem.batch(), heads.len(), queries.len(), problem.keys]
            }
            Self::Pooled([rows, columns]) => vec![problem.batch(), problem.heads, *rows, *columns],
            Self::Variation(_) => problem.result_shape(1),
            Self::Temperatures(_) => problem.result_shape(search::RESULT_WORDS),
        }
    }
}

impl<'a> Request<'a> {
    /// The call with no values and no statistics of its own.
    pub fn for_measure(options: &Attention, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        Self::with_only(Stats::ENTROPY, options, inputs)
    }

    /// The same, with what the search for temperatures needs to know of each row.
    pub fn for_search(options: &Attention, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        Self::with_only(Stats::ENTROPY | Stats::VISIBLE_KEYS, options, inputs)
    }

    fn with_only(
        stats: Stats,
        options: &Attention,
        inputs: &'a Inputs<Tensor<'_>>,
    ) -> Result<Self> {
        let layouts = inputs.map(Tensor::layout).for_weights();
        let problem = Problem::new(&options.unsaved().stats(stats), &layouts)?;
        if problem.operation == Operation::RowEntropy {
            return Err(Error::argument("weights", "given weights", "`q` and `k`, or `scores`"));
        }
        problem.require_one_batch_axis("a measure")?;
        let Self { problem, inputs } = Self::checked(problem, inputs)?.with_mask_tiles()?;
        Ok(Self { problem, inputs: inputs.for_weights() })
    }

    pub fn check_measure(&self, measure: &Measure) -> Result<CheckedMeasure> {
        let problem = &self.problem;
        let within = |name, range: &Range<usize>, len: usize| {
            Error::check_range(name, range, len).map(|()| range.clone())
        };
        let cells = |name, cells: usize, tokens: usize| match cells {
            1..=MOST_CELLS => Ok(cells.min(tokens)),
            _ => Err(Error::argument(name, cells, format!("1 to {MOST_CELLS}"))),
        };
        let checked = match measure {
            Measure::Weights { .. } | Measure::PooledWeights { .. }
                if problem.packing.is_some() =>
            {
                let expected = "none beside a measure of weights: measure each sequence alone";
                return Err(Error::argument("query_starts", "packed sequences", expected));
            }
            Measure::Weights { heads, queries } => CheckedMeasure::Weights {
                heads: within("heads", heads, problem.heads)?,
                queries: within("queries", queries, problem.queries)?,
            },
            Measure::PooledWeights { rows, columns } => CheckedMeasure::Pooled([
                cells("rows", *rows, problem.queries)?,
                cells("columns", *columns, problem.keys)?,
            ]),
            Measure::TotalVariation(other) => CheckedMeasure::Variation(Box::new(
                Request::for_measure(other, &self.inputs)?.problem,
            )),
        };
        let bytes = checked
            .shape(problem)
            .iter()
            .fold(8u64, |bytes, &len| bytes.saturating_mul(len.max(1) as u64));
        Error::check_limit("the result", bytes, "addressable_bytes", isize::MAX as u64)?;
        Ok(checked)
    }

    pub fn search(&self, target_entropy: f32) -> Result<CheckedMeasure> {
        if !(target_entropy.is_finite() && target_entropy >= 0.0) {
            return Err(Error::argument(
                "target_entropy",
                target_entropy,
                "a finite number, at least 0",
            ));
        }
        if self.problem.options.temperature.is_some() || self.inputs.temperature.is_some() {
            return Err(Error::argument(
                "temperature",
                "one beside a target entropy",
                "only one of them",
            ));
        }
        Ok(CheckedMeasure::Temperatures(target_entropy))
    }
}

impl Temperatures {
    pub(crate) fn new(target: f32, solved: &ArrayD<f32>, sees_a_key: &ArrayD<bool>) -> Self {
        let [temperature, entropy, passes] = [0, 1, 2].map(|column| {
            solved.index_axis(Axis(solved.ndim() - 1), column).as_standard_layout().into_owned()
        });
        let is_reached = |entropy: f32| (entropy - target).abs() <= ENTROPY_TOLERANCE;
        let unreached = entropy
            .iter()
            .zip(sees_a_key)
            .filter(|&(&entropy, &sees_a_key)| sees_a_key && !is_reached(entropy))
            .count();
        let passes = passes.fold(0, |most, &passes| most.max(passes as usize));
        Self { temperature, entropy, unreached, passes }
    }
}
