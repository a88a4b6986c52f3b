//! Lets a device use an optional feature only after it has answered a known problem with it.

mod problems;

use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, MatrixPass, Trial, feature_names, lost_job, matrices};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Kernel;
use crate::gpu::kernels::common::has_few_rows;
use crate::gpu::tensor::OutputKind;
use crate::spec::{DType, Operation, PassedOver, Problem, Stats};
use crate::validate::Expected;
use std::sync::PoisonError;
use wgpu::Features;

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
            self.verdict(Trial::Matrices(kernel, DType::F16, MatrixPass::Forward))?;
        }
        Ok(self.passed_over())
    }

    /// What has been passed over on this device so far. It runs nothing.
    pub fn passed_over(&self) -> Vec<PassedOver> {
        let outcomes = self.shared.trials.outcomes();
        let failed = outcomes.iter().filter_map(|(_, failure)| failure.clone());
        self.unusable_matrices().into_iter().chain(failed).collect()
    }

    pub(crate) fn unusable_matrices(&self) -> Option<PassedOver> {
        let missing = matrices::missing_features(self.info(), self.device().features())?;
        let reason = format!("the device was opened without {}", feature_names(missing));
        self.allows_matrices.then(|| PassedOver { name: "cooperative matrices".into(), reason })
    }

    pub(crate) async fn try_features(&self) -> Result<()> {
        for feature in self.shared.hardware.optional_features().iter() {
            if self.shared.trials.outcome(Trial::Feature(feature)).is_none() {
                self.run_trial(Trial::Feature(feature)).await?;
            }
        }
        Ok(())
    }

    /// The device with only those optional features that the calls can use and that passed.
    pub(crate) fn proven_hardware<'a>(
        &self,
        problems: impl IntoIterator<Item = &'a Problem>,
        kind: &OutputKind,
        passed_over: &mut Vec<PassedOver>,
    ) -> Result<Hardware> {
        let mut useful = Features::SHADER_INT64;
        for problem in problems {
            if problem.dtype == DType::F16 || problem.kv_dtypes.contains(&DType::F16) {
                useful |= Features::SHADER_F16;
            }
            let runs_softmax = problem.operation != Operation::Attention
                || problem.stats().contains(Stats::WEIGHTS)
                || matches!(kind, OutputKind::Measure(..));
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
    pub(crate) fn objection(
        &self,
        kernel: Kernel,
        problem: &Problem,
    ) -> Result<Option<PassedOver>> {
        // bf16 runs on the same matrices as f16.
        let element = if problem.dtype == DType::F32 { DType::F32 } else { DType::F16 };
        let passes = [
            (if has_few_rows(problem) { MatrixPass::FewRows } else { MatrixPass::Forward }, true),
            (MatrixPass::PerKey, !problem.stats().per_key().is_empty()),
            (MatrixPass::Backward, problem.needs_gradients()),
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
