//! Runs commands on the device, with errors as values that tell a lack of room from a fault.

use crate::front_end::{Error, Result};
use crate::{Gpu, wgpu};
use std::fmt::Display;
use std::time::{Duration, Instant};

pub fn failure(message: impl Display) -> Error {
    crate::Error::Device { message: message.to_string() }.into()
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
            Err(Error::no_room("the device ran out of memory"))
        }
        Some(error) => Err(failure(error)),
        None => value,
    }
}

/// For commands of our own, which [`Gpu::check_jobs`] knows nothing of.
pub fn check_ran(left_its_trace: bool) -> Result<()> {
    left_its_trace
        .then_some(())
        .ok_or_else(|| failure("a job did not run, though the driver reported no error"))
}

/// Submits what `record` records, and waits for it. Returns the time from one to the other.
pub fn run(gpu: &Gpu, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<Duration> {
    catching(gpu, || {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        record(&mut encoder);
        let commands = encoder.finish();

        let start = Instant::now();
        gpu.queue().submit([commands]);
        gpu.device().poll(wgpu::PollType::wait_indefinitely()).map_err(failure)?;
        Ok(start.elapsed())
    })
}
