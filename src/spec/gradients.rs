//! Which gradients a call gives, and the checks on those that it takes.

use super::problem::{require_broadcast, require_float};
use super::{DType, Inputs, Layout, Operation, Problem, record};
use crate::error::{Error, Result};
use crate::functions::{TABLE_NAMES, TABLES};
use std::{fmt, str::FromStr};

/// The tensors that ask for gradients.
const INCOMING: [&str; 4] = ["d_out", "d_weights", "d_entropy", "d_lse"];

bitflags::bitflags! {
    /// The gradients that a backward pass gives only if it is [asked to](crate::Attention::gradients).
    /// Join them with `|`, or parse `"bias,alibi"`.
    ///
    /// Each is f32, in the shape of its tensor, and is summed over all the pairs that share an element.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Gradients: u8 {
        /// `d_bias`.
        const BIAS = 1;
        /// `d_alibi`.
        const ALIBI = 2;
        /// `d_table_0`, through the score function.
        const TABLE_0 = 4;
        /// `d_table_1`.
        const TABLE_1 = 8;
        /// `d_table_2`.
        const TABLE_2 = 16;
        /// `d_table_3`.
        const TABLE_3 = 32;
    }
}

/// A tensor whose gradient is a sum over pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PairTensor {
    Bias,
    Alibi,
    Table(usize),
}

impl PairTensor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bias => "bias",
            Self::Alibi => "alibi",
            Self::Table(table) => TABLE_NAMES[table],
        }
    }

    pub fn gradient_name(self) -> &'static str {
        const OF_TABLES: [&str; TABLES] = ["d_table_0", "d_table_1", "d_table_2", "d_table_3"];
        match self {
            Self::Bias => "d_bias",
            Self::Alibi => "d_alibi",
            Self::Table(table) => OF_TABLES[table],
        }
    }
}

impl Gradients {
    pub(crate) fn tensors(self) -> impl Iterator<Item = PairTensor> {
        let all = [PairTensor::Bias, PairTensor::Alibi].into_iter();
        let all = all.chain((0..TABLES).map(PairTensor::Table)).zip(Self::all());
        all.filter_map(move |(tensor, flag)| self.contains(flag).then_some(tensor))
    }
}

impl fmt::Display for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.tensors().map(PairTensor::name).collect::<Vec<_>>().join(",");
        f.pad(if names.is_empty() { "none" } else { &names })
    }
}

impl FromStr for Gradients {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        if list.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::empty());
        }
        let parse = |word: &str| {
            Self::from_name(&word.trim().replace('-', "_").to_uppercase()).ok_or_else(|| {
                let expected = format!("`none`, or names from {}", Self::all());
                Error::argument("gradients", format!("{word:?}"), expected)
            })
        };
        list.split(',').map(parse).collect()
    }
}

/// The backward pass of a call.
#[derive(Clone, Debug, PartialEq)]
pub struct Backward {
    /// The gradients that it gives, in order.
    pub gradients: Vec<(&'static str, Layout)>,
    /// Whether an earlier call ran the forward pass, and left `saved`.
    pub is_alone: bool,
}

impl Backward {
    /// None if no gradient comes in.
    pub(super) fn of(problem: &Problem, inputs: &Inputs<Layout>) -> Result<Option<Self>> {
        let rows = [&problem.batch_shape[..], &[problem.heads, problem.queries]].concat();
        for (name, tensor) in inputs.iter().filter(|(name, _)| INCOMING.contains(name)) {
            require_float(name, tensor)?;
            let (result, columns) = match (name, problem.operation) {
                ("d_out", Operation::Softmax) => {
                    return Err(Error::argument(name, tensor, "`d_weights` beside `scores`"));
                }
                ("d_weights", Operation::Attention) => {
                    return Err(Error::argument(name, tensor, "none: it goes with `scores`"));
                }
                ("d_out", _) if inputs.v.is_none() => {
                    return Err(Error::argument(name, tensor, "none, since there is no `v`"));
                }
                ("d_out", _) => ("out", problem.value_dim),
                ("d_weights", _) => ("weights", problem.keys),
                _ => {
                    require_broadcast(name, tensor, "[B, H, Nq]", &rows)?;
                    continue;
                }
            };
            let shape = problem.result_shape(columns);
            if tensor.shape() != shape {
                let expected = format!("the shape of `{result}`, {shape:?}");
                return Err(Error::argument(name, tensor, expected));
            }
        }

        if inputs.incoming_gradient().is_none() {
            return match &inputs.saved {
                Some(saved) => {
                    let expected = format!("it beside one of {}", INCOMING.join(", "));
                    Err(Error::argument("saved", saved, expected))
                }
                None => Ok(None),
            };
        }
        if inputs.saved.is_some() {
            Layout::require_like("saved", inputs.saved.as_ref(), Some(&problem.record_layout()))?;
        }
        let gradient = |(name, tensor): (&str, &Layout)| {
            let (name, dtype) = match name {
                "q" => ("d_q", tensor.dtype()),
                "k" => ("d_k", tensor.dtype()),
                "v" => ("d_v", tensor.dtype()),
                "scores" => ("d_scores", DType::F32),
                "temperature" => ("d_temperature", DType::F32),
                "sink" => ("d_sink", DType::F32),
                _ => return None,
            };
            Some((name, Layout::new(dtype, tensor.shape())))
        };
        let mut gradients: Vec<_> = inputs.iter().filter_map(gradient).collect();
        gradients.sort_by_key(|(name, _)| *name == "d_temperature");
        for asked in problem.options.gradients.tensors() {
            let (name, expected) = (asked.name(), "a tensor, since its gradient is asked for");
            let tensor = inputs.get(name).ok_or_else(|| Error::argument(name, "none", expected))?;
            require_float(name, tensor)?;
            gradients.push((asked.gradient_name(), Layout::new(DType::F32, tensor.shape())));
        }
        for (name, layout) in &gradients {
            let bytes = layout.bytes().saturating_mul(4);
            Error::check_limit(name, bytes, "addressable_bytes", isize::MAX as u64)?;
        }
        Ok(Some(Self { gradients, is_alone: inputs.saved.is_some() }))
    }
}

impl Problem {
    pub fn gradient(&self, name: &str) -> Option<&Layout> {
        let gradients = &self.backward.as_ref()?.gradients;
        gradients.iter().find_map(|(known, layout)| (*known == name).then_some(layout))
    }

    /// Those whose gradients this call gives.
    pub fn pair_tensors(&self) -> impl Iterator<Item = (PairTensor, &Layout)> {
        let asked = self.options.gradients.tensors();
        asked.filter_map(|tensor| Some((tensor, self.gradient(tensor.gradient_name())?)))
    }

    pub fn runs_forward(&self) -> bool {
        self.backward.as_ref().is_none_or(|backward| !backward.is_alone)
    }

    /// Whether this call or a later one runs the backward pass.
    pub fn needs_gradients(&self) -> bool {
        self.backward.is_some() || self.options.saves
    }

    /// Whether a later pass makes the weights again, and so must get the very same logits.
    pub fn has_second_pass(&self) -> bool {
        self.needs_gradients() || !self.stats().per_key().is_empty()
    }

    /// Of each row's record: a partial result, or what a forward pass saves.
    pub fn record_layout(&self) -> Layout {
        Layout::new(DType::F32, &self.result_shape(record::WORDS + self.value_dim))
    }
}

impl<T> Inputs<T> {
    pub(super) fn incoming_gradient(&self) -> Option<(&'static str, &T)> {
        self.iter().find(|(name, _)| INCOMING.contains(name))
    }

    /// With only what decides the weights.
    pub(crate) fn for_weights(self) -> Self {
        let forward = Self { d_out: None, d_weights: None, d_entropy: None, d_lse: None, ..self };
        Self { v: None, v_scale: None, ..forward }
    }
}
