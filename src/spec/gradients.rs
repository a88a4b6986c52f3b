//! Which gradients a call gives, and the checks on those that it takes.

use super::problem::{require_broadcast, require_float};
use super::{DType, Inputs, Layout, Operation, Problem, record};
use crate::error::{Error, Result};

/// The tensors that ask for gradients.
const INCOMING: [&str; 4] = ["d_out", "d_weights", "d_entropy", "d_lse"];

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
