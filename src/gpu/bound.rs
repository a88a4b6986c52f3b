//! A schedule with its pipelines, buffers and bind groups: all that recording needs.

use super::schedule::{BufferId, Placed, Schedule};
use super::segment::{job_bytes, write_job};
use super::{DeviceTensor, Gpu};
use crate::{Error, Result};
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use wgpu::BufferUsages;

/// A [`Plan`](crate::Plan) bound to tensors, ready to record any number of times.
///
/// It is a list of steps, each one dispatch over ranges of buffers.
#[derive(Clone, Debug)]
pub struct Bound {
    steps: Vec<Step>,
    extra_bytes: u64,
    most_work: u64,
}

#[derive(Clone, Debug)]
struct Step {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    grid: [u32; 2],
    work: u64,
}

impl Bound {
    /// Records every step. It makes no buffer, submits nothing and waits for nothing.
    ///
    /// For a job that may take a second or more, see [`Gpu::submit`] and
    /// [`submissions`](Self::submissions).
    pub fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        record(&self.steps, encoder);
    }

    /// How many steps there are.
    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    /// The steps in runs that each stay well under a desktop's 2-second GPU watchdog, by an estimate
    /// for a slow GPU of this device's kind. There is at least one.
    pub fn submissions(&self) -> Vec<Range<usize>> {
        let (mut runs, mut start, mut work) = (Vec::new(), 0, 0);
        for (index, step) in self.steps.iter().enumerate() {
            if index > start && work + step.work > self.most_work {
                runs.push(start..index);
                (start, work) = (index, 0);
            }
            work += step.work;
        }
        runs.push(start..self.steps.len());
        runs
    }

    /// Records some of the steps, such as one of the [`submissions`](Self::submissions).
    ///
    /// Steps must run in order. The bindings of one plan share its scratch memory, so run all the
    /// steps of one before the first of another.
    pub fn record_steps(
        &self,
        steps: Range<usize>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        Error::check_range("steps", &steps, self.steps())?;
        record(&self.steps[steps], encoder);
        Ok(())
    }

    /// Device memory that it uses beyond the inputs and outputs.
    ///
    /// That is at most 32 MiB of scratch memory at any length, under 1 KiB a step, and an f32 copy
    /// of any temperatures, sinks, slopes and lengths. The per-key statistics add 8 bytes a row.
    /// Gradients add about `Dv + 8` words a row, and as much again without `saved`.
    pub fn extra_bytes(&self) -> u64 {
        self.extra_bytes
    }
}

fn record(steps: &[Step], encoder: &mut wgpu::CommandEncoder) {
    let descriptor =
        wgpu::ComputePassDescriptor { label: Some("attnscope"), timestamp_writes: None };
    let mut pass = encoder.begin_compute_pass(&descriptor);
    for Step { pipeline, bind_group, grid, .. } in steps {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, bind_group, &[]);
        pass.dispatch_workgroups(grid[0], grid[1], 1);
    }
}

/// Numbers the caller's buffers, which is all that a schedule knows of them.
#[derive(Default)]
pub(super) struct Buffers(Vec<wgpu::Buffer>);

impl Buffers {
    pub fn place(&mut self, tensor: &DeviceTensor) -> Placed {
        let buffer =
            self.0.iter().rposition(|known| known == tensor.buffer()).unwrap_or_else(|| {
                self.0.push(tensor.buffer().clone());
                self.0.len() - 1
            });
        Placed { buffer, offset: tensor.offset(), layout: tensor.layout().clone() }
    }
}

/// The library's own buffers, made on first use. They hold nothing from one run to the next.
#[derive(Debug, Default)]
pub(super) struct Workspace(Mutex<HashMap<BufferId, wgpu::Buffer>>);

impl Workspace {
    fn get(&self, gpu: &Gpu, id: BufferId, bytes: u64) -> Result<wgpu::Buffer> {
        let mut buffers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if buffers.get(&id).is_none_or(|buffer| buffer.size() < bytes) {
            buffers.insert(id, gpu.buffer("scratch memory", bytes, BufferUsages::STORAGE)?);
        }
        Ok(buffers[&id].clone())
    }
}

impl Gpu {
    pub(super) fn bind(
        &self,
        schedule: &Schedule,
        callers: &Buffers,
        workspace: &Workspace,
    ) -> Result<Bound> {
        for shader in &schedule.spares {
            self.pipeline(shader)?;
        }
        let (jobs, job_ranges) = self.upload_jobs(schedule)?;
        let mut own = HashMap::new();
        let ranges = schedule.steps.iter().flat_map(|step| &step.ranges);
        for (id, range) in ranges.filter(|(id, _)| !matches!(id, BufferId::Caller(_))) {
            own.entry(*id).and_modify(|bytes| *bytes = range.end.max(*bytes)).or_insert(range.end);
        }
        let buffer = |id: BufferId| match id {
            BufferId::Caller(index) => Ok(callers.0[index].clone()),
            _ => workspace.get(self, id, own[&id]),
        };

        let mut steps = Vec::with_capacity(schedule.steps.len());
        for (step, job) in schedule.steps.iter().zip(&job_ranges) {
            if self.info().backend == wgpu::Backend::BrowserWebGpu && step.has_aliased_writes() {
                let found = "a buffer that an input or another output has a range of too, overlapping or within 256 bytes";
                return Err(Error::argument(
                    "outputs",
                    found,
                    "buffers of their own, in a browser",
                ));
            }
            let pipeline = self.pipeline(&step.shader)?;
            let buffers =
                step.ranges.iter().map(|(id, _)| buffer(*id)).collect::<Result<Vec<_>>>()?;
            let mut entries = vec![entry(0, &jobs, job)];
            for ((binding, buffer), (_, range)) in
                step.shader.bindings.iter().zip(&buffers).zip(&step.ranges)
            {
                entries.push(entry(binding.role.binding(), buffer, range));
            }
            let name = step.shader.source.name;
            let descriptor = wgpu::BindGroupDescriptor {
                label: Some(name),
                layout: &pipeline.layout,
                entries: &entries,
            };
            let bind_group =
                self.catching(name, || self.device().create_bind_group(&descriptor))?;
            let rows =
                step.groups.div_ceil(self.limits().max_compute_workgroups_per_dimension).max(1);
            steps.push(Step {
                pipeline: pipeline.pipeline,
                bind_group,
                grid: [step.groups.div_ceil(rows), rows],
                work: step.work,
            });
        }
        let extra_bytes = jobs.size() + own.values().sum::<u64>();
        Ok(Bound { steps, extra_bytes, most_work: self.shared.hardware.most_work })
    }

    /// Each step has a range of its own, since queue writes all land before a submission runs.
    fn upload_jobs(&self, schedule: &Schedule) -> Result<(wgpu::Buffer, Vec<Range<u64>>)> {
        let alignment = self.limits().min_uniform_buffer_offset_alignment as usize;
        let (mut bytes, mut ranges) = (Vec::new(), Vec::new());
        for step in &schedule.steps {
            bytes.resize(bytes.len().next_multiple_of(alignment), 0);
            ranges.push(bytes.len() as u64..bytes.len() as u64 + job_bytes(step.capacity));
            write_job(&step.segments(), step.groups, &mut bytes);
        }
        let size = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        let buffer =
            self.buffer("the list of steps", size, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        self.catching("the list of steps", || self.queue().write_buffer(&buffer, 0, &bytes))?;
        Ok((buffer, ranges))
    }
}

fn entry<'a>(
    binding: u32,
    buffer: &'a wgpu::Buffer,
    range: &Range<u64>,
) -> wgpu::BindGroupEntry<'a> {
    let size = NonZeroU64::new(range.end - range.start);
    let resource =
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: range.start, size });
    wgpu::BindGroupEntry { binding, resource }
}
