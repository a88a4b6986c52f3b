//! The kernels, what each can run, and which one a device gets.

pub(super) mod merge;
mod rows;
pub(super) mod softmax;

use super::Gpu;
use super::shader::{Constants, Source};
use crate::spec::{Operation, Problem};
use crate::{Attention, Error, Inputs, Layout, Result};
use std::{fmt, str::FromStr};

/// What decides the choice of kernels on a device.
#[derive(Clone, Debug)]
pub struct Hardware {
    pub is_software: bool,
    pub limits: wgpu::Limits,
}

impl Hardware {
    pub fn new(device: &wgpu::Device, is_software: bool) -> Result<Self> {
        let limits = device.limits();
        macro_rules! require {
            ($($limit:ident >= $needed:expr),*) => {$(
                Error::check_limit("attnscope", $needed, stringify!($limit), limits.$limit.into())?;
            )*};
        }
        require!(
            max_storage_buffers_per_shader_stage >= 8,
            max_compute_workgroup_storage_size >= 16_352,
            max_compute_invocations_per_workgroup >= 256,
            max_compute_workgroup_size_x >= 256,
            max_compute_workgroups_per_dimension >= 65_535,
            max_storage_buffer_binding_size >= 1024
        );
        Ok(Self { is_software, limits })
    }

    /// Bindings start at multiples of this.
    pub fn alignment(&self) -> u64 {
        u64::from(self.limits.min_storage_buffer_offset_alignment).max(16)
    }

    /// The largest binding. Past 2 GiB a shader's indices could overflow.
    pub fn binding_bytes(&self) -> u64 {
        self.limits.max_storage_buffer_binding_size.min(self.limits.max_buffer_size).min(1 << 31)
            / 4
            * 4
    }

    /// Keys are split until there are about this many workgroups.
    pub fn groups_to_fill(&self) -> u64 {
        if self.is_software { 16 } else { 1024 }
    }
}

/// A kernel made ready for one problem.
#[derive(Clone, Debug)]
pub struct Launcher {
    pub source: Source,
    pub constants: Constants,
    pub division: Division,
    /// The most keys that one workgroup may take.
    pub most_keys: usize,
}

/// How a kernel's workgroups divide the rows.
#[derive(Clone, Copy, Debug)]
pub enum Division {
    /// As `shaders/common/tiles.wgsl` does.
    Tiles { rows: usize, keys: usize },
    /// As `shaders/common/lanes.wgsl` does, each thread taking up to `held` keys.
    Lanes { threads: usize, held: usize },
}

/// One of the WGSL kernels. It prints as its name, and parses from it.
///
/// The set of kernels is tuning, and may differ between versions: get them from
/// [`Gpu::kernels_for`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel(Design);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Design {
    Rows,
    Softmax,
    Entropy,
}

const ALL: [Kernel; 3] = [Kernel(Design::Rows), Kernel(Design::Softmax), Kernel(Design::Entropy)];

impl Kernel {
    /// What it computes and how, in a line.
    pub fn summary(self) -> &'static str {
        match self.0 {
            Design::Rows => "attention, a thread per row",
            Design::Softmax => "softmax, with the row held in registers",
            Design::Entropy => "row entropy of given weights",
        }
    }

    pub(super) fn launcher(self, hardware: &Hardware, problem: &Problem) -> Option<Launcher> {
        match (self.0, problem.operation) {
            (Design::Rows, Operation::Attention) => Some(rows::launcher(problem)),
            (Design::Softmax, Operation::Softmax) => Some(softmax::launcher(hardware)),
            (Design::Entropy, Operation::RowEntropy) => Some(softmax::entropy_launcher(hardware)),
            _ => None,
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            Design::Rows => "rows",
            Design::Softmax => "softmax",
            Design::Entropy => "entropy",
        })
    }
}

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = ALL.into_iter().find(|kernel| kernel.to_string() == name);
        known.ok_or_else(|| Error::argument("kernel", format!("{name:?}"), one_of(&ALL)))
    }
}

fn one_of(kernels: &[Kernel]) -> String {
    format!("one of {}", kernels.iter().map(Kernel::to_string).collect::<Vec<_>>().join(", "))
}

impl Gpu {
    /// Every kernel that this device can run.
    pub fn kernels(&self) -> Vec<Kernel> {
        ALL.to_vec()
    }

    /// The kernels that can run this call on this device, the default first.
    pub fn kernels_for(
        &self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
    ) -> Result<Vec<Kernel>> {
        Ok(self
            .candidates(&Problem::new(attention, &inputs.map(|tensor| tensor.as_ref().clone()))?))
    }

    /// The same device, running only this kernel. A call that it cannot run is an error.
    #[must_use]
    pub fn with_kernel(&self, kernel: Kernel) -> Self {
        Self { forced: Some(kernel), ..self.clone() }
    }

    pub(super) fn choose(&self, problem: &Problem) -> Result<(Kernel, Launcher)> {
        let candidates = self.candidates(problem);
        let kernel = self.forced.unwrap_or(candidates[0]);
        let launcher = kernel.launcher(&self.shared.hardware, problem);
        let unfit =
            || Error::argument("kernel", kernel, format!("{} for this call", one_of(&candidates)));
        Ok((kernel, launcher.ok_or_else(unfit)?))
    }

    fn candidates(&self, problem: &Problem) -> Vec<Kernel> {
        ALL.into_iter()
            .filter(|kernel| kernel.launcher(&self.shared.hardware, problem).is_some())
            .collect()
    }
}
