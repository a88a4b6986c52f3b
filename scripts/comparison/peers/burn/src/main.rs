//! Checks Burn's attention or softmax on one shape, then prints its median time in ms.
//! Run by burn.py. Exit status: 0 done, 1 failed, 3 Burn cannot run the case.

mod case;
mod check;
mod operation;

use burn::tensor::{Device, DeviceKind, DeviceType};
use case::Case;
use operation::Operation;
use std::process::ExitCode;
use std::time::Instant;

const USAGE: &str = "usage: burn-peer ADAPTER attention|softmax DTYPE BATCH HEADS KV_HEADS \
    QUERIES KEYS DIM CAUSAL WINDOW KEEP_FIRST";
const WARM_UP_MS: f64 = 200.0;
const TIMED_MS: f64 = 1000.0;
const FEWEST_RUNS: usize = 5;

enum Stop {
    Failed(String),
    Unsupported(String),
}

fn open_device(adapter: &str) -> Result<Device, Stop> {
    // The default comes first since enumeration may leave software adapters out.
    std::iter::once(Device::wgpu(DeviceKind::DefaultDevice))
        .chain(std::iter::once_with(|| Device::enumerate(DeviceType::Wgpu).into_vec()).flatten())
        .find(|device| device.identity().is_some_and(|identity| identity.name == adapter))
        .ok_or_else(|| Stop::Unsupported(format!("it sees no adapter named '{adapter}'")))
}

/// From submission to completion.
fn run_ms(operation: &Operation, device: &Device) -> Result<f64, Stop> {
    let start = Instant::now();
    let _out = operation.submit();
    device.sync().map_err(|error| Stop::Failed(error.to_string()))?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn median_ms(operation: &Operation, device: &Device) -> Result<f64, Stop> {
    let mut spent = 0.0;
    while spent < WARM_UP_MS {
        spent += run_ms(operation, device)?;
    }
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < FEWEST_RUNS || start.elapsed().as_secs_f64() * 1e3 < TIMED_MS {
        times.push(run_ms(operation, device)?);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0)
}

fn measure() -> Result<f64, Stop> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let case = Case::parse(&args).ok_or_else(|| Stop::Failed(USAGE.into()))?;
    let device = open_device(&case.adapter)?;
    if !device.supports_dtype(case.dtype) {
        return Err(Stop::Unsupported(format!("no {} on this adapter", case.dtype.name())));
    }
    device.seed(0);
    let operation = Operation::new(&case, &device)?;
    // The first call autotunes, so the one checked is the second, like all that are timed.
    run_ms(&operation, &device)?;
    check::check(&case, &operation, &operation.submit())?;
    median_ms(&operation, &device)
}

fn main() -> ExitCode {
    let (status, message) = match measure() {
        Ok(ms) => {
            println!("{ms:.6}");
            return ExitCode::SUCCESS;
        }
        Err(Stop::Failed(message)) => (1, message),
        Err(Stop::Unsupported(reason)) => (3, reason),
    };
    eprintln!("{message}");
    ExitCode::from(status)
}
