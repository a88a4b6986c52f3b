//! Times the device, and cuts steps into parts that end well before its watchdog's 2 seconds.
//!
//! A part is a range of one step's workgroups, which share nothing. So timing changes no result.

use super::Gpu;
use super::kernels::Hardware;
use super::schedule::{Schedule, Work};
use crate::{Attention, DType, Inputs, Layout, Result};
use std::ops::Range;
use web_time::{Duration, Instant};

/// An eighth of a second at 140 GFLOP/s, and half a second at 35. Smaller jobs need no timing.
const UNTIMED: u64 = 1 << 33;
/// How long a submission should take, and how long one may take so as to fill the device.
const USUAL: Duration = Duration::from_millis(125);
const LONGEST: Duration = Duration::from_millis(500);
/// Long enough that the wait for a submission adds little.
const ENOUGH_TO_TIME: Duration = Duration::from_millis(16);

/// How many multiply-adds the device is given at once.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub usual: u64,
    most: u64,
}

impl Pace {
    pub fn untimed(hardware: &Hardware) -> Self {
        Self { usual: UNTIMED, most: hardware.most_work_when_full }
    }

    pub fn at(multiply_adds_a_second: f64) -> Self {
        let within = |time: Duration| ((multiply_adds_a_second * time.as_secs_f64()) as u64).max(1);
        Self { usual: within(USUAL), most: within(LONGEST) }
    }

    /// The workgroups of each part of a step. A part leaves the device partly idle only if a full
    /// one would take too long.
    pub fn parts(self, hardware: &Hardware, groups: u32, work: Work) -> Vec<Range<u32>> {
        let groups = u64::from(groups);
        let while_full = work.total.div_ceil(self.usual).min(groups / hardware.full_groups());
        let in_time = groups.div_ceil((self.most / work.heaviest.max(1)).max(1));
        let count = if work.total <= self.usual { 1 } else { while_full.max(in_time).max(1) };
        let edge = |part: u64| (groups * part / count) as u32;
        (0..count).map(|part| edge(part)..edge(part + 1)).collect()
    }
}

impl Gpu {
    pub(super) fn pace_for(&self, schedule: &Schedule) -> Result<Pace> {
        let work =
            schedule.steps.iter().fold(0u64, |sum, step| sum.saturating_add(step.work.total));
        // A browser cannot wait here, so it is timed when it is opened.
        if work > UNTIMED && !cfg!(target_family = "wasm") {
            pollster::block_on(self.time_once())?;
        }
        Ok(self.shared.pace.get().copied().unwrap_or(Pace::untimed(&self.shared.hardware)))
    }

    /// A software driver has no watchdog.
    pub(super) async fn time_once(&self) -> Result<()> {
        if self.shared.pace.get().is_none() && !self.is_software() {
            let rate = self.multiply_adds_a_second().await?;
            self.shared.pace.get_or_init(|| Pace::at(rate));
        }
        Ok(())
    }

    /// Of the portable kernel in f32, on ever larger jobs. Delays only make the answer safer.
    async fn multiply_adds_a_second(&self) -> Result<f64> {
        let gpu = self.on_trial(wgpu::Features::empty()).with_kernel("prefill".parse()?);
        let zeros = |heads, tokens| gpu.zeros(Layout::new(DType::F32, &[1, heads, tokens, 64]));
        let (marker, mut fastest) = (zeros(1, 1)?, 0.0f64);
        let sizes = [(2, 64), (8, 64), (32, 64), (32, 256), (32, 1024), (32, 4096), (32, 16_384)];
        for (heads, keys) in sizes {
            let kv = zeros(1, keys)?;
            let inputs = Inputs::new(zeros(heads, 1024)?, &kv, &kv);
            let plan = gpu.plan(&Attention::new(), &inputs)?;
            let bound = plan.bind(&inputs, &plan.allocate_outputs()?)?;
            // The first run also waits for earlier work, and for buffers to be zeroed.
            let mut shortest = Duration::MAX;
            for _ in 0..2 {
                let start = Instant::now();
                gpu.submit(&bound)?;
                gpu.download_async(&marker).await?;
                shortest = shortest.min(start.elapsed());
            }
            let work = bound.steps.iter().map(|step| step.work).sum::<u64>();
            fastest = fastest.max(work as f64 / shortest.as_secs_f64().max(1e-3));
            if shortest >= ENOUGH_TO_TIME {
                break;
            }
        }
        Ok(fastest)
    }
}

#[cfg(test)]
mod tests;
