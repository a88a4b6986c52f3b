//! The times of one case, and the rates that follow from them.

use super::peaks::rate;
use super::{Case, Peaks, Timing, Workload};
use crate::front_end::Result;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

pub const FEWEST_RUNS: usize = 5;
pub const TIME_BUDGET: Duration = Duration::from_secs(1);

/// The times of a case whose results were right.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// The case, as it ran.
    pub case: Case,
    /// The kernel that ran, or on the CPU the SIMD level.
    pub kernel: String,
    /// Device memory beyond inputs, outputs and any cache. The CPU does not count its own.
    pub extra_bytes: Option<u64>,
    /// How many times a run submits to the GPU's queue.
    pub submissions: Option<usize>,
    /// How many runs were timed.
    pub runs: usize,
    /// The median of each clock by itself.
    pub median: Timing,
    /// The shortest run, by the host's clock.
    pub min: Duration,
    /// The longest run, by the host's clock.
    pub max: Duration,
}

impl Measurement {
    pub(super) fn take(workload: &Workload, runs: Option<NonZeroUsize>) -> Result<Self> {
        // The device has idled, and may have clocked down, while the reference checked it.
        workload.time()?;
        let (start, mut times) = (Instant::now(), Vec::new());
        let is_enough = |done: usize| match runs {
            Some(runs) => done >= runs.get(),
            None => done >= FEWEST_RUNS && start.elapsed() >= TIME_BUDGET,
        };
        while !is_enough(times.len()) {
            times.push(workload.time()?);
        }
        times.sort_unstable_by_key(|time| time.host);
        Ok(Self {
            case: workload.case,
            kernel: workload.runner.kernel(),
            extra_bytes: workload.runner.extra_bytes(),
            submissions: workload.runner.submissions(),
            runs: times.len(),
            median: Timing::median(&times),
            min: times[0].host,
            max: times[times.len() - 1].host,
        })
    }

    /// Billions of [operations](Case::flops) a second, at the host's median time.
    pub fn gflops(&self) -> f64 {
        rate(self.case.flops(), self.median.host)
    }

    /// Billions of [bytes](Case::bytes) a second, at the host's median time.
    pub fn gb_per_s(&self) -> f64 {
        rate(self.case.bytes(), self.median.host)
    }

    /// Its rate of operations over the device's own, both by the [tightest](Timing::tightest) clock.
    pub fn share_of_fma(&self, peaks: &Peaks) -> f64 {
        rate(self.case.flops(), self.median.tightest()) / peaks.fma_gflops
    }

    /// Its rate of bytes over the device's own, in the same way.
    pub fn share_of_copy(&self, peaks: &Peaks) -> f64 {
        rate(self.case.bytes(), self.median.tightest()) / peaks.copy_gb_per_s
    }
}
