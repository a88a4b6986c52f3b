//! The device's own copy bandwidth and multiply-add rate, which a case's rates are set against.

mod cpu;

use super::buffers;
use super::clock::Clock;
use super::commands::catching;
use crate::front_end::{Context, Random, Result};
use crate::{DType, Gpu, wgpu};
use std::time::{Duration, Instant};

/// In a workgroup of either shader.
const THREADS: u64 = 256;
/// Threads, turns, steps, chains, and two operations a step, as in `multiply_add.wgsl`.
const FLOPS_PER_GROUP: u64 = THREADS * 128 * 32 * 12 * 2;
/// Long enough that starting and ending a dispatch count for little.
const LONG_RUN: Duration = Duration::from_millis(8);
const MOST_GROUPS: u32 = 1 << 15;
const SMALLEST_COPY: u64 = 16 << 20;

/// The rates that a device reaches on the simplest work, which a case's rates are set against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    /// The bandwidth of a large copy, counting the bytes read and the bytes written.
    pub copy_gb_per_s: f64,
    /// The rate of f32 multiply-adds in registers, at two operations each.
    pub fma_gflops: f64,
}

impl Peaks {
    /// Runs copies and multiply-adds on the device, and takes the fastest of each.
    pub fn measure(gpu: &Gpu) -> Result<Self> {
        // Hardware needs the time to raise its clocks.
        let budget = Duration::from_millis(if gpu.is_software() { 30 } else { 120 });
        let timer = PeakTimer { gpu, clock: Clock::new(gpu)?, budget };
        Ok(Self {
            fma_gflops: timer.multiply_adds().context("cannot measure the multiply-add rate")?,
            copy_gb_per_s: timer.largest_copy().context("cannot measure the copy bandwidth")?,
        })
    }
}

/// Billions a second.
pub fn rate(amount: f64, time: Duration) -> f64 {
    amount / time.as_secs_f64() / 1e9
}

struct PeakTimer<'a> {
    gpu: &'a Gpu,
    clock: Clock,
    /// How long each measurement is repeated for.
    budget: Duration,
}

impl PeakTimer<'_> {
    fn multiply_adds(&self) -> Result<f64> {
        let result = buffers::buffer(self.gpu, 4)?;
        let shader = Shader::new(self.gpu, wgpu::include_wgsl!("multiply_add.wgsl"), &[&result])?;
        let time = |groups| self.time(&result, |encoder| shader.record(encoder, [groups, 1]));
        // A driver may compile on first use, which would pass for a long run.
        time(1)?;
        let mut groups = 8;
        while groups < MOST_GROUPS && time(groups)? < LONG_RUN {
            groups *= 2;
        }
        let fastest = self.fastest(&result, |encoder| shader.record(encoder, [groups, 1]))?;
        Ok(rate((u64::from(groups) * FLOPS_PER_GROUP) as f64, fastest))
    }

    /// The buffers should be far larger than any cache, as far as the device has room.
    fn largest_copy(&self) -> Result<f64> {
        let limits = self.gpu.device().limits();
        let allowed = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let wanted: u64 = if self.gpu.is_software() { 64 << 20 } else { 512 << 20 };
        let mut bytes = 1 << wanted.min(allowed).ilog2();
        loop {
            match self.copy(bytes) {
                Err(error) if error.does_not_fit() && bytes > SMALLEST_COPY => bytes /= 2,
                outcome => return outcome,
            }
        }
    }

    /// `bytes` is a power of two.
    fn copy(&self, bytes: u64) -> Result<f64> {
        let (from, to) = (buffers::buffer(self.gpu, bytes)?, buffers::buffer(self.gpu, bytes)?);
        // Some devices compress zeros.
        buffers::fill(self.gpu, &from, DType::F32, &mut Random::new())?;
        let by_command =
            self.fastest(&to, |encoder| encoder.copy_buffer_to_buffer(&from, 0, &to, 0, bytes))?;

        let shader = Shader::new(self.gpu, wgpu::include_wgsl!("copy.wgsl"), &[&from, &to])?;
        let groups = bytes.div_ceil(16 * THREADS) as u32;
        let grid = [groups.min(MOST_GROUPS), groups.div_ceil(MOST_GROUPS)];
        let by_shader = self.fastest(&to, |encoder| shader.record(encoder, grid))?;
        Ok(rate(2.0 * bytes as f64, by_command.min(by_shader)))
    }

    /// A run that the driver dropped would pass for a very fast one.
    fn time(
        &self,
        written: &wgpu::Buffer,
        record: impl Fn(&mut wgpu::CommandEncoder),
    ) -> Result<Duration> {
        Ok(buffers::checking_it_ran(self.gpu, written, || self.clock.time(record))?.tightest())
    }

    /// Of at least two runs, since the first may also compile or touch new pages.
    fn fastest(
        &self,
        written: &wgpu::Buffer,
        record: impl Fn(&mut wgpu::CommandEncoder),
    ) -> Result<Duration> {
        let mut fastest = self.time(written, &record)?;
        let start = Instant::now();
        loop {
            fastest = fastest.min(self.time(written, &record)?);
            if start.elapsed() >= self.budget {
                return Ok(fastest);
            }
        }
    }
}

/// A pipeline with its buffers bound in order.
struct Shader {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
}

impl Shader {
    fn new(
        gpu: &Gpu,
        source: wgpu::ShaderModuleDescriptor<'_>,
        buffers: &[&wgpu::Buffer],
    ) -> Result<Self> {
        let (device, label) = (gpu.device(), source.label);
        let entries: Vec<_> = (0..)
            .zip(buffers)
            .map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: buffer.as_entire_binding(),
            })
            .collect();
        catching(gpu, || {
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: None,
                module: &device.create_shader_module(source),
                entry_point: Some("main"),
                compilation_options: Default::default(),
                cache: None,
            });
            let layout = &pipeline.get_bind_group_layout(0);
            let descriptor = wgpu::BindGroupDescriptor { label, layout, entries: &entries };
            Ok(Self { bind_group: device.create_bind_group(&descriptor), pipeline })
        })
    }

    fn record(&self, encoder: &mut wgpu::CommandEncoder, [x, y]: [u32; 2]) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(x, y, 1);
    }
}
