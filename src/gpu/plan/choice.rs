//! Picks the kernel for a call: the forced one, the tuned one, or the device's usual one.

use crate::error::{Error, Result};
use crate::gpu::device::Gpu;
use crate::gpu::dispatch::Placed;
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::{Kernel, Launcher, one_of, preferences};
use crate::gpu::schedule::Task;
use crate::gpu::tensor::Outputs;
use crate::spec::{Attention, Inputs, Layout, PassedOver, Problem};

/// A kernel that can run a problem on a device.
#[derive(Clone, Debug)]
pub struct Choice {
    pub kernel: Kernel,
    pub launcher: Launcher,
    /// Whether a backward pass must ignore `saved`, since matrices made it and cannot go on.
    pub repeats_forward: bool,
    pub passed_over: Vec<PassedOver>,
}

impl Choice {
    pub fn task<'a>(
        &'a self,
        problem: &'a Problem,
        inputs: Inputs<Placed>,
        outputs: Outputs<Placed>,
    ) -> Task<'a> {
        let (launcher, repeats_forward) = (&self.launcher, self.repeats_forward);
        Task { problem, launcher, repeats_forward, inputs, outputs, mask_tiles: None }
    }
}

impl Gpu {
    /// Every kernel that this device offers. [`passed_over`](Self::passed_over) lists any that it
    /// turned out to run wrongly.
    pub fn kernels(&self) -> Vec<Kernel> {
        let hardware = self.offered_hardware();
        Kernel::all().filter(|kernel| kernel.is_offered(&hardware)).collect()
    }

    /// The kernels that can run this call on this device, the default first.
    pub fn kernels_for(
        &self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
    ) -> Result<Vec<Kernel>> {
        let problem = Problem::new(attention, &inputs.map(|tensor| tensor.as_ref().clone()))?;
        let mut able = Vec::new();
        for (kernel, _) in self.candidates(&self.offered_hardware(), &problem) {
            if self.objection(kernel, &problem)?.is_none() {
                able.push(kernel);
            }
        }
        Ok(able)
    }

    /// The same device, running only this kernel. A call that it cannot run is an error.
    #[must_use]
    pub fn with_kernel(&self, kernel: Kernel) -> Self {
        Self { forced: Some(kernel), ..self.clone() }
    }

    /// The same device, with no kernel on cooperative matrices (tensor cores).
    ///
    /// Setting `ATTNSCOPE_NO_MATRICES=1` does this for every `Gpu` of a process, and also keeps
    /// them from asking the driver for the feature.
    #[must_use]
    pub fn without_matrices(&self) -> Self {
        Self { allows_matrices: false, ..self.clone() }
    }

    pub(crate) fn offered_hardware(&self) -> Hardware {
        let mut hardware = self.shared.hardware.clone();
        hardware.matrices.retain(|_| self.allows_matrices);
        hardware
    }

    pub(crate) fn choose(&self, hardware: &Hardware, problem: &Problem) -> Result<Choice> {
        let mut choice = self.first_sound(hardware, problem)?;
        if !problem.runs_forward() && !choice.kernel.uses_matrices() {
            let forward = Problem { has_f32_operand: false, ..problem.clone() };
            choice.repeats_forward = self.first_sound(hardware, &forward)?.kernel.uses_matrices();
        }
        Ok(choice)
    }

    fn first_sound(&self, hardware: &Hardware, problem: &Problem) -> Result<Choice> {
        let mut passed_over = Vec::new();
        let choice = |kernel, launcher, passed_over| Choice {
            kernel,
            launcher,
            repeats_forward: false,
            passed_over,
        };
        if let Some(kernel) = self.forced {
            let Some(launcher) = kernel.launcher(hardware, problem) else {
                let able = self.candidates(hardware, problem).map(|(kernel, _)| kernel);
                let expected = format!("{} for this call", one_of(able));
                return Err(Error::argument("kernel", kernel, expected));
            };
            return match self.objection(kernel, problem)? {
                Some(PassedOver { name, reason }) => {
                    Err(Error::device(format!("{name}: {reason}")))
                }
                None => Ok(choice(kernel, launcher, passed_over)),
            };
        }
        if problem.head_dim > 0 && problem.dtype.size() == 2 {
            passed_over.extend(self.unusable_matrices());
        }
        for (kernel, launcher) in self.candidates(hardware, problem) {
            match self.objection(kernel, problem)? {
                Some(failure) => passed_over.push(failure),
                None => return Ok(choice(kernel, launcher, passed_over)),
            }
        }
        unreachable!("a portable kernel runs any problem")
    }

    /// Best first. A tuned kernel takes the place of the same one at its default tile.
    fn candidates(
        &self,
        hardware: &Hardware,
        problem: &Problem,
    ) -> impl Iterator<Item = (Kernel, Launcher)> {
        let tuned = self.tuning.as_ref().and_then(|tuning| tuning.kernel_for(problem));
        let tuned = tuned.filter(|kernel| kernel.launcher(hardware, problem).is_some());
        let others = preferences(hardware, problem)
            .filter(move |&kernel| tuned.map(Kernel::with_default_tile) != Some(kernel));
        let with_launcher = |kernel: Kernel| Some((kernel, kernel.launcher(hardware, problem)?));
        tuned.into_iter().chain(others).filter_map(with_launcher)
    }
}
