//! Checks on the values of the small host tensors.

use super::attention::{POSITIVE, is_positive};
use super::{Attention, Inputs, Problem, Tensor};
use crate::error::{Error, Result};
use ndarray::{ArrayViewD, Dimension};
use std::fmt::Display;

/// A call on host tensors that passed every check.
pub struct Request<'a> {
    pub problem: Problem,
    pub inputs: Inputs<Tensor<'a>>,
}

impl<'a> Request<'a> {
    pub fn new(options: &Attention, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        let problem = Problem::new(&options.unsaved(), &inputs.map(Tensor::layout))?;
        Self::checked(problem, inputs)?.with_mask_tiles()
    }

    pub fn view(&self) -> Request<'_> {
        Request { problem: self.problem.clone(), inputs: self.inputs.map(Tensor::view) }
    }

    pub fn query_length(&self, sequence: usize) -> usize {
        integer(&self.inputs.query_lengths, sequence).unwrap_or(self.query_rows(sequence).len())
    }

    pub fn key_length(&self, sequence: usize) -> usize {
        integer(&self.inputs.key_lengths, sequence).unwrap_or(self.key_rows(sequence).len())
    }

    /// A row counts over batch, heads and queries.
    pub fn is_padding(&self, row: usize) -> bool {
        let Problem { heads, queries, packing, .. } = self.problem;
        let query = row % queries;
        let sequence = match packing {
            Some(_) => self.sequence_of(query),
            None => Some(row / (heads * queries)),
        };
        sequence.is_none_or(|at| query - self.query_rows(at).start >= self.query_length(at))
    }

    pub fn checked(problem: Problem, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        for (name, tensor) in inputs.iter() {
            let floats = || tensor.without_repeats().to_f32();
            let up_to = |what: &str, most: usize| {
                let fits = |len: i32| usize::try_from(len).is_ok_and(|len| len <= most);
                require(name, tensor.as_array()?, fits, &format!("{what} from 0 to {most}"))
            };
            match name {
                "temperature" => require(name, floats().view(), is_positive, POSITIVE)?,
                "alibi" => require(name, floats().view(), f32::is_finite, "a finite slope")?,
                "sink" => {
                    require(name, floats().view(), |x| x < f32::INFINITY, "a finite logit or -inf")?
                }
                "saved" => {
                    let expected = "none on the host: it goes from one `Plan` to another";
                    return Err(Error::argument(name, tensor.layout(), expected));
                }
                "key_lengths" => up_to("a length", problem.shard_keys().1)?,
                "positions" => up_to("a position", problem.queries.saturating_sub(1))?,
                "query_lengths" => up_to("a length", problem.queries)?,
                _ => {}
            }
        }
        let mut request = Self { problem, inputs: inputs.map(Tensor::view) };
        request.check_starts()?;
        request.check_page_table()?;
        Ok(request)
    }
}

/// An element of a list of lengths or starts.
#[inline]
pub(super) fn integer(list: &Option<Tensor<'_>>, index: usize) -> Option<usize> {
    // Apart, so that a call without the list pays only for a test.
    fn element(list: &Tensor<'_>, index: usize) -> usize {
        let list = list.as_array::<i32>().expect("checked");
        list[&[index][..list.ndim()]] as usize
    }
    Some(element(list.as_ref()?, index))
}

fn require<T: Copy + Display>(
    name: &'static str,
    values: ArrayViewD<'_, T>,
    is_valid: impl Fn(T) -> bool,
    expected: &str,
) -> Result<()> {
    match values.indexed_iter().find(|&(_, &value)| !is_valid(value)) {
        Some((at, value)) => {
            Err(Error::argument(name, format!("{value} at {:?}", at.slice()), expected))
        }
        None => Ok(()),
    }
}
