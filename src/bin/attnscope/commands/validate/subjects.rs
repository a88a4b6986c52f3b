//! What `validate` checks: the kernels of an adapter, the CPU's SIMD levels, or both.

use crate::backend::{BackendFlags, Choice, describe_adapter, describe_cpu};
use anyhow::{Result, bail};
use attnscope::{Backend, Gpu, Kernel, PassedOver, SimdLevel};

pub struct Subjects {
    gpu: Option<Gpu>,
    /// The one kernel to check, if not all.
    pub only: Option<Kernel>,
    levels: Vec<SimdLevel>,
}

/// One kernel or one level.
pub struct Subject {
    pub name: String,
    pub backend: Box<dyn Backend>,
}

impl Subjects {
    pub fn new(flags: &BackendFlags) -> Result<Self> {
        let (gpu, levels) = match flags.choice(None)? {
            Choice::Auto => (flags.open_if_any()?, flags.levels()),
            Choice::Gpu => (Some(flags.open()?), Vec::new()),
            Choice::Cpu => (None, flags.levels()),
            Choice::Reference => bail!(
                "`validate` compares with the reference, so it cannot go with --backend reference"
            ),
        };
        Ok(Self { gpu, only: flags.kernel, levels })
    }

    /// For work that prepares the inputs.
    pub fn first(&self) -> &dyn Backend {
        match &self.gpu {
            Some(gpu) => gpu,
            None => &self.levels[0],
        }
    }

    /// The kernels that `choose` picks, and then the levels, which can all run any call.
    pub fn list(&self, choose: impl FnOnce(&Gpu) -> Result<Vec<Kernel>>) -> Result<Vec<Subject>> {
        let mut all = Vec::new();
        if let Some(gpu) = &self.gpu {
            all.extend(choose(gpu)?.into_iter().map(|kernel| Subject {
                name: kernel.to_string(),
                backend: Box::new(gpu.with_kernel(kernel)),
            }));
        }
        let on_cpu =
            |&level: &SimdLevel| Subject { name: level.to_string(), backend: Box::new(level) };
        all.extend(self.levels.iter().map(on_cpu));
        Ok(all)
    }

    /// What failed a known problem, and so ran none of the cases.
    pub fn passed_over(&self) -> Vec<PassedOver> {
        self.gpu.as_ref().map(Gpu::passed_over).unwrap_or_default()
    }

    /// A line for each backend.
    pub fn heading(&self) -> String {
        let levels: Vec<_> = self.levels.iter().map(ToString::to_string).collect();
        let gpu = self.gpu.as_ref().map(|gpu| ("gpu", describe_adapter(gpu)));
        let cpu = (!levels.is_empty())
            .then(|| ("cpu", format!("{} [{}]", describe_cpu(), levels.join(", "))));
        let line = |(name, place)| format!("backend {name} against the reference, on {place}");
        gpu.into_iter().chain(cpu).map(line).collect::<Vec<_>>().join("\n")
    }
}
