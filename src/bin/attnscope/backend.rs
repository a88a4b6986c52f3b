//! Chooses where a command runs, and says so.

use crate::matrices::Matrices;
use crate::terminal;
use anyhow::{Result, bail};
use attnscope::{Attention, Backend, Error, Gpu, Inputs, Kernel, Output, Reference, Tensor, wgpu};
use clap::{Args, ValueEnum};

#[derive(Args)]
#[command(next_help_heading = "Backend")]
pub struct BackendFlags {
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Choice::Auto, ignore_case = true)]
    backend: Choice,
    /// Force one of the GPU kernels that `attnscope devices` lists; NAME/N also sets its tile size
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<Kernel>,
    /// Allow the kernels that use cooperative matrices, which are experimental in wgpu
    #[arg(long)]
    matrices: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Choice {
    /// The GPU if there is any adapter, else the reference
    Auto,
    /// The WGSL kernels on any adapter, a software one included
    Gpu,
    /// The plain f64 code on the CPU
    Reference,
}

pub enum Selected {
    Gpu(Gpu),
    Reference,
}

impl BackendFlags {
    pub fn select(&self) -> Result<Selected> {
        if self.kernel.is_some() || self.matrices {
            let flag = if self.matrices { "--matrices" } else { "--kernel" };
            return self.gpu(flag).map(Selected::Gpu);
        }
        match self.backend {
            Choice::Reference => Ok(Selected::Reference),
            Choice::Gpu => Ok(Selected::Gpu(Gpu::new()?)),
            Choice::Auto => match Gpu::new() {
                Err(error @ Error::NoAdapter { .. }) => {
                    terminal::note(error);
                    terminal::note("running on the CPU with the reference backend, which is slow");
                    Ok(Selected::Reference)
                }
                gpu => Ok(Selected::Gpu(gpu?)),
            },
        }
    }

    /// For work about the kernels themselves, where the reference cannot stand in.
    pub fn gpu(&self, needed_by: &str) -> Result<Gpu> {
        self.open(needed_by, Matrices::Never)
    }

    /// [`gpu`](Self::gpu) with as many kernels as it is safe to try unasked.
    pub fn gpu_to_validate(&self) -> Result<Gpu> {
        self.open("`validate`", Matrices::OnSoftware)
    }

    fn open(&self, needed_by: &str, unasked: Matrices) -> Result<Gpu> {
        if self.backend == Choice::Reference {
            bail!(
                "{needed_by} is about the GPU's kernels, so it cannot go with --backend reference"
            );
        }
        let implied = self.kernel.is_some_and(|kernel| kernel.to_string().starts_with("matrix"));
        let gpu = if self.matrices || implied { Matrices::Asked } else { unasked }.open_best()?;
        Ok(match self.kernel {
            Some(kernel) => gpu.with_kernel(kernel),
            None => gpu,
        })
    }
}

impl Selected {
    pub fn as_dyn(&self) -> &dyn Backend {
        match self {
            Self::Gpu(gpu) => gpu,
            Self::Reference => &Reference,
        }
    }

    pub fn run(&self, attention: &Attention, inputs: &Inputs<Tensor<'_>>) -> Result<Output> {
        Ok(terminal::while_busy("computing", || attention.run(self.as_dyn(), inputs))?)
    }

    /// The line that says what computed `output`.
    pub fn describe(&self, output: &Output) -> String {
        self.describe_all(std::slice::from_ref(output))
    }

    /// The same for one or more outputs, whose kernels may differ.
    pub fn describe_all(&self, outputs: &[Output]) -> String {
        let mut kernels: Vec<_> = outputs.iter().map(Output::kernel).collect();
        kernels.dedup();
        let place = match self {
            Self::Gpu(gpu) => describe_adapter(gpu),
            Self::Reference => "the CPU".into(),
        };
        format!("backend {}, kernel {}, on {place}", outputs[0].backend(), kernels.join(" then "))
    }
}

pub fn describe_adapter(gpu: &Gpu) -> String {
    let info = gpu.info();
    let kind = if gpu.is_software() { ", a software driver" } else { "" };
    format!("{} [{}, {}{kind}]", info.name, info.backend, driver(info))
}

/// The driver's name and version. Some backends fill in only one of the two.
pub fn driver(info: &wgpu::AdapterInfo) -> String {
    match format!("{} {}", info.driver, info.driver_info).trim() {
        "" => "unnamed driver".into(),
        driver => driver.into(),
    }
}
