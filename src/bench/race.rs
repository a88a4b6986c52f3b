//! Times each kernel and tile on one case, and picks the fastest that is right.

use super::Case;
use crate::front_end::{AnyBackend, Context, Error, Result};
use crate::{Gpu, Kernel, Tuning};
use std::time::{Duration, Instant};

const TIME_FOR_EACH: Duration = Duration::from_millis(100);
/// A smaller gain on the default may be noise.
const LEAST_GAIN: f64 = 1.03;
/// No tile makes up for a kernel that is this many times slower than the default.
const HOPELESS: u32 = 4;

/// A kernel's shortest time on a case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelTime {
    /// The kernel, with its tile size if that was set.
    pub kernel: Kernel,
    /// By the device's clock, if it has one.
    pub time: Duration,
}

/// How a GPU's kernels and tile sizes compare on one case.
#[derive(Debug)]
pub struct Race {
    /// The kernel that the case gets without tuning.
    pub default: KernelTime,
    /// The fastest kernel whose results are right. It is the default unless another is 3% faster,
    /// and none if even the default is wrong.
    pub winner: Option<KernelTime>,
    /// An error for each kernel that failed, or that would have won and was wrong.
    pub faults: Vec<Error>,
    case: Case,
}

impl Race {
    /// Puts the winner, if there is one, into a table of tuned kernels.
    pub fn record_in(&self, tuning: &mut Tuning) -> Result<()> {
        let Some(winner) = self.winner else { return Ok(()) };
        // The default is not pinned, since a later version may have a better one.
        let chosen = Some(winner.kernel).filter(|&kernel| kernel != self.default.kernel);
        Ok(tuning.prefer(&self.case.options.attention(), &self.case.layouts(), chosen)?)
    }

    /// Times every kernel and tile size that can run the case, and checks the fastest.
    pub fn run(gpu: &Gpu, case: &Case) -> Result<Self> {
        let kernels = gpu.kernels_for(&case.options.attention(), &case.layouts())?;
        let mut default = time(
            gpu,
            case,
            *kernels.first().context("no kernel of this device can run the case")?,
        )?;
        let (mut rivals, mut faults) = (Vec::new(), Vec::new());
        let shaders_of = |kernel: Kernel| {
            gpu.with_kernel(kernel)
                .plan(&case.options.attention(), &case.layouts())
                .map(|plan| plan.wgsl())
        };
        let mut tried = vec![shaders_of(default.kernel)?];
        let mut enter = |kernel: Kernel| {
            let timed = match shaders_of(kernel) {
                Err(crate::Error::Argument { name: "kernel", .. }) => return None,
                // A kernel's own tile, under another name.
                Ok(shaders) if tried.contains(&shaders) => return None,
                shaders => shaders.map_err(Into::into).and_then(|shaders| {
                    tried.push(shaders);
                    time(gpu, case, kernel)
                }),
            };
            let failed = |error: Error| faults.push(error.context(format!("kernel {kernel}")));
            Some(*rivals.push_mut(timed.map_err(failed).ok()?))
        };
        // Those for software drivers take a GPU's compiler a long time, and have no chance there.
        for &kernel in
            kernels.iter().filter(|x| gpu.is_software() || !x.to_string().starts_with("rows"))
        {
            let plain = if kernel == default.kernel { Some(default) } else { enter(kernel) };
            // A backward pass picks its own tiles.
            if plain.is_some_and(|plain| plain.time < HOPELESS * default.time) && !case.backward {
                kernel.tiles().for_each(|tiled| _ = enter(tiled));
            }
        }

        // It went first, when the device may not have been up to speed.
        default.time = default.time.min(time(gpu, case, default.kernel)?.time);
        rivals.retain(|rival| default.time.div_duration_f64(rival.time) > LEAST_GAIN);
        rivals.sort_by_key(|rival| rival.time);
        let winner = rivals.into_iter().chain([default]).find(|rival| {
            let wrong =
                |error: Error| error.context(format!("kernel {} was not chosen", rival.kernel));
            check(gpu, case, rival.kernel).map_err(|error| faults.push(wrong(error))).is_ok()
        });
        Ok(Self { default, winner, faults, case: *case })
    }
}

/// The shortest of a few runs, since delays only ever add.
fn time(gpu: &Gpu, case: &Case, kernel: Kernel) -> Result<KernelTime> {
    let workload = case.load(&AnyBackend::Gpu(gpu.with_kernel(kernel)))?;
    workload.time()?;
    let (start, mut time) = (Instant::now(), workload.time()?.tightest());
    while start.elapsed() < TIME_FOR_EACH {
        time = time.min(workload.time()?.tightest());
    }
    Ok(KernelTime { kernel, time })
}

/// On the case itself, and on one whose lengths end inside a tile.
fn check(gpu: &Gpu, case: &Case, kernel: Kernel) -> Result<()> {
    let keys = case.keys.min(1000).saturating_sub(53).max(1);
    let ragged = Case { queries: case.queries.min(203), keys, ..*case }.with_window(None);
    for case in [case, &ragged] {
        case.load(&AnyBackend::Gpu(gpu.with_kernel(kernel)))?.check()?;
    }
    Ok(())
}
