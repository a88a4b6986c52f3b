//! Runs commands on the device, with errors as values that tell a lack of room from a fault.

use anyhow::{Error, Result, bail, ensure};
use attnscope::{Gpu, wgpu};
use std::time::{Duration, Instant};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoRoom(pub String);

/// Whether the work was too large for the device's limits or memory, and otherwise sound.
pub fn does_not_fit(error: &Error) -> bool {
    use attnscope::Error::{Limit, OutOfMemory};
    error.is::<NoRoom>() || matches!(error.downcast_ref(), Some(Limit { .. } | OutOfMemory { .. }))
}

/// wgpu panics on an error that no scope catches.
pub fn catching<T>(gpu: &Gpu, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    // Running out of memory causes further errors, so its scope is the first to be popped.
    let scopes =
        [Internal, Validation, OutOfMemory].map(|filter| gpu.device().push_error_scope(filter));
    let value = calls();
    let caught: Vec<_> = scopes.into_iter().rev().map(|scope| scope.pop()).collect();
    match caught.into_iter().find_map(pollster::block_on) {
        Some(wgpu::Error::OutOfMemory { .. }) => {
            bail!(NoRoom("the device ran out of memory".into()))
        }
        Some(error) => bail!("the GPU failed: {error}"),
        None => value,
    }
}

/// For commands of our own, which [`Gpu::check_jobs`] knows nothing of.
pub fn check_ran(left_its_trace: bool) -> Result<()> {
    ensure!(
        left_its_trace,
        "the GPU failed: a job did not run, though the driver reported no error"
    );
    Ok(())
}

/// Submits what `record` records, and waits for it. Returns the time from one to the other.
pub fn run(gpu: &Gpu, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<Duration> {
    catching(gpu, || {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        record(&mut encoder);
        let commands = encoder.finish();

        let start = Instant::now();
        gpu.queue().submit([commands]);
        gpu.device().poll(wgpu::PollType::wait_indefinitely())?;
        Ok(start.elapsed())
    })
}
