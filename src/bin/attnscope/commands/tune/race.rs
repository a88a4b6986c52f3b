//! Times each kernel and tile on one case, and picks the fastest that is right.

use crate::workload::{Case, Place};
use anyhow::{Result, anyhow, ensure};
use attnscope::{Gpu, Kernel};
use std::time::{Duration, Instant};

const TIME_FOR_EACH: Duration = Duration::from_millis(100);
/// A smaller gain on the default may be noise.
const LEAST_GAIN: f64 = 1.03;
/// No tile makes up for a kernel that is this many times slower than the default.
const HOPELESS: u32 = 4;

#[derive(Clone, Copy)]
pub struct Timed {
    pub kernel: Kernel,
    pub time: Duration,
}

pub struct Outcome {
    pub default: Timed,
    /// None if no kernel is right, the default included.
    pub winner: Option<Timed>,
    /// Of kernels that failed, or that would have won and were wrong.
    pub faults: Vec<anyhow::Error>,
}

pub fn run(gpu: &Gpu, case: &Case) -> Result<Outcome> {
    let kernels = gpu.kernels_for(&case.options.attention(), &case.layouts())?;
    let mut default = time(gpu, case, kernels[0])?;
    let (mut rivals, mut faults) = (Vec::new(), Vec::new());
    let mut enter = |kernel: Kernel| match time(gpu, case, kernel) {
        Ok(timed) => Some(*rivals.push_mut(timed)),
        Err(error) => {
            let does_not_fit = matches!(
                error.downcast_ref(),
                Some(attnscope::Error::Argument { name: "kernel", .. })
            );
            faults.extend((!does_not_fit).then(|| error.context(format!("kernel {kernel}"))));
            None
        }
    };
    // Those for software drivers take a GPU's compiler a long time, and have no chance there.
    for &kernel in kernels.iter().filter(|x| gpu.is_software() || !x.to_string().starts_with("row"))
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
        let wrong = |error| anyhow!("kernel {} was not chosen: {error:#}", rival.kernel);
        check(gpu, case, rival.kernel).map_err(|error| faults.push(wrong(error))).is_ok()
    });
    Ok(Outcome { default, winner, faults })
}

/// The shortest of a few runs, since delays only ever add.
fn time(gpu: &Gpu, case: &Case, kernel: Kernel) -> Result<Timed> {
    let gpu = gpu.with_kernel(kernel);
    // Before any data is made.
    gpu.plan(&case.options.attention(), &case.layouts())?;
    let resident = case.load(&Place::Gpu(gpu))?;
    resident.time()?;
    let (start, mut time) = (Instant::now(), resident.time()?.tightest());
    while start.elapsed() < TIME_FOR_EACH {
        time = time.min(resident.time()?.tightest());
    }
    Ok(Timed { kernel, time })
}

/// On the case itself, and on one whose lengths end inside a tile.
fn check(gpu: &Gpu, case: &Case, kernel: Kernel) -> Result<()> {
    let ragged = Case { queries: case.queries.min(203), keys: case.keys.min(1000) - 53, ..*case };
    for case in [case, &ragged] {
        let mismatches = case.load(&Place::Gpu(gpu.with_kernel(kernel)))?.mismatches()?;
        ensure!(mismatches.is_empty(), "it is wrong: {}", mismatches.join("; "));
    }
    Ok(())
}
