//! Dense calls on float tensors that have the weights of a packed, paged or scaled one.

use super::SequenceKeys;
use crate::error::{Result, try_filled};
use crate::spec::{Attention, CheckedMeasure, Inputs, KeyPlaces, Problem, Request, Tensor};
use ndarray::ArrayD;
use rayon::prelude::*;
use std::ops::Range;

/// It stands in for some rows of a request that has no values.
pub struct DenseCall<'a> {
    /// Along the request's token axis.
    pub queries: Range<usize>,
    /// The index that its first sequence has in the request.
    first_sequence: usize,
    inputs: Inputs<Tensor<'a>>,
}

impl<'a> DenseCall<'a> {
    pub fn is_needed(problem: &Problem) -> bool {
        problem.key_places != KeyPlaces::Dense || problem.is_quantised()
    }

    /// One for each packed sequence that has rows, and one for any rows after them. Without packing
    /// there is one in all. Each copies its keys only when it is reached.
    pub fn each(request: &'a Request<'_>) -> impl Iterator<Item = Result<Self>> {
        let problem = &request.problem;
        let calls = problem.packing.map_or(1, |packing| packing.sequences + 1);
        (0..calls).filter_map(move |index| match problem.packing {
            None => Some(Self::whole(request)),
            Some(_) => Self::packed(request, index).transpose(),
        })
    }

    /// `original` is the request that it stands in for.
    pub fn request(&self, original: &Request<'_>) -> Result<Request<'_>> {
        self.with_options(&original.problem.options)
    }

    pub fn measure(&self, original: &CheckedMeasure) -> Result<CheckedMeasure> {
        Ok(match original {
            CheckedMeasure::Variation(other) => {
                CheckedMeasure::Variation(self.with_options(&other.options)?.problem.into())
            }
            _ => original.clone(),
        })
    }

    fn with_options(&self, options: &Attention) -> Result<Request<'_>> {
        let options = Attention { mask_tiles: None, ..options.clone() };
        let problem = Problem::new(&options, &self.inputs.map(Tensor::layout))?;
        let problem = Problem { first_sequence: self.first_sequence, ..problem };
        Request::checked(problem, &self.inputs)?.with_mask_tiles()
    }

    fn whole(request: &'a Request<'_>) -> Result<Self> {
        let problem = &request.problem;
        let k = gathered(request, 0..problem.batch(), problem.keys)?;
        Ok(Self { queries: 0..problem.queries, first_sequence: 0, inputs: with_keys(request, k) })
    }

    /// The rows after the last sequence are taken as one more, which has no keys.
    fn packed(request: &'a Request<'_>, sequence: usize) -> Result<Option<Self>> {
        let (queries, real_queries, keys) = if sequence < request.problem.sequences() {
            (
                request.query_rows(sequence),
                request.query_length(sequence),
                request.key_length(sequence),
            )
        } else {
            let end = sequence.checked_sub(1).map_or(0, |last| request.query_rows(last).end);
            (end..request.problem.queries, 0, 0)
        };
        if queries.is_empty() {
            return Ok(None);
        }
        let mut inputs = with_keys(request, gathered(request, sequence..sequence + 1, keys)?);
        (inputs.key_lengths, inputs.query_lengths) = (None, Some(vec![real_queries as i32].into()));
        inputs.q = inputs.q.map(|q| q.slice(1, queries.clone())).transpose()?;
        let own_rows = |all: Tensor<'a>| match all.shape() {
            [outer @ .., rows] if *rows > 1 => {
                let axis = outer.len();
                all.slice(axis, queries.clone())
            }
            _ => Ok(all),
        };
        inputs.temperature = inputs.temperature.map(own_rows).transpose()?;
        Ok(Some(Self { queries, first_sequence: sequence, inputs }))
    }
}

fn with_keys<'a>(request: &'a Request<'_>, k: ArrayD<f32>) -> Inputs<Tensor<'a>> {
    Inputs {
        k: Some(k.into()),
        k_scale: None,
        page_table: None,
        query_starts: None,
        key_starts: None,
        ..request.inputs.map(Tensor::view)
    }
}

/// The keys of these sequences, in the rank of `q`, and zeros after them up to `length`.
fn gathered(request: &Request<'_>, sequences: Range<usize>, length: usize) -> Result<ArrayD<f32>> {
    let Problem { kv_heads, head_dim, ref row_shape, .. } = request.problem;
    let shape = [sequences.len(), kv_heads, length, head_dim];
    let len = shape.iter().fold(1, |len: usize, &axis| len.saturating_mul(axis));
    let mut values = try_filled("k", len, 0.0)?;
    values.par_chunks_mut((length * head_dim).max(1)).enumerate().for_each(|(index, to)| {
        let keys = SequenceKeys::new(request, sequences.start + index / kv_heads);
        for (key, to) in keys.held.clone().zip(to.chunks_mut(head_dim)) {
            keys.read(index % kv_heads, key, to);
        }
    });
    Ok(ArrayD::from_shape_vec(&shape[3 - row_shape.len()..], values).expect("sized from the shape"))
}
