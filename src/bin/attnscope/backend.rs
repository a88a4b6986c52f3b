//! Chooses where a command runs, and says so.

use crate::table::count;
use crate::{terminal, tuning};
use anyhow::{Result, bail};
use attnscope::{
    Attention, Backend, Cpu, Error, Gpu, Inputs, Kernel, Output, Reference, SimdLevel, Tensor, wgpu,
};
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
    #[command(flatten)]
    matrices: MatrixFlags,
    /// Run on the CPU, at one of the SIMD levels that `attnscope devices` lists
    #[arg(long, value_name = "LEVEL")]
    simd: Option<SimdLevel>,
}

#[derive(Args)]
pub struct MatrixFlags {
    /// Use no cooperative matrices (tensor cores), as ATTNSCOPE_NO_MATRICES=1 does
    #[arg(long)]
    no_matrices: bool,
    /// Use them even if that variable is set, and say if the adapter has none
    #[arg(long, conflicts_with = "no_matrices")]
    matrices: bool,
}

impl MatrixFlags {
    pub fn open(&self, adapter: &wgpu::Adapter) -> attnscope::Result<Gpu> {
        if !self.matrices {
            return Gpu::from_adapter(adapter).map(|gpu| self.restrict(gpu));
        }
        // SAFETY: the user asked for matrices on this very run.
        let gpu = unsafe { Gpu::from_adapter_with_matrices(adapter) }?;
        if !gpu.kernels().into_iter().any(Kernel::uses_matrices) {
            terminal::note(format!(
                "{} has no cooperative matrices that the kernels can use, so it runs without them",
                gpu.info().name
            ));
        }
        Ok(gpu)
    }

    /// The best adapter, even a software one.
    fn open_best(&self) -> attnscope::Result<Gpu> {
        // `Gpu::new` tries the other adapters too, and its error says how to get a driver.
        match self.matrices.then(Gpu::adapters).unwrap_or_default().first() {
            Some(best) => self.open(best),
            None => Gpu::new().map(|gpu| self.restrict(gpu)),
        }
    }

    fn restrict(&self, gpu: Gpu) -> Gpu {
        if self.no_matrices { gpu.without_matrices() } else { gpu }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Choice {
    /// A hardware GPU if there is one, else cpu. `demo` and `validate` check both gpu and cpu
    Auto,
    /// The WGSL kernels on any adapter, a software one included
    Gpu,
    /// The same algorithm in SIMD code, on all cores or on RAYON_NUM_THREADS threads
    Cpu,
    /// Plain f64 code on the CPU, which is slow
    Reference,
}

pub enum Selected {
    Gpu(Gpu),
    Cpu(SimdLevel),
    Reference,
}

impl BackendFlags {
    pub fn select(&self) -> Result<Selected> {
        self.select_as(self.choice(None)?)
    }

    pub fn select_as(&self, choice: Choice) -> Result<Selected> {
        let cpu = || Selected::Cpu(self.levels()[0]);
        Ok(match choice {
            Choice::Auto => match hardware_gpu() {
                Some(gpu) => Selected::Gpu(tuning::apply_saved(self.matrices.restrict(gpu))),
                None => cpu(),
            },
            Choice::Gpu => Selected::Gpu(self.open()?),
            Choice::Cpu => cpu(),
            Choice::Reference => Selected::Reference,
        })
    }

    /// `--backend`, or what another flag implies. `gpu_flag` is a further one that needs the GPU.
    pub fn choice(&self, gpu_flag: Option<&str>) -> Result<Choice> {
        let gpu_flag = self.kernel.map(|_| "--kernel").or(gpu_flag);
        let gpu_flag = self.matrices.matrices.then_some("--matrices").or(gpu_flag);
        let (flag, about, implied) = match (gpu_flag, self.simd) {
            (None, None) => return Ok(self.backend),
            (Some(flag), None) => (flag, "the GPU's kernels", Choice::Gpu),
            (None, Some(_)) => ("--simd", "the CPU backend", Choice::Cpu),
            (Some(flag), Some(_)) => {
                bail!("{flag} is about the GPU's kernels and --simd about the CPU: give only one")
            }
        };
        if ![Choice::Auto, implied].contains(&self.backend) {
            let given = self.backend.to_possible_value().expect("none is hidden");
            bail!("{flag} is about {about}, so it cannot go with --backend {}", given.get_name());
        }
        Ok(implied)
    }

    /// The one that `--simd` names, or else all, fastest first.
    pub fn levels(&self) -> Vec<SimdLevel> {
        self.simd.map_or_else(Cpu::levels, |level| vec![level])
    }

    /// The best adapter, even a software one.
    pub fn open(&self) -> attnscope::Result<Gpu> {
        let gpu = self.matrices.open_best()?;
        Ok(match self.kernel {
            Some(kernel) => gpu.with_kernel(kernel),
            None => tuning::apply_saved(gpu),
        })
    }

    /// [`open`](Self::open) for a check that can go on without an adapter.
    pub fn open_if_any(&self) -> Result<Option<Gpu>> {
        match self.open() {
            Err(error @ Error::NoAdapter { .. }) => {
                terminal::note(error);
                terminal::note("checking the CPU backend alone: the WGSL kernels need an adapter");
                Ok(None)
            }
            gpu => Ok(Some(gpu?)),
        }
    }
}

/// A GPU that will not open gets a note, and leaves the work to the CPU.
fn hardware_gpu() -> Option<Gpu> {
    Gpu::hardware()
        .inspect_err(|error| terminal::note(format!("the GPU is unusable: {error}")))
        .ok()?
}

pub fn note_unusable(adapter: &wgpu::Adapter, error: &Error) {
    terminal::note(format!("{} is unusable: {error}", adapter.get_info().name));
}

impl Selected {
    pub fn as_dyn(&self) -> &dyn Backend {
        match self {
            Self::Gpu(gpu) => gpu,
            Self::Cpu(level) => level,
            Self::Reference => &Reference,
        }
    }

    pub fn run(&self, attention: &Attention, inputs: &Inputs<Tensor<'_>>) -> Result<Output> {
        Ok(terminal::while_busy("computing", || attention.run(self.as_dyn(), inputs))?)
    }

    /// The line that says what computed `output`, and one for anything that was passed over.
    pub fn describe(&self, output: &Output) -> String {
        self.describe_all(std::slice::from_ref(output))
    }

    /// The same for one or more outputs, whose kernels may differ.
    pub fn describe_all(&self, outputs: &[Output]) -> String {
        let mut kernels: Vec<_> = outputs.iter().map(Output::kernel).collect();
        kernels.dedup();
        let place = match self {
            Self::Gpu(gpu) => describe_adapter(gpu),
            Self::Cpu(_) => describe_cpu(),
            Self::Reference => "the CPU".into(),
        };
        let (backend, kernels) = (outputs[0].backend(), kernels.join(" then "));
        let mut lines = vec![format!("backend {backend}, kernel {kernels}, on {place}")];
        for line in outputs.iter().flat_map(Output::passed_over).map(ToString::to_string) {
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        lines.join("\n")
    }
}

pub fn describe_cpu() -> String {
    format!("the CPU with {}", count(rayon::current_num_threads(), "thread", "threads"))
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
