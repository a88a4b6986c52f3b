//! A temperature for each row, solved before a call.

use super::text::count;
use super::{Context, Result, Rows, ensure};
use crate::{Attention, Backend, Inputs, Tensor};
use std::fmt;

/// How a search for the temperatures that give each row one entropy went. It prints as a sentence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TargetEntropy {
    /// The entropy that was asked for, in nats.
    pub target: f32,
    /// How many rows see a key.
    pub rows: usize,
    /// How many of those cannot reach the target, and got the nearest temperature.
    pub unreached: usize,
}

impl TargetEntropy {
    /// Runs [`Attention::solve_temperature`], and puts the temperatures into `inputs`.
    pub fn solve(
        target: f32,
        attention: &Attention,
        backend: &dyn Backend,
        inputs: &mut Inputs<Tensor<'_>>,
    ) -> Result<Self> {
        ensure!(
            inputs.temperature.is_none(),
            "`temperature` is given twice, by --target-entropy and by a tensor: keep one"
        );
        ensure!(
            inputs.weights.is_none(),
            "--target-entropy needs q and k, or scores: given weights have no temperature"
        );
        let found =
            attention.solve_temperature(backend, inputs, target).context("--target-entropy")?;
        inputs.temperature = Some(found.temperature.into());
        let rows = Rows::under(attention, inputs)?.counted();
        Ok(Self { target, rows, unreached: found.unreached })
    }
}

impl fmt::Display for TargetEntropy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { target, rows, unreached } = *self;
        write!(
            f,
            "{unreached} of {} could not reach entropy {target}",
            count(rows, "row", "rows")
        )?;
        f.write_str(if unreached == 0 { "." } else { ", and got the nearest temperature." })
    }
}
