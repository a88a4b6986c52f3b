//! A call's score function on the CPU, for one row of a strip at a time.

use super::mask_function::key_indices;
use super::tile::{Row, Tile};
use crate::functions::Leaf;
use crate::functions::graph::Id;
use crate::functions::lanes::{Evaluator, Run};
use std::ops::Range;

pub struct StripScores<'a> {
    tile: &'a Tile<'a>,
    result: Id,
    /// None if it is not wanted, or is 1 everywhere.
    slope: Option<Id>,
    place: Option<Id>,
    evaluator: Evaluator<'a>,
}

impl<'a> StripScores<'a> {
    pub fn new(tile: &'a Tile<'a>, leaf: Option<Leaf>, keys: usize) -> Option<Self> {
        let score = tile.call.problem.options.score_function.as_deref()?;
        let (function, [slope, place]) = (&score.function, score.nodes_of(leaf));
        let result = function.result;
        let results = Vec::from_iter([Some(result), slope, place].into_iter().flatten());
        let evaluator = Evaluator::new(&function.graph, &results, &tile.call.score_tables, keys);
        Some(Self { tile, result, slope, place, evaluator })
    }

    pub fn has_slopes(&self) -> bool {
        self.slope.is_some()
    }

    /// Replaces a row's scaled scores. With `are_given`, one of -inf is hidden and stays so.
    pub fn apply(&mut self, row: &Row, keys: &Range<usize>, scores: &mut [f32], are_given: bool) {
        let (len, keys) = (keys.len(), key_indices(&self.tile.keys.places, keys));
        let run = Run { row: row.indices, keys, len, scores };
        self.tile.call.arithmetic.evaluate(&mut self.evaluator, &run);
        let results = &self.evaluator.floats(self.result)[..scores.len()];
        if !are_given {
            return scores.copy_from_slice(results);
        }
        for (score, &result) in scores.iter_mut().zip(results) {
            *score = if *score == f32::NEG_INFINITY { *score } else { result };
        }
    }

    /// Those of the last row.
    pub fn slopes(&self) -> Option<&[f32]> {
        Some(self.evaluator.floats(self.slope?))
    }

    /// Which element of its table the leaf read for each key of the last row, as bits.
    pub fn places(&self) -> Option<&[f32]> {
        Some(self.evaluator.floats(self.place?))
    }
}
