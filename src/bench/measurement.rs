//! The times of one case, and the rates that follow from them.

use super::peaks::rate;
use super::{Case, Peaks, Timing, Workload};
use crate::front_end::Result;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

const FEWEST_RUNS: usize = 5;
const TIME_BUDGET: Duration = Duration::from_secs(1);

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
        let (start, mut on_host, mut on_device) = (Instant::now(), Vec::new(), Vec::new());
        let is_enough = |done: usize| match runs {
            Some(runs) => done >= runs.get(),
            None => done >= FEWEST_RUNS && start.elapsed() >= TIME_BUDGET,
        };
        while !is_enough(on_host.len()) {
            let Timing { host, device } = workload.time()?;
            on_host.push(host);
            on_device.extend(device);
        }
        on_host.sort_unstable();
        on_device.sort_unstable();
        Ok(Self {
            case: workload.case,
            kernel: workload.runner.kernel(),
            extra_bytes: workload.runner.extra_bytes(),
            submissions: workload.runner.submissions(),
            runs: on_host.len(),
            median: Timing {
                host: median(&on_host),
                device: (!on_device.is_empty()).then(|| median(&on_device)),
            },
            min: on_host[0],
            max: on_host[on_host.len() - 1],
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

fn median(sorted: &[Duration]) -> Duration {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2
}
