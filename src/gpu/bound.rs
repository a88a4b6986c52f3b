//! A schedule with its pipelines and bind groups: all that recording needs.

use super::ledger::Ledger;
use super::owner::Owner;
use crate::{Error, Result};
use std::ops::Range;
use std::sync::Arc;

/// A [`Plan`](crate::Plan) bound to tensors, ready to record any number of times.
///
/// It is a list of steps, each one dispatch over ranges of buffers.
#[derive(Clone, Debug)]
pub struct Bound {
    pub(super) steps: Vec<Step>,
    pub(super) extra_bytes: u64,
    pub(super) most_work: u64,
    pub(super) owner: Owner,
    pub(super) ledger: Arc<Ledger>,
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
    pub grid: [u32; 2],
    pub work: u64,
}

impl Bound {
    /// Records every step. It makes no buffer, submits nothing and waits for nothing.
    ///
    /// For a job that may take a second or more, see [`Gpu::submit`](crate::Gpu::submit) and
    /// [`submissions`](Self::submissions). [`Gpu::check_jobs`](crate::Gpu::check_jobs) tells whether
    /// it ran.
    pub fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        record_for_caller(&self.steps, &self.ledger, encoder);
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
    /// Steps must run in order. The bindings of one plan share its scratch memory, so run all the
    /// steps of one before the first of another.
    pub fn record_steps(
        &self,
        steps: Range<usize>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        Error::check_range("steps", &steps, self.steps())?;
        record_for_caller(&self.steps[steps], &self.ledger, encoder);
        Ok(())
    }

    /// Device memory that it uses beyond the inputs and outputs.
    ///
    /// That is at most 96 MiB of scratch memory at any length (32 on a software driver), under 1 KiB a step, and an f32 copy
    /// of any temperatures, sinks, slopes and lengths. The per-key statistics add 8 bytes a row.
    /// Gradients add about `Dv + 11` words a row, and as much again without `saved`.
    pub fn extra_bytes(&self) -> u64 {
        self.extra_bytes
    }
}

pub(super) fn record_for_caller(
    steps: &[Step],
    ledger: &Ledger,
    encoder: &mut wgpu::CommandEncoder,
) {
    record_signed(steps, ledger, encoder);
    ledger.expect_from(encoder);
}

pub(super) fn record_signed(steps: &[Step], ledger: &Ledger, encoder: &mut wgpu::CommandEncoder) {
    let descriptor =
        wgpu::ComputePassDescriptor { label: Some("attnscope"), timestamp_writes: None };
    let mut pass = encoder.begin_compute_pass(&descriptor);
    for Step { pipeline, bind_group, grid, .. } in steps {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, bind_group, &[]);
        pass.dispatch_workgroups(grid[0], grid[1], 1);
    }
    ledger.sign_pass(pass);
}
