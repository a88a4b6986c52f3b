//! The times of one case, and the rates that follow from them.

use super::peaks::{Peaks, rate};
use crate::workload::clock::Timing;
use crate::workload::{Case, Resident};
use anyhow::Result;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

const FEWEST_RUNS: usize = 5;
const TIME_BUDGET: Duration = Duration::from_secs(1);

pub struct Measurement {
    pub case: Case,
    pub kernel: String,
    pub extra_bytes: Option<u64>,
    pub submissions: Option<usize>,
    pub runs: usize,
    /// Of each clock by itself.
    pub median: Timing,
    pub min: Duration,
    pub max: Duration,
}

impl Measurement {
    pub fn take(case: &Case, resident: &dyn Resident, runs: Option<NonZeroUsize>) -> Result<Self> {
        // The device has idled, and may have clocked down, while the reference checked it.
        resident.time()?;
        let (start, mut on_host, mut on_device) = (Instant::now(), Vec::new(), Vec::new());
        let is_enough = |done: usize| match runs {
            Some(runs) => done >= runs.get(),
            None => done >= FEWEST_RUNS && start.elapsed() >= TIME_BUDGET,
        };
        while !is_enough(on_host.len()) {
            let Timing { host, device } = resident.time()?;
            on_host.push(host);
            on_device.extend(device);
        }
        on_host.sort_unstable();
        on_device.sort_unstable();
        Ok(Self {
            case: *case,
            kernel: resident.kernel(),
            extra_bytes: resident.extra_bytes(),
            submissions: resident.submissions(),
            runs: on_host.len(),
            median: Timing {
                host: median(&on_host),
                device: (!on_device.is_empty()).then(|| median(&on_device)),
            },
            min: on_host[0],
            max: on_host[on_host.len() - 1],
        })
    }

    pub fn gflops(&self) -> f64 {
        rate(self.case.flops(), self.median.host)
    }

    pub fn gb_per_s(&self) -> f64 {
        rate(self.case.bytes(), self.median.host)
    }

    /// Shares go by the same clock as the peaks.
    pub fn share_of_fma(&self, peaks: &Peaks) -> f64 {
        rate(self.case.flops(), self.median.tightest()) / peaks.fma_gflops
    }

    pub fn share_of_copy(&self, peaks: &Peaks) -> f64 {
        rate(self.case.bytes(), self.median.tightest()) / peaks.copy_gb_per_s
    }
}

fn median(sorted: &[Duration]) -> Duration {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2
}
