//! The flags that choose where a command runs.

use crate::cli::{terminal, tuning};
use crate::front_end::AnyBackend;
use crate::{Cpu, Error, Gpu, Kernel, SimdLevel, wgpu};
use anyhow::{Result, bail};
use clap::{Args, ValueEnum};

#[derive(Args)]
#[command(next_help_heading = "Backend")]
pub struct BackendFlags {
    /// Where to compute. Flags for two backends at once are an error
    #[arg(long, value_enum, default_value_t = Choice::Auto, ignore_case = true)]
    backend: Choice,
    /// Force one of the GPU kernels that `attnscope devices` lists; NAME/N also sets its tile size
    /// to N. It implies --backend gpu [default: what `attnscope tune` saved, or else the library's choice]
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<Kernel>,
    #[command(flatten)]
    matrices: MatrixFlags,
    /// Run at one of the SIMD levels that `attnscope devices` lists, such as avx512, avx2, neon or
    /// scalar. It implies --backend cpu [default: the fastest level]
    #[arg(long, value_name = "LEVEL")]
    simd: Option<SimdLevel>,
}

#[derive(Args)]
pub struct MatrixFlags {
    /// Use no cooperative matrices (tensor cores), as ATTNSCOPE_NO_MATRICES=1 does. By default they
    /// are used wherever the adapter has them
    #[arg(long)]
    no_matrices: bool,
    /// Use cooperative matrices even if ATTNSCOPE_NO_MATRICES is set, and say if the adapter has
    /// none. Where there is a --backend, it implies gpu
    #[arg(long, conflicts_with = "no_matrices")]
    matrices: bool,
}

impl MatrixFlags {
    pub fn open(&self, adapter: &wgpu::Adapter) -> crate::Result<Gpu> {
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
    fn open_best(&self) -> crate::Result<Gpu> {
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
    /// The WGSL kernels on the best adapter, even a software one. With no adapter it is an error
    Gpu,
    /// The same algorithm in SIMD code, on all cores or on RAYON_NUM_THREADS threads. It needs no driver
    Cpu,
    /// Plain f64 code on the CPU, which is slow. `validate` and `bench` refuse it
    Reference,
}

impl BackendFlags {
    pub fn select(&self) -> Result<AnyBackend> {
        self.select_as(self.choice(None)?)
    }

    pub fn select_as(&self, choice: Choice) -> Result<AnyBackend> {
        let cpu = || AnyBackend::Cpu(self.levels()[0]);
        Ok(match choice {
            Choice::Auto => match hardware_gpu() {
                Some(gpu) => AnyBackend::Gpu(tuning::apply_saved(self.matrices.restrict(gpu))),
                None => cpu(),
            },
            Choice::Gpu => AnyBackend::Gpu(self.open()?),
            Choice::Cpu => cpu(),
            Choice::Reference => AnyBackend::Reference,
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
    pub fn open(&self) -> crate::Result<Gpu> {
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
