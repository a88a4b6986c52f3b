//! A schedule with its pipelines and bind groups: all that recording needs.

use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Ledger, Memory, Pipeline, Scratch};
use crate::gpu::dispatch::BufferId;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// A [`Plan`](crate::Plan) bound to tensors, ready to record any number of times.
///
/// It is a list of steps, each one dispatch over ranges of buffers.
#[derive(Clone, Debug)]
pub struct Bound {
    pub(crate) gpu: Gpu,
    pub(crate) steps: Vec<Step>,
    pub(crate) scratch: Arc<Scratch>,
    /// The steps again, once the caller has recorded them in parts.
    pub(crate) on_own_scratch: Arc<OnceLock<Vec<Step>>>,
    pub(crate) extra_bytes: u64,
    pub(crate) most_work: u64,
    pub(crate) ledger: Arc<Ledger>,
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub name: &'static str,
    pub pipeline: Pipeline,
    pub bindings: Vec<Binding>,
    pub bind_group: wgpu::BindGroup,
    pub grid: [u32; 2],
    pub work: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub index: u32,
    /// None for the list of steps.
    pub id: Option<BufferId>,
    pub buffer: wgpu::Buffer,
    pub range: Range<u64>,
}

impl Bound {
    /// Records every step. It makes no buffer, submits nothing and never waits for the device.
    ///
    /// For a job that may take a second or more, see [`Gpu::submit`](crate::Gpu::submit) and
    /// [`submissions`](Self::submissions). [`Gpu::check_jobs`](crate::Gpu::check_jobs) tells whether
    /// it ran.
    pub fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        self.scratch.lend_to_caller();
        record_for_caller(&self.steps, &self.ledger, encoder);
    }

    /// [`record`](Self::record), into a pass of your own. It changes the pass's pipeline and bind
    /// group 0, so set yours again afterwards.
    pub fn record_in_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        self.scratch.lend_to_caller();
        dispatch_signed(&self.steps, &self.ledger, pass);
        self.ledger.expect_from_pass(pass);
    }

    /// Leaves proof of the copies that were just recorded after it.
    pub(crate) fn sign_copies(&self, encoder: &mut wgpu::CommandEncoder) {
        self.ledger.sign_copies(encoder);
        self.ledger.expect_from(encoder);
        record_for_caller(&[], &self.ledger, encoder);
    }

    /// The same steps, with another buffer of the same size in place of one of the caller's.
    pub(crate) fn replacing(&self, old: &wgpu::Buffer, new: &wgpu::Buffer) -> Result<Self> {
        let mut steps = self.steps.clone();
        for step in steps.iter_mut() {
            if let Some(binding) = step.bindings.iter_mut().find(|binding| binding.buffer == *old) {
                binding.buffer = new.clone();
                step.bind_group =
                    self.gpu.bind_group(step.name, &step.pipeline.layout, &step.bindings)?;
            }
        }
        let (gpu, scratch, ledger) = (self.gpu.clone(), self.scratch.clone(), self.ledger.clone());
        Ok(Self { gpu, steps, scratch, on_own_scratch: Arc::default(), ledger, ..*self })
    }

    /// How many steps there are.
    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    /// The steps in runs that each stay well under a desktop's 2-second GPU watchdog, at the speed
    /// that this device was timed at. There is at least one.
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
    /// A binding's steps must run in order, and any other work may come between them. For that,
    /// the first call with only some of the steps gives this binding scratch memory of its own.
    pub fn record_steps(
        &self,
        steps: Range<usize>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        Error::check_range("steps", &steps, self.steps())?;
        if steps.len() == self.steps() {
            self.record(encoder);
            return Ok(());
        }
        let own = match self.on_own_scratch.get() {
            Some(own) => own,
            None => {
                let made = self.gpu.rebind(&self.steps, &Memory::default())?;
                self.on_own_scratch.get_or_init(|| made)
            }
        };
        record_for_caller(&own[steps], &self.ledger, encoder);
        Ok(())
    }

    /// Device memory that it uses beyond the inputs and outputs.
    ///
    /// That is at most 96 MiB of scratch memory at any length (32 on a software driver), under 1 KiB a step, and an f32 copy
    /// of any temperatures, sinks, slopes, lengths, starts and page table. The per-key statistics add 8 bytes a row, and so may a bias.
    /// Gradients add about `Dv + 11` words a row, and as much again without `saved`.
    ///
    /// The bindings of a plan share that scratch memory, but see [`record_steps`](Self::record_steps).
    pub fn extra_bytes(&self) -> u64 {
        self.extra_bytes
    }
}

fn record_for_caller(steps: &[Step], ledger: &Ledger, encoder: &mut wgpu::CommandEncoder) {
    record_signed(steps, ledger, encoder);
    ledger.expect_from(encoder);
}

pub(super) fn record_signed(steps: &[Step], ledger: &Ledger, encoder: &mut wgpu::CommandEncoder) {
    let descriptor =
        wgpu::ComputePassDescriptor { label: Some("attnscope"), timestamp_writes: None };
    dispatch_signed(steps, ledger, &mut encoder.begin_compute_pass(&descriptor));
}

fn dispatch_signed(steps: &[Step], ledger: &Ledger, pass: &mut wgpu::ComputePass<'_>) {
    for Step { pipeline, bind_group, grid, .. } in steps {
        pass.set_pipeline(&pipeline.pipeline);
        pass.set_bind_group(0, bind_group, &[]);
        pass.dispatch_workgroups(grid[0], grid[1], 1);
    }
    ledger.sign_pass(pass);
}
