//! `--target-entropy`: a temperature for each row, solved before the run.

use crate::rows::Rows;
use crate::table::count;
use crate::terminal;
use anyhow::{Context, Result, ensure};
use attnscope::{Attention, Backend, Inputs, Output, Tensor};
use std::fmt;

#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
#[command(next_help_heading = "Attention")]
pub struct Target {
    /// Give each row the temperature at which its keys have H nats of entropy
    #[arg(long, value_name = "H", allow_hyphen_values = true, conflicts_with = "temperature")]
    target_entropy: Option<f32>,
}

/// How a search went. It prints as a sentence.
pub struct Solved {
    target: f32,
    rows: usize,
    unreached: usize,
}

impl Target {
    /// If there is a target, puts the temperatures that reach it into `inputs`.
    pub fn solve(
        &self,
        attention: &Attention,
        backend: &dyn Backend,
        inputs: &mut Inputs<Tensor<'static>>,
    ) -> Result<Option<Solved>> {
        let Some(target) = self.target_entropy else { return Ok(None) };
        ensure!(
            inputs.temperature.is_none(),
            "`temperature` is given twice, by --target-entropy and by a tensor: keep one"
        );
        ensure!(
            inputs.weights.is_none(),
            "--target-entropy needs q and k, or scores: given weights have no temperature"
        );
        let found = terminal::while_busy("solving for temperatures", || {
            attention.solve_temperature(backend, inputs, target)
        })
        .context("--target-entropy")?;
        inputs.temperature = Some(found.temperature.into());
        let rows = Rows::under(attention, inputs)?.counted();
        Ok(Some(Solved { target, rows, unreached: found.unreached }))
    }

    /// A run's results by name, with the temperatures if they were solved for.
    pub fn results<'a>(
        &self,
        inputs: &'a Inputs<Tensor<'_>>,
        output: &'a Output,
    ) -> Vec<(&'static str, Tensor<'a>)> {
        let solved = self.target_entropy.and(inputs.temperature.as_ref());
        self.asked_for(output).chain(solved.map(|tensor| ("temperature", tensor.view()))).collect()
    }

    /// A run's results, without the gradient of temperatures that the user did not give.
    pub fn asked_for<'a>(
        &self,
        output: &'a Output,
    ) -> impl Iterator<Item = (&'static str, Tensor<'a>)> {
        output.iter().filter(|(name, _)| self.target_entropy.is_none() || *name != "d_temperature")
    }
}

impl Solved {
    /// Counts the rows of both.
    pub fn and(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, unreached: self.unreached + other.unreached, ..self }
    }
}

impl fmt::Display for Solved {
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
