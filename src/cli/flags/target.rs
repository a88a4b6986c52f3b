//! `--target-entropy`: a temperature for each row, solved before the run.

use crate::cli::terminal;
use crate::front_end::TargetEntropy;
use crate::{Attention, Backend, Inputs, Output, Tensor};
use anyhow::Result;

#[derive(clap::Args)]
#[command(next_help_heading = "Attention")]
pub struct TargetFlag {
    /// Give each row the temperature, from 1e-4 to 1e4, at which its keys have H nats of entropy, to
    /// within 1e-3. A row that cannot reach H gets the nearest temperature. It cannot go with
    /// --temperature or a `temperature` tensor
    #[arg(long, value_name = "H", allow_hyphen_values = true, conflicts_with = "temperature")]
    pub target_entropy: Option<f32>,
}

impl TargetFlag {
    /// If there is a target, puts the temperatures that reach it into `inputs`.
    pub fn solve(
        &self,
        attention: &Attention,
        backend: &dyn Backend,
        inputs: &mut Inputs<Tensor<'static>>,
    ) -> Result<Option<TargetEntropy>> {
        let Some(target) = self.target_entropy else { return Ok(None) };
        let solve = || TargetEntropy::solve(target, attention, backend, inputs);
        Ok(Some(terminal::while_busy("solving for temperatures", solve)?))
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
