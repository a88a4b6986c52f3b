//! Where each row of a result belongs, whatever the input's rank.

use anyhow::Result;
use attnscope::ndarray::{Array3, ArrayViewD};
use attnscope::{Inputs, Tensor};

#[derive(Clone)]
pub struct Rows {
    pub sequences: usize,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// Empty if no query is padding.
    query_lengths: Vec<usize>,
}

impl Rows {
    /// For attention or a softmax.
    pub fn of(inputs: &Inputs<Tensor<'_>>) -> Result<Self> {
        let from_end = |tensor: &Tensor<'_>, axis| tensor.shape().iter().rev().nth(axis).copied();
        let main = inputs.q.as_ref().or(inputs.scores.as_ref()).expect("there are q or scores");
        let query_lengths = match &inputs.query_lengths {
            Some(lengths) => lengths.as_array::<i32>()?.iter().map(|&len| len as usize).collect(),
            None => Vec::new(),
        };
        Ok(Self {
            sequences: main.shape().iter().rev().skip(3).product(),
            heads: from_end(main, 2).unwrap_or(1),
            queries: from_end(main, 1).unwrap_or(1),
            keys: inputs.k.as_ref().map_or(from_end(main, 0), |k| from_end(k, 1)).unwrap_or(1),
            query_lengths,
        })
    }

    /// With padding.
    pub fn total(&self) -> usize {
        self.sequences * self.heads * self.queries
    }

    /// How many queries of a sequence are not padding.
    pub fn length(&self, sequence: usize) -> usize {
        self.query_lengths.get(sequence).copied().unwrap_or(self.queries)
    }

    /// How many rows each head has, without padding.
    pub fn per_head(&self) -> usize {
        (0..self.sequences).map(|sequence| self.length(sequence)).sum()
    }

    /// The rows of one head in every sequence, without padding.
    pub fn of_head(&self, head: usize) -> impl Iterator<Item = usize> {
        (0..self.sequences).flat_map(move |sequence| {
            let first = (sequence * self.heads + head) * self.queries;
            first..first + self.length(sequence)
        })
    }

    /// A per-row or per-key result as `[B, H, N]`.
    pub fn at_rank_3(&self, result: ArrayViewD<'_, f32>) -> Result<Array3<f32>> {
        let last = result.shape().last().copied().unwrap_or(1);
        Ok(result.to_shape((self.sequences, self.heads, last))?.into_owned())
    }
}
