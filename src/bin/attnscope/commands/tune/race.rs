//! Times each kernel and tile on one case, and picks the fastest that is right.

use crate::workload::{Case, Place};
use anyhow::{Result, anyhow, ensure};
use attnscope::{Error, Gpu, Kernel};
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
    let shaders_of = |kernel: Kernel| {
        gpu.with_kernel(kernel)
            .plan(&case.options.attention(), &case.layouts())
            .map(|plan| plan.wgsl())
    };
    let mut tried = vec![shaders_of(default.kernel)?];
    let mut enter = |kernel: Kernel| {
        let timed = match shaders_of(kernel) {
            Err(Error::Argument { name: "kernel", .. }) => return None,
            // A kernel's own tile, under another name.
            Ok(shaders) if tried.contains(&shaders) => return None,
            shaders => shaders.map_err(Into::into).and_then(|shaders| {
                tried.push(shaders);
                time(gpu, case, kernel)
            }),
        };
        let failed = |error: anyhow::Error| faults.push(error.context(format!("kernel {kernel}")));
        Some(*rivals.push_mut(timed.map_err(failed).ok()?))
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
    let resident = case.load(&Place::Gpu(gpu.with_kernel(kernel)))?;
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
