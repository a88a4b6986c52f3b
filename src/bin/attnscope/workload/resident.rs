//! A case whose random inputs are in place, ready to be checked and timed.

use super::Case;
use super::backward::Backward;
use super::clock::Timing;
use super::host::OnHost;
use super::planned::Planned;
use super::streamed::Streamed;
use anyhow::{Result, ensure};
use attnscope::{Gpu, Plan, SimdLevel};

/// Each request takes host memory to plan, so a mistyped `--batch` must stop early.
const MOST_REQUESTS: usize = 1 << 16;

/// Where a case runs.
pub enum Place {
    Gpu(Gpu),
    Cpu(SimdLevel),
}

impl Place {
    pub fn gpu(&self) -> Option<&Gpu> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            Self::Cpu(_) => None,
        }
    }

    pub fn is_hardware_gpu(&self) -> bool {
        self.gpu().is_some_and(|gpu| !gpu.is_software())
    }
}

pub trait Resident {
    /// Runs once.
    fn time(&self) -> Result<Timing>;

    /// A line for each sampled result that differs from the reference.
    fn mismatches(&self) -> Result<Vec<String>>;

    fn kernel(&self) -> String;

    /// Device memory beyond inputs, outputs and any cache. The CPU does not count its own.
    fn extra_bytes(&self) -> Option<u64>;

    /// How many times a run submits to the queue. The CPU has none.
    fn submissions(&self) -> Option<usize>;

    /// The step of a cache has none, and nor has the CPU.
    fn plan(&self) -> Option<&Plan>;
}

impl Case {
    /// The CPU has no call for the backward pass alone.
    pub fn as_run_on(self, place: &Place) -> Self {
        Self { with_forward: self.backward && place.gpu().is_none(), ..self }
    }

    pub fn load(&self, place: &Place) -> Result<Box<dyn Resident>> {
        ensure!(
            !self.ragged || self.batch <= MOST_REQUESTS,
            "a ragged batch has at most {MOST_REQUESTS} requests"
        );
        Ok(match place {
            Place::Gpu(gpu) if self.streamed => Box::new(Streamed::new(gpu, self)?),
            Place::Gpu(gpu) if self.backward => Box::new(Backward::new(gpu, self)?),
            Place::Gpu(gpu) => Box::new(Planned::new(gpu, self)?),
            Place::Cpu(level) if self.streamed => Box::new(OnHost::streamed(*level, self)?),
            Place::Cpu(level) => Box::new(OnHost::new(*level, self)?),
        })
    }
}
