//! Where each row of a result belongs, whatever the input's rank.

use super::{Context, Error, Result};
use crate::ndarray::{Array3, ArrayViewD};
use crate::{Attention, Inputs, Tensor};
use std::ops::Range;

/// Packed sequences count as one, since their rows lie along one axis.
#[derive(Clone)]
pub struct Rows {
    pub sequences: usize,
    pub heads: usize,
    pub queries: usize,
    /// The columns of a per-key result.
    pub keys: usize,
    /// Empty if no query is padding.
    query_lengths: Vec<usize>,
    /// Empty unless the keys are packed.
    key_starts: Vec<usize>,
    /// Empty if no key is.
    left_padding: Vec<usize>,
    /// For each row. Without it only the lengths make padding.
    sees_a_key: Option<Vec<bool>>,
}

impl Rows {
    /// For attention or a softmax, with the padding that its masks make.
    pub fn under(attention: &Attention, inputs: &Inputs<Tensor<'_>>) -> Result<Self> {
        let padding = attention.padding(inputs)?;
        Ok(Self { left_padding: padding.left, ..Self::of(inputs)?.seeing(padding.sees_a_key) })
    }

    /// From the shapes and lengths alone.
    pub fn of(inputs: &Inputs<Tensor<'_>>) -> Result<Self> {
        let from_end = |tensor: &Tensor<'_>, axis| tensor.shape().iter().rev().nth(axis).copied();
        let main =
            inputs.q.as_ref().or(inputs.scores.as_ref()).context("there is no `q` or `scores`")?;
        let counts = |list: Option<&Tensor<'_>>| -> Result<Vec<usize>> {
            let list = list.map(Tensor::as_array::<i32>).transpose()?;
            Ok(list.iter().flatten().map(|&count| count as usize).collect())
        };
        let keys = inputs.k.as_ref().map_or(from_end(main, 0), |k| from_end(k, 1)).unwrap_or(1);
        let (pages, key_starts) = match &inputs.page_table {
            Some(table) => (from_end(table, 0).unwrap_or(1), None),
            None => (1, inputs.key_starts.as_ref().or(inputs.query_starts.as_ref())),
        };
        let is_packed = inputs.query_starts.is_some();
        Ok(Self {
            sequences: main.shape().iter().rev().skip(3).product(),
            heads: from_end(main, 2).unwrap_or(1),
            queries: from_end(main, 1).unwrap_or(1),
            keys: keys.saturating_mul(pages),
            query_lengths: counts(inputs.query_lengths.as_ref().filter(|_| !is_packed))?,
            key_starts: counts(key_starts)?,
            left_padding: Vec::new(),
            sees_a_key: None,
        })
    }

    /// Says of each row whether it sees a key.
    pub fn seeing(self, sees_a_key: impl IntoIterator<Item = bool>) -> Self {
        Self { sees_a_key: Some(sees_a_key.into_iter().collect()), ..self }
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
        self.left_padding.get(sequence).copied().unwrap_or(0)
    }

    /// Where each sequence's real keys lie in a per-key result of so many sequences: at which index
    /// of its first axis, and in which columns.
    pub fn real_keys(&self, sequences: usize) -> Vec<(usize, Range<usize>)> {
        if self.key_starts.is_empty() {
            return (0..sequences).map(|at| (at, self.left_padding(at)..self.keys)).collect();
        }
        self.key_starts.windows(2).map(|starts| (0, starts[0]..starts[1])).collect()
    }

    pub fn row(&self, sequence: usize, head: usize, query: usize) -> usize {
        (sequence * self.heads + head) * self.queries + query
    }

    pub fn sequence_of(&self, row: usize) -> usize {
        row / (self.heads * self.queries)
    }

    /// Only such rows count in a summary.
    pub fn sees_a_key(&self, row: usize) -> bool {
        match &self.sees_a_key {
            Some(rows) => rows[row],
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
        // Packed queries over pages have one sequence of rows, and several of keys.
        let sequences = result.shape().iter().rev().skip(2).product();
        Ok(result.to_shape((sequences, self.heads, last)).map_err(Error::input)?.into_owned())
    }
}
