//! Gives a schedule its pipelines, scratch memory and bind groups.

use super::bound::{Binding, Bound, Step};
use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Memory, Supply, Workspace};
use crate::gpu::dispatch::{BufferId, Placed};
use crate::gpu::schedule::{self, Schedule};
use crate::gpu::tensor::DeviceTensor;
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;
use wgpu::BufferUsages;

/// Numbers the caller's buffers, which is all that a schedule knows of them.
#[derive(Default)]
pub(crate) struct Buffers(Vec<wgpu::Buffer>);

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

impl Gpu {
    pub(crate) fn bind(
        &self,
        schedule: &Schedule,
        callers: &Buffers,
        workspace: &Workspace,
    ) -> Result<Bound> {
        for shader in &schedule.spares {
            self.pipeline(shader)?;
        }
        let supply = workspace.steps_loan.as_deref().map_or(Supply::New, Supply::Overwritten);
        let pace = self.pace_for(schedule)?;
        let mut parts = Vec::with_capacity(schedule.steps.len());
        for step in &schedule.steps {
            let ranges = pace.parts(&self.shared.hardware, step.groups, step.work);
            parts.extend(ranges.into_iter().map(|groups| (step, groups)));
        }
        let (jobs, job_ranges) = self.upload_jobs(&parts, supply)?;
        let own = scratch_sizes(schedule.steps.iter().flat_map(|step| step.ranges.iter().cloned()));
        let scratch_supply = workspace.scratch_loan.as_deref().map_or(Supply::New, Supply::Zeroed);
        let buffer = |id: BufferId| match id {
            BufferId::Caller(index) => Ok(callers.0[index].clone()),
            _ => workspace.scratch.usual.get(self, scratch_supply, id, own[&id]),
        };

        let mut steps = Vec::with_capacity(parts.len());
        for ((step, groups), job) in parts.iter().zip(&job_ranges) {
            if self.info().backend == wgpu::Backend::BrowserWebGpu && step.has_aliased_writes() {
                let found = "a buffer that an input or another output has a range of too, overlapping or within 256 bytes";
                return Err(Error::argument(
                    "outputs",
                    found,
                    "buffers of their own, in a browser",
                ));
            }
            let pipeline = self.pipeline(&step.shader)?;
            let mut bindings =
                vec![Binding { index: 0, id: None, buffer: jobs.clone(), range: job.clone() }];
            for ((id, range), index) in step.ranges.iter().zip(1..) {
                let buffer = buffer(*id)?;
                bindings.push(Binding { index, id: Some(*id), buffer, range: range.clone() });
            }
            let name = step.shader.source.name();
            let groups = groups.len() as u32;
            let rows = groups.div_ceil(self.limits().max_compute_workgroups_per_dimension).max(1);
            steps.push(Step {
                name,
                bind_group: self.bind_group(name, &pipeline.layout, &bindings)?,
                pipeline,
                bindings,
                grid: [groups.div_ceil(rows), rows],
                work: step.work.total / u64::from(step.groups.max(1)) * u64::from(groups),
            });
        }
        let extra_bytes = jobs.size() + own.values().sum::<u64>();
        Ok(Bound {
            gpu: self.clone(),
            steps,
            scratch: workspace.scratch.clone(),
            on_own_scratch: Arc::default(),
            extra_bytes,
            most_work: pace.usual,
            ledger: self.ledger()?.clone(),
        })
    }

    /// The same steps on other scratch memory.
    pub(crate) fn rebind(&self, steps: &[Step], memory: &Memory) -> Result<Vec<Step>> {
        let bindings = steps.iter().flat_map(|step| &step.bindings);
        let own = scratch_sizes(bindings.filter_map(|used| Some((used.id?, used.range.clone()))));
        let mut steps = steps.to_vec();
        for step in &mut steps {
            for binding in &mut step.bindings {
                if let Some((&id, &bytes)) = binding.id.and_then(|id| own.get_key_value(&id)) {
                    binding.buffer = memory.get(self, Supply::New, id, bytes)?;
                }
            }
            step.bind_group = self.bind_group(step.name, &step.pipeline.layout, &step.bindings)?;
        }
        Ok(steps)
    }

    pub(super) fn bind_group(
        &self,
        name: &str,
        layout: &wgpu::BindGroupLayout,
        bindings: &[Binding],
    ) -> Result<wgpu::BindGroup> {
        let entries = &bindings.iter().map(entry).collect::<Vec<_>>();
        let descriptor = wgpu::BindGroupDescriptor { label: Some(name), layout, entries };
        self.catching(name, || self.device().create_bind_group(&descriptor))
    }

    /// Each step has a range of its own, since queue writes all land before a submission runs.
    fn upload_jobs(
        &self,
        parts: &[(&schedule::Step, Range<u32>)],
        supply: Supply<'_>,
    ) -> Result<(wgpu::Buffer, Vec<Range<u64>>)> {
        let alignment = self.limits().min_uniform_buffer_offset_alignment as usize;
        let (mut bytes, mut ranges) = (Vec::new(), Vec::new());
        for (step, groups) in parts {
            bytes.resize(bytes.len().next_multiple_of(alignment), 0);
            ranges.push(bytes.len() as u64..bytes.len() as u64 + step.job_bytes());
            step.write_job(groups, &mut bytes);
        }
        let size = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let buffer = self.supply(supply, "the list of steps", size, usage)?;
        self.write_signed("the list of steps", || self.queue().write_buffer(&buffer, 0, &bytes))?;
        Ok((buffer, ranges))
    }
}

/// The bytes that these ranges need of each of the library's own buffers.
fn scratch_sizes(ranges: impl Iterator<Item = (BufferId, Range<u64>)>) -> HashMap<BufferId, u64> {
    let mut sizes = HashMap::new();
    for (id, range) in ranges.filter(|(id, _)| !matches!(id, BufferId::Caller(_))) {
        sizes.entry(id).and_modify(|bytes| *bytes = range.end.max(*bytes)).or_insert(range.end);
    }
    sizes
}

fn entry(Binding { index, buffer, range, .. }: &Binding) -> wgpu::BindGroupEntry<'_> {
    let size = NonZeroU64::new(range.end - range.start);
    let resource =
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: range.start, size });
    wgpu::BindGroupEntry { binding: *index, resource }
}
