//! A cache behind a [`Stream`](crate::Stream): upload, step and read back.

use super::KvCache;
use super::step::StepTensors;
use crate::backend::{Pending, Streaming};
use crate::error::Result;
use crate::gpu::device::{Job, Supply};
use crate::gpu::tensor::Outputs;
use crate::paging::{Change, SavedSequence};
use crate::spec::{Inputs, Output, Request, Step};

impl Streaming for KvCache {
    fn push(&mut self, request: &Request<'_>, step: &Step) -> Result<Pending<Output>> {
        let (gpu, loan) = (self.gpu.clone(), self.gpu.loan());
        let columns = self.journal.expected.key_columns(step);
        let layouts = [Outputs::of_chunk(&step.chunk, |heads| step.per_key_shape(heads, columns))];
        let outputs = gpu.outputs_from(Supply::Zeroed(&loan), &layouts)?.remove(0);
        let (pending, binding) = gpu.releasing_on_error(|| {
            let admitted = self.admit(Change::of_step(step, &self.config), false, None)?;
            let inputs: Inputs<_> =
                gpu.upload_inputs([&request.inputs].into_iter(), &loan)?.remove(0);
            let tensors = StepTensors { chunk: step.chunk.clone(), inputs, outputs };
            let form = self.form(&tensors, step, admitted.most_pages);
            let workspace = self.workspace.with_steps_on_loan(&loan);
            let binding =
                self.bind_to(self.memory_for(&admitted), &tensors, step, form, &workspace)?;
            let mut sent = None;
            let record = |job: &mut Job<'_>| {
                loan.clear(job);
                sent = Some(self.record_job(&admitted, &binding.bound, job)?);
                Ok(())
            };
            let pending = gpu.submit_and_read_outputs(record, &[tensors.outputs])?;
            self.note(admitted, sent.expect("it was recorded"));
            Ok((pending, binding))
        })?;
        let (pending, stats) = (loan.repay_after(pending), request.problem.stats());
        let (kernel, passed_over) = (binding.kernel.to_string(), binding.passed_over);
        Ok(Box::pin(
            async move { pending.await?.remove(0).into_output(stats, kernel, &passed_over) },
        ))
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.edit(Change::Fork { from, to }, None, None)
    }

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()> {
        self.edit(Change::Truncate { sequence, tokens }, None, None)
    }

    fn save(&mut self, sequence: usize) -> Result<Pending<SavedSequence>> {
        self.start_saving(sequence)
    }

    fn resume(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()> {
        self.edit(Change::Resume { sequence, extent: saved.extent }, Some(saved), None)
    }

    fn bytes(&self) -> u64 {
        self.memory.bytes()
    }
}
