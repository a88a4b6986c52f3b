//! The f64 oracle: slow, obvious, and sharing no arithmetic or mask logic with a kernel.

mod dropout;
mod functions;
mod gradients;
mod logits;
mod measures;
mod merge;
mod precision;
mod results;
mod rows;
mod softmax;
mod storage;
mod stream;
mod summary;
mod token;
mod visibility;
mod weighted_sums;

pub(crate) use precision::Precision;
pub(crate) use results::Results;

use crate::backend::{Backend, Execute, Pending, Private, Sealed, Streaming};
use crate::error::Result;
use crate::spec::{CacheConfig, CheckedMeasure, Operation, Output, Partial, Request};
use ndarray::ArrayD;
use rows::Rows;
use std::collections::HashMap;
use std::future::ready;

/// The CPU reference. It computes each row plainly in f64, and rounds only the results.
///
/// It is there to be trusted, not to be fast. [`Expected`](crate::Expected) keeps its results in f64.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

pub(crate) fn evaluate(request: &Request<'_>, precision: Precision) -> Result<Results> {
    let problem = &request.problem;
    let rows = Rows::new(request, precision);
    let mut results = Results::collect(problem, |index| match problem.operation {
        Operation::RowEntropy => {
            softmax::given_weights(&rows.first_input(index), problem, precision)
        }
        _ => softmax::attend(&rows.row(index), problem, precision)
            .with_keys_from(rows.first_per_key(index)),
    })?;
    summary::summarise(request, &rows, &mut results);
    if let Some(backward) = &problem.backward {
        results.0.extend(gradients::differentiate(problem, backward, &rows, precision)?.0);
    }
    Ok(results)
}

/// The forward results of only these rows, one after another. It takes no statistic that joins rows.
#[cfg(feature = "bench")]
pub(crate) fn of_rows(request: &Request<'_>, chosen: &[usize]) -> Result<Results> {
    let rows = Rows::new(request, Precision::F64);
    let problem = crate::spec::Problem { row_shape: vec![chosen.len()], ..request.problem.clone() };
    Results::collect(&problem, |at| {
        softmax::attend(&rows.row(chosen[at]), &problem, Precision::F64)
    })
}

impl Backend for Reference {}

impl Sealed for Reference {
    fn executor(&self, _: Private) -> &dyn Execute {
        self
    }
}

impl Execute for Reference {
    fn is_exact(&self) -> bool {
        true
    }

    fn run(&self, requests: &[Request<'_>]) -> Result<Pending<Vec<Output>>> {
        let run = |request: &Request<'_>| {
            Ok(evaluate(request, Precision::F64)?.into_output(&request.problem))
        };
        Ok(Box::pin(ready(requests.iter().map(run).collect())))
    }

    fn measure(
        &self,
        request: &Request<'_>,
        measure: &CheckedMeasure,
    ) -> Result<Pending<ArrayD<f32>>> {
        Ok(Box::pin(ready(measures::evaluate(request, measure))))
    }

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>> {
        Ok(Box::new(stream::PlainCache::new(config)?))
    }

    fn partial(&self, request: &Request<'_>) -> Result<Pending<Vec<f32>>> {
        let rows = Rows::new(request, Precision::F64);
        let problem = &request.problem;
        Ok(Box::pin(ready(merge::records(problem, |index| {
            merge::of_row(&rows.row(index), problem)
        }))))
    }

    fn merge(&self, parts: &[Partial]) -> Result<Pending<Vec<f32>>> {
        Ok(Box::pin(ready(merge::records(&parts[0].problem, |index| {
            merge::of_parts(parts, index)
        }))))
    }

    fn finish(&self, parts: &[Partial]) -> Result<Pending<Output>> {
        let Partial { problem, sink, .. } = &parts[0];
        let results = Results::collect(problem, |index| {
            let head = index / problem.queries % problem.heads;
            merge::of_parts(parts, index)
                .finish(logits::sink(problem, sink.as_ref().map(|sink| sink[head])))
        })?;
        Ok(Box::pin(ready(Ok(results.into_output(problem)))))
    }
}

/// The logit of each key that a row sees.
pub(crate) fn logits<'a>(request: &'a Request<'_>) -> impl Fn(usize) -> HashMap<usize, f64> + 'a {
    let rows = Rows::new(request, Precision::F64);
    move |row| {
        let row = rows.row(row);
        row.visible.iter().map(|key| (key.index, key.logit / row.temperature)).collect()
    }
}
