//! Times the device, to set the pace of long jobs.

use crate::error::Result;
use crate::gpu::device::{Gpu, Pace, UNTIMED};
use crate::gpu::schedule::Schedule;
use crate::spec::{Attention, DType, Inputs, Layout};
use web_time::{Duration, Instant};

/// Long enough for a clock, where waiting itself takes no time.
const ENOUGH_TO_TIME: Duration = Duration::from_millis(16);

impl Gpu {
    pub(crate) fn pace_for(&self, schedule: &Schedule) -> Result<Pace> {
        let work =
            schedule.steps.iter().fold(0u64, |sum, step| sum.saturating_add(step.work.total));
        // A browser cannot wait here, so it is timed when it is opened.
        if work > UNTIMED && !cfg!(target_family = "wasm") {
            pollster::block_on(self.time_once())?;
        }
        Ok(self.shared.pace.get().copied().unwrap_or(Pace::untimed(&self.shared.hardware)))
    }

    /// A software driver has no watchdog.
    pub(crate) async fn time_once(&self) -> Result<()> {
        if self.shared.pace.get().is_none() && !self.is_software() {
            let rate = self.multiply_adds_a_second().await?;
            self.shared.pace.get_or_init(|| Pace::at(rate));
        }
        Ok(())
    }

    /// Of the portable kernel in f32.
    pub(crate) async fn multiply_adds_a_second(&self) -> Result<f64> {
        let gpu = self.on_trial(wgpu::Features::empty()).with_kernel("prefill".parse()?);
        fastest_rate(|size| gpu.time_job(size)).await
    }

    /// Its multiply-adds, and the time from submitting it to reading a word back.
    async fn time_job(&self, [heads, keys]: [usize; 2]) -> Result<(u64, Duration)> {
        let zeros = |heads, tokens| self.zeros(Layout::new(DType::F32, &[1, heads, tokens, 64]));
        let (marker, kv) = (zeros(1, 1)?, zeros(1, keys)?);
        let inputs = Inputs::new(zeros(heads, 1024)?, &kv, &kv);
        let plan = self.plan(&Attention::new(), &inputs)?;
        let bound = plan.bind(&inputs, &plan.allocate_outputs()?)?;
        let start = Instant::now();
        self.submit(&bound)?;
        self.download_async(&marker).await?;
        Ok((bound.steps.iter().map(|step| step.work).sum(), start.elapsed()))
    }
}

/// Runs ever larger jobs, of so many heads and keys, until one takes well over the wait for an empty
/// one. That wait is 100 ms in some browsers. Any delay only makes the answer safer.
pub async fn fastest_rate<F>(run: impl Fn([usize; 2]) -> F) -> Result<f64>
where
    F: Future<Output = Result<(u64, Duration)>>,
{
    // The first also waits for earlier work.
    let wait = run([0, 1]).await?.1.min(run([0, 1]).await?.1);
    let is_enough = |time: Duration| time >= ENOUGH_TO_TIME.max(wait * 5 / 2);
    let mut fastest = 0.0f64;
    for size in [[2, 64], [8, 64], [32, 64], [32, 256], [32, 1024], [32, 4096], [32, 16_384]] {
        let (work, mut time) = run(size).await?;
        if is_enough(time) {
            // A driver may have compiled the shader just then.
            time = time.min(run(size).await?.1);
        }
        fastest = fastest.max(work as f64 / time.as_secs_f64().max(1e-3));
        if is_enough(time) {
            break;
        }
    }
    Ok(fastest)
}
