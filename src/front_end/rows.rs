//! Where each row of a result belongs, whatever the input's rank.

use super::{Context, Error, Result};
use crate::ndarray::{Array3, ArrayViewD};
use crate::{Attention, Inputs, Padding, Tensor};

#[derive(Clone)]
pub struct Rows {
    pub sequences: usize,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// Empty if no query is padding.
    query_lengths: Vec<usize>,
    /// Without it only the lengths make padding.
    padding: Option<Padding>,
}

impl Rows {
    /// For attention or a softmax, with the padding that its masks make.
    pub fn under(attention: &Attention, inputs: &Inputs<Tensor<'_>>) -> Result<Self> {
        Ok(Self { padding: Some(attention.padding(inputs)?), ..Self::of(inputs)? })
    }

    /// From the shapes and lengths alone.
    pub fn of(inputs: &Inputs<Tensor<'_>>) -> Result<Self> {
        let from_end = |tensor: &Tensor<'_>, axis| tensor.shape().iter().rev().nth(axis).copied();
        let main =
            inputs.q.as_ref().or(inputs.scores.as_ref()).context("there is no `q` or `scores`")?;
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
            padding: None,
        })
    }

    /// With padding.
    pub fn total(&self) -> usize {
        self.sequences * self.heads * self.queries
    }

    /// How many queries of a sequence come before the padding at its end.
    pub fn length(&self, sequence: usize) -> usize {
        self.query_lengths.get(sequence).copied().unwrap_or(self.queries)
    }

    /// How many keys of a sequence come before its first real one.
    pub fn left_padding(&self, sequence: usize) -> usize {
        self.padding.as_ref().map_or(0, |padding| padding.left[sequence])
    }

    pub fn row(&self, sequence: usize, head: usize, query: usize) -> usize {
        (sequence * self.heads + head) * self.queries + query
    }

    pub fn sequence_of(&self, row: usize) -> usize {
        row / (self.heads * self.queries)
    }

    /// Only such rows count in a summary.
    pub fn sees_a_key(&self, row: usize) -> bool {
        match &self.padding {
            Some(padding) => padding.sees_a_key.as_slice().expect("row-major")[row],
            None => row % self.queries < self.length(self.sequence_of(row)),
        }
    }

    /// The rows of one head that see a key, in every sequence.
    pub fn of_head(&self, head: usize) -> impl Iterator<Item = usize> {
        let all = (0..self.sequences).flat_map(move |sequence| {
            self.row(sequence, head, 0)..self.row(sequence, head, self.queries)
        });
        all.filter(|&row| self.sees_a_key(row))
    }

    /// How many rows of all heads see a key.
    pub fn counted(&self) -> usize {
        (0..self.total()).filter(|&row| self.sees_a_key(row)).count()
    }

    /// A per-row or per-key result as `[B, H, N]`.
    pub fn at_rank_3(&self, result: ArrayViewD<'_, f32>) -> Result<Array3<f32>> {
        let last = result.shape().last().copied().unwrap_or(1);
        Ok(result.to_shape((self.sequences, self.heads, last)).map_err(Error::input)?.into_owned())
    }
}
