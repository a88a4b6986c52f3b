//! Times commands by the host's clock and, where it has one, by the device's.

use super::commands::{self, catching, failure};
use crate::front_end::Result;
use crate::{Gpu, wgpu};
use std::cell::Cell;
use std::hint::black_box;
use std::time::{Duration, Instant};
use wgpu::BufferUsages;

/// How long one run took.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// From submission to completion.
    pub host: Duration,
    /// Between timestamps on either side of the commands, if the device has them. It is at most `host`.
    pub device: Option<Duration>,
}

impl Timing {
    /// Both times span the commands, so whatever the device's has beyond the host's was a wait
    /// before the host's clock started.
    fn new(host: Duration, device: Option<Duration>) -> Self {
        Self { host, device: device.map(|device| device.min(host)) }
    }

    /// The nearest that is known to the time of the commands alone.
    pub fn tightest(self) -> Duration {
        self.device.unwrap_or(self.host)
    }

    /// Of each clock by itself. There must be a run.
    pub(super) fn median(runs: &[Self]) -> Self {
        let host = median(runs.iter().map(|run| run.host).collect()).expect("there is a run");
        Self::new(host, median(runs.iter().filter_map(|run| run.device).collect()))
    }
}

fn median(mut times: Vec<Duration>) -> Option<Duration> {
    times.sort_unstable();
    let last = times.len().checked_sub(1)?;
    Some((times[last / 2] + times[last.div_ceil(2)]) / 2)
}

/// Times a call of the CPU backend. Allocating its results and freeing them both count.
pub fn time_on_host<T>(call: impl FnOnce() -> Result<T>) -> Result<Timing> {
    let start = Instant::now();
    drop(black_box(call()?));
    Ok(Timing { host: start.elapsed(), device: None })
}

pub struct Clock {
    gpu: Gpu,
    timestamps: Option<Timestamps>,
}

impl Clock {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let has_timestamps = gpu.device().features().contains(wgpu::Features::TIMESTAMP_QUERY);
        let timestamps =
            catching(gpu, || Ok(has_timestamps.then(|| Timestamps::new(gpu.device()))))?;
        Ok(Self { gpu: gpu.clone(), timestamps })
    }

    /// Times commands of the caller's own, in one submission.
    pub fn time(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<Timing> {
        let Some(timestamps) = &self.timestamps else {
            return Ok(Timing { host: commands::run(&self.gpu, record)?, device: None });
        };
        let host = commands::run(&self.gpu, |encoder| {
            timestamps.write(0, encoder);
            record(encoder);
            timestamps.write(1, encoder);
        })?;
        Ok(Timing::new(host, timestamps.elapsed(&self.gpu)?))
    }

    /// Times a call that makes its own submissions. The device's time includes any gaps between
    /// them, and the wait for the first.
    pub fn time_call(&self, submit: impl FnOnce() -> crate::Result<()>) -> Result<Timing> {
        let (gpu, timestamps) = (&self.gpu, self.timestamps.as_ref());
        let host = catching(gpu, || {
            let [before, after] = [0, 1].map(|index| timestamps.map(|t| t.alone(index, gpu)));
            let stamp = |commands: Option<_>| commands.map(|one| gpu.queue().submit([one]));
            stamp(before);
            let start = Instant::now();
            submit()?;
            stamp(after);
            gpu.device().poll(wgpu::PollType::wait_indefinitely()).map_err(failure)?;
            Ok(start.elapsed())
        })?;
        gpu.check_jobs()?;
        Ok(Timing::new(host, timestamps.map(|t| t.elapsed(gpu)).transpose()?.flatten()))
    }
}

struct Timestamps {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readable: wgpu::Buffer,
    last_end: Cell<u64>,
}

impl Timestamps {
    fn new(device: &wgpu::Device) -> Self {
        let label = Some("timestamps");
        let buffer = |usage| {
            let size = size_of::<[u64; 2]>() as u64;
            let descriptor =
                wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false };
            device.create_buffer(&descriptor)
        };
        let queries = wgpu::QuerySetDescriptor { label, ty: wgpu::QueryType::Timestamp, count: 2 };
        Self {
            queries: device.create_query_set(&queries),
            resolved: buffer(BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC),
            readable: buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST),
            last_end: Cell::new(0),
        }
    }

    /// In an empty pass, since a timestamp outside any pass needs a further feature.
    fn write(&self, index: u32, encoder: &mut wgpu::CommandEncoder) {
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: None,
            end_of_pass_write_index: Some(index),
        });
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    }

    fn alone(&self, index: u32, gpu: &Gpu) -> wgpu::CommandBuffer {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        self.write(index, &mut encoder);
        encoder.finish()
    }

    /// In a submission of its own, which the host's time leaves out.
    fn elapsed(&self, gpu: &Gpu) -> Result<Option<Duration>> {
        commands::run(gpu, |encoder| {
            encoder.resolve_query_set(&self.queries, 0..2, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readable, 0, None);
            encoder.map_buffer_on_submit(&self.readable, wgpu::MapMode::Read, .., drop);
        })?;
        let [start, end]: [u64; 2] =
            bytemuck::pod_read_unaligned(&self.readable.get_mapped_range(..).map_err(failure)?);
        self.readable.unmap();
        // A driver may leave a timestamp as it was, or reset its counter between the two.
        if start == 0 || start < self.last_end.replace(end) || end <= start {
            return Ok(None);
        }
        let nanoseconds = (end - start) as f64 * f64::from(gpu.queue().get_timestamp_period());
        Ok(Some(Duration::from_nanos(nanoseconds.ceil() as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(host: u64, device: Option<u64>) -> Timing {
        Timing::new(Duration::from_micros(host), device.map(Duration::from_micros))
    }

    #[test]
    fn a_wait_before_the_call_is_not_the_devices_time() {
        assert_eq!(run(207, Some(212)).tightest(), Duration::from_micros(207));
        assert_eq!(run(207, Some(150)).tightest(), Duration::from_micros(150));
    }

    #[test]
    fn a_slow_run_that_alone_has_timestamps_does_not_pass_the_hosts_median() {
        let median = Timing::median(&[run(200, None), run(210, None), run(900, Some(850))]);
        assert_eq!([median.host, median.tightest()], [Duration::from_micros(210); 2]);
    }
}
