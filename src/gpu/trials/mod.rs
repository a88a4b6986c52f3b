//! Lets a device use an optional feature only after it has answered a known problem with it.

mod problems;

use super::Gpu;
use super::kernels::{Hardware, Kernel, has_few_rows};
use super::ledger::lost_job;
use super::outputs::Goal;
use crate::spec::{Operation, Problem};
use crate::{DType, Error, Expected, PassedOver, Result, Stats};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use wgpu::Features;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trial {
    /// One that changes how the portable kernels read or sum.
    Feature(Features),
    Matrices(Kernel, DType, Pass),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    Forward,
    /// The forward pass in its lowest tile, where some subgroups have no strip.
    FewRows,
    PerKey,
    Backward,
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Feature(feature) => f.write_str(&names(*feature)),
            Self::Matrices(kernel, dtype, Pass::Forward) => write!(f, "{kernel} in {dtype}"),
            Self::Matrices(kernel, dtype, Pass::FewRows) => {
                write!(f, "{kernel} in {dtype} on few rows")
            }
            Self::Matrices(kernel, dtype, Pass::PerKey) => {
                write!(f, "{kernel} in {dtype} with per-key statistics")
            }
            Self::Matrices(kernel, dtype, Pass::Backward) => {
                write!(f, "{kernel} in {dtype} with gradients")
            }
        }
    }
}

fn names(features: Features) -> String {
    features.iter_names().map(|(name, _)| name.to_lowercase()).collect::<Vec<_>>().join(", ")
}

/// The outcome of each trial so far: why it failed, if it did.
#[derive(Default)]
pub struct Trials {
    outcomes: Mutex<Vec<(Trial, Option<PassedOver>)>>,
    /// Held throughout a trial, so that threads which need the same one wait for it.
    running: Mutex<()>,
    /// On the `Gpu` that runs trials, which must try what it is given.
    pub are_waived: bool,
}

impl Trials {
    pub fn waived() -> Self {
        Self { are_waived: true, ..Self::default() }
    }

    fn outcomes(&self) -> MutexGuard<'_, Vec<(Trial, Option<PassedOver>)>> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn outcome(&self, trial: Trial) -> Option<Option<PassedOver>> {
        let outcomes = self.outcomes();
        outcomes.iter().find(|(known, _)| *known == trial).map(|(_, outcome)| outcome.clone())
    }
}

/// Whether a trial's subject may be used.
pub enum Verdict {
    Passed,
    Failed(PassedOver),
    /// In a browser, on a device that was not opened with an `_async` call.
    NotTried,
}

impl Gpu {
    /// Tries the device's optional features, and its matrix kernels in their main type, as a first
    /// call would. Returns all that has been passed over on this device so far.
    #[cfg(not(target_family = "wasm"))]
    pub fn check_kernels(&self) -> Result<Vec<PassedOver>> {
        pollster::block_on(self.try_features())?;
        for kernel in self.kernels().into_iter().filter(|kernel| kernel.uses_matrices()) {
            self.verdict(Trial::Matrices(kernel, DType::F16, Pass::Forward))?;
        }
        Ok(self.passed_over())
    }

    /// What has been passed over on this device so far. It runs nothing.
    pub fn passed_over(&self) -> Vec<PassedOver> {
        let outcomes = self.shared.trials.outcomes();
        let failed = outcomes.iter().filter_map(|(_, failure)| failure.clone());
        self.unusable_matrices().into_iter().chain(failed).collect()
    }

    pub(super) fn unusable_matrices(&self) -> Option<PassedOver> {
        let missing = super::matrices::missing_features(self.info(), self.device().features())?;
        let reason = format!("the device was opened without {}", names(missing));
        self.allows_matrices.then(|| PassedOver { name: "cooperative matrices".into(), reason })
    }

    pub(super) async fn try_features(&self) -> Result<()> {
        for feature in self.shared.hardware.optional_features().iter() {
            if self.shared.trials.outcome(Trial::Feature(feature)).is_none() {
                self.run_trial(Trial::Feature(feature)).await?;
            }
        }
        Ok(())
    }

    /// The device with only those optional features that the calls can use and that passed.
    pub(super) fn proven_hardware<'a>(
        &self,
        problems: impl IntoIterator<Item = &'a Problem>,
        goal: &Goal,
        passed_over: &mut Vec<PassedOver>,
    ) -> Result<Hardware> {
        let mut useful = Features::SHADER_INT64;
        for problem in problems {
            if problem.dtype == DType::F16 {
                useful |= Features::SHADER_F16;
            }
            let runs_softmax = problem.operation != Operation::Attention
                || problem.stats().contains(Stats::WEIGHTS)
                || matches!(goal, Goal::Measure(..));
            if runs_softmax {
                useful |= Features::SUBGROUP;
            }
        }
        let mut hardware = self.offered_hardware();
        hardware.features = Features::empty();
        for feature in (self.shared.hardware.optional_features() & useful).iter() {
            match self.verdict(Trial::Feature(feature))? {
                Verdict::Passed => hardware.features |= feature,
                Verdict::Failed(failure) => passed_over.push(failure),
                Verdict::NotTried => {}
            }
        }
        Ok(hardware)
    }

    /// Why a kernel must not run this problem, if it must not.
    pub(super) fn objection(
        &self,
        kernel: Kernel,
        problem: &Problem,
    ) -> Result<Option<PassedOver>> {
        // bf16 runs on the same matrices as f16.
        let element = if problem.dtype == DType::F32 { DType::F32 } else { DType::F16 };
        let passes = [
            (if has_few_rows(problem) { Pass::FewRows } else { Pass::Forward }, true),
            (Pass::PerKey, !problem.stats().per_key().is_empty()),
            (Pass::Backward, problem.needs_gradients()),
        ];
        for (pass, _) in passes.into_iter().filter(|&(_, runs)| runs && kernel.uses_matrices()) {
            let trial = Trial::Matrices(kernel.with_default_tile(), element, pass);
            if let Verdict::Failed(failure) = self.verdict(trial)? {
                return Ok(Some(failure));
            }
        }
        Ok(None)
    }

    fn verdict(&self, trial: Trial) -> Result<Verdict> {
        let trials = &self.shared.trials;
        if trials.are_waived {
            return Ok(Verdict::Passed);
        }
        if trials.outcome(trial).is_none() && !cfg!(target_family = "wasm") {
            let _alone = trials.running.lock().unwrap_or_else(PoisonError::into_inner);
            if trials.outcome(trial).is_none() {
                pollster::block_on(self.run_trial(trial))?;
            }
        }
        Ok(match trials.outcome(trial) {
            Some(None) => Verdict::Passed,
            Some(Some(failure)) => Verdict::Failed(failure),
            None => Verdict::NotTried,
        })
    }

    /// A lack of memory or a lost job says nothing about the kernel, so it is an error and not an outcome.
    async fn run_trial(&self, trial: Trial) -> Result<()> {
        let features = match trial {
            Trial::Feature(feature) => feature,
            Trial::Matrices(..) => Features::empty(),
        };
        let (kernel, attention, inputs) = problems::of(trial, self.is_software())?;
        let gpu = self.on_trial(features).with_kernel(kernel);
        let reason = match attention.run_async(&gpu, &inputs).await {
            Ok(output) => {
                let validation = Expected::strict(&attention, &inputs)?.check(output.iter())?;
                let wrong = validation.checks().iter().find(|check| !check.passed());
                wrong.map(|check| format!("it got a known problem wrong ({check})"))
            }
            Err(error @ Error::OutOfMemory { .. }) => return Err(error),
            Err(error) if error == lost_job() => return Err(error),
            Err(error) => Some(error.to_string()),
        };
        let failure = reason.map(|reason| PassedOver { name: trial.to_string(), reason });
        self.shared.trials.outcomes().push((trial, failure));
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests;
