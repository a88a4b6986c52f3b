//! A backend that a user chose at run time.

use super::text::{describe_adapter, describe_cpu};
use crate::{Backend, Gpu, Output, Reference, SimdLevel};

/// One of the backends. Unlike a `dyn Backend`, it can say what hardware it is.
pub enum AnyBackend {
    /// The WGSL kernels, on this adapter.
    Gpu(Gpu),
    /// The CPU backend, at this SIMD level.
    Cpu(SimdLevel),
    /// The f64 reference.
    Reference,
}

impl AnyBackend {
    /// The CPU backend at its fastest SIMD level.
    pub fn cpu() -> Self {
        Self::Cpu(crate::Cpu::levels()[0])
    }

    /// What calls take.
    pub fn as_dyn(&self) -> &dyn Backend {
        match self {
            Self::Gpu(gpu) => gpu,
            Self::Cpu(level) => level,
            Self::Reference => &Reference,
        }
    }

    /// The GPU, if it is one.
    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            _ => None,
        }
    }

    /// A line that says what computed `outputs`, and one for anything that was passed over.
    pub fn describe<'a>(&self, outputs: impl IntoIterator<Item = &'a Output>) -> String {
        let outputs = Vec::from_iter(outputs);
        let mut kernels: Vec<_> = outputs.iter().map(|output| output.kernel()).collect();
        kernels.dedup();
        let (backend, hardware) = match self {
            Self::Gpu(gpu) => ("gpu", describe_adapter(gpu)),
            Self::Cpu(_) => ("cpu", describe_cpu()),
            Self::Reference => ("reference", "the CPU".into()),
        };
        let kernels = kernels.join(" then ");
        let mut lines = vec![format!("backend {backend}, kernel {kernels}, on {hardware}")];
        for line in outputs.into_iter().flat_map(Output::passed_over).map(ToString::to_string) {
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        lines.join("\n")
    }
}
