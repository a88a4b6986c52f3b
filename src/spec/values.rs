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
        Self::checked(Problem::new(&options.unsaved(), &inputs.map(Tensor::layout))?, inputs)
    }

    pub fn view(&self) -> Request<'_> {
        Request { problem: self.problem.clone(), inputs: self.inputs.map(Tensor::view) }
    }

    pub fn query_length(&self, sequence: usize) -> usize {
        length(&self.inputs.query_lengths, sequence).unwrap_or(self.problem.queries)
    }

    pub fn key_length(&self, sequence: usize) -> usize {
        length(&self.inputs.key_lengths, sequence).unwrap_or(self.problem.keys)
    }

    pub fn is_padding(&self, row: usize) -> bool {
        let Problem { heads, queries, .. } = self.problem;
        row % queries >= self.query_length(row / (heads * queries))
    }

    pub fn checked(problem: Problem, inputs: &'a Inputs<Tensor<'_>>) -> Result<Self> {
        for (name, tensor) in inputs.iter() {
            let floats = || tensor.without_repeats().to_f32();
            let lengths = |most: usize| {
                let fits = |len: i32| usize::try_from(len).is_ok_and(|len| len <= most);
                require(name, tensor.as_array()?, fits, &format!("a length from 0 to {most}"))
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
                "key_lengths" => lengths(problem.keys)?,
                "query_lengths" => lengths(problem.queries)?,
                _ => {}
            }
        }
        Ok(Self { problem, inputs: inputs.map(Tensor::view) })
    }
}

fn length(lengths: &Option<Tensor<'_>>, sequence: usize) -> Option<usize> {
    let lengths = lengths.as_ref()?.as_array::<i32>().expect("checked");
    Some(lengths[&[sequence][..lengths.ndim()]] as usize)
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
