//! Measures and the search for temperatures, a row of weights at a time.

use super::rows::{Row, Rows};
use super::{Precision, softmax};
use crate::error::{Result, try_filled};
use crate::spec::search::HIGHEST_TEMPERATURE;
use crate::spec::{CheckedMeasure, Problem, Request, Stats, Tensor};
use ndarray::ArrayD;
use rayon::prelude::*;

/// Between these a call can stop.
const LINES_AT_ONCE: usize = 256;

pub fn evaluate(request: &Request<'_>, measure: &CheckedMeasure) -> Result<ArrayD<f32>> {
    let (problem, shape) = (&request.problem, measure.shape(&request.problem));
    let mut values = try_filled("the measure", shape.iter().product(), 0.0f32)?;
    let mut each_line = |line: &(dyn Fn(usize) -> Vec<f64> + Sync)| {
        let width = shape[shape.len() - 1].max(1);
        for (turn, values) in values.chunks_mut(width.saturating_mul(LINES_AT_ONCE)).enumerate() {
            crate::stopping::check();
            values.par_chunks_mut(width).enumerate().for_each(|(index, to)| {
                let line = line(turn * LINES_AT_ONCE + index);
                to.iter_mut().zip(line).for_each(|(to, x)| *to = x as f32)
            });
        }
    };
    let rows = Rows::new(request, Precision::F64);
    let weights = |row| weights_of(&rows.row(row), problem);

    match measure {
        CheckedMeasure::Weights { heads, queries } => each_line(&|line| {
            let (picture, query) = (line / queries.len(), queries.start + line % queries.len());
            let (batch, head) = (picture / heads.len(), heads.start + picture % heads.len());
            weights((batch * problem.heads + head) * problem.queries + query)
        }),
        &CheckedMeasure::Pooled([down, across]) => each_line(&|line| {
            let cell = |index: usize, cells: usize, len: usize| {
                let edge = |index: usize| (index as u64 * len as u64 / cells as u64) as usize;
                edge(index)..edge(index + 1)
            };
            let (queries, mut sums) = (cell(line % down, down, problem.queries), vec![0.0; across]);
            for query in queries.clone() {
                let weights = weights(line / down * problem.queries + query);
                for (column, sum) in sums.iter_mut().enumerate() {
                    *sum += weights[cell(column, across, problem.keys)].iter().sum::<f64>()
                        / queries.len() as f64;
                }
            }
            sums
        }),
        CheckedMeasure::Variation(other) => {
            let other =
                Request { problem: (**other).clone(), inputs: request.inputs.map(Tensor::view) };
            let other_rows = Rows::new(&other, Precision::F64);
            let with_rest = |mut weights: Vec<f64>| {
                weights.push(1.0 - weights.iter().sum::<f64>());
                weights
            };
            each_line(&|row| {
                let (a, b) =
                    (with_rest(weights(row)), with_rest(weights_of(&other_rows.row(row), problem)));
                vec![a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f64>() / 2.0]
            });
        }
        &CheckedMeasure::Temperatures(target) => {
            each_line(&|row| solve(rows.row(row), problem, target.into()))
        }
    }
    Ok(ArrayD::from_shape_vec(shape, values).expect("sized from the shape"))
}

fn weights_of(row: &Row<'_>, problem: &Problem) -> Vec<f64> {
    let with_weights =
        Problem { options: problem.options.clone().stats(Stats::WEIGHTS), ..problem.clone() };
    softmax::attend(row, &with_weights, Precision::F64).weights
}

/// The temperature, the entropy that it gives, and the passes taken.
fn solve(mut row: Row<'_>, problem: &Problem, target: f64) -> Vec<f64> {
    const PASSES: u8 = 40;
    row.sink = f64::NEG_INFINITY;
    let (mut cold, mut hot) =
        (1.0 / f64::from(HIGHEST_TEMPERATURE), f64::from(HIGHEST_TEMPERATURE));
    let mut entropy = 0.0;
    for _ in 0..PASSES {
        row.temperature = (cold * hot).sqrt();
        entropy = softmax::attend(&row, problem, Precision::F64).entropy;
        *(if entropy > target { &mut hot } else { &mut cold }) = row.temperature;
    }
    vec![row.temperature, entropy, PASSES.into()]
}
