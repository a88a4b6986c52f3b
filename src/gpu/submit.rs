//! Sends work to the queue in submissions short enough for a desktop's GPU watchdog.

use super::bound::{Step, record_signed};
use super::ledger::Ledger;
use super::{Bound, Gpu};
use crate::Result;
use std::sync::PoisonError;
use wgpu::{CommandEncoder, SubmissionIndex};

/// Work that the library submits itself.
pub(super) struct Job<'a> {
    gpu: &'a Gpu,
    ledger: &'a Ledger,
    /// The part that has yet to be submitted.
    pub encoder: CommandEncoder,
    pub signatures: u32,
}

impl Job<'_> {
    /// For the copies and clears that were just recorded. Steps must follow.
    pub fn sign_copies(&mut self) {
        self.ledger.sign_copies(&mut self.encoder);
        self.signatures += 1;
    }

    pub fn record(&mut self, steps: &[Step]) {
        record_signed(steps, self.ledger, &mut self.encoder);
        self.signatures += 1;
    }

    /// Submits all but the last part, which stays in `encoder`. If a caller can reach the binding's
    /// scratch memory, its turn must be held.
    pub fn record_in_parts(&mut self, bound: &Bound) -> Result<()> {
        let parts = bound.submissions();
        let spare = bound.scratch.out_of_callers_reach().filter(|_| parts.len() > 1);
        let moved = spare.map(|memory| self.gpu.rebind(&bound.steps, memory)).transpose()?;
        let all = moved.as_ref().unwrap_or(&bound.steps);
        for (index, steps) in parts.into_iter().enumerate() {
            if index > 0 {
                let part = std::mem::replace(&mut self.encoder, self.gpu.encoder());
                self.gpu.send_signed(part, std::mem::take(&mut self.signatures))?;
            }
            self.record(&all[steps]);
        }
        Ok(())
    }
}

impl Gpu {
    /// Submits a bound plan, and does not wait for it.
    ///
    /// A long job goes in several submissions, so that none runs into the system's GPU watchdog.
    /// Other threads may submit or record bindings of the same plan meanwhile.
    pub fn submit(&self, bound: &Bound) -> Result<()> {
        self.check_owner("bound", &bound.gpu.shared.owner)?;
        let _turn = bound.scratch.turn();
        self.submit_with(|job| job.record_in_parts(bound)).map(drop)
    }

    /// Returns what `record` does, the last submission, and the signatures sent up to that.
    pub(super) fn submit_with<T>(
        &self,
        record: impl FnOnce(&mut Job<'_>) -> Result<T>,
    ) -> Result<(T, SubmissionIndex, u32)> {
        // Scratch memory holds a call's state from one of its submissions to the next.
        let _alone = self.shared.submitting.lock().unwrap_or_else(PoisonError::into_inner);
        let ledger = self.ledger()?;
        self.catching("a submission", || {
            let mut job = Job { gpu: self, ledger, encoder: self.encoder(), signatures: 0 };
            let recorded = record(&mut job)?;
            let (index, sent) = self.send_signed(job.encoder, job.signatures)?;
            Ok((recorded, index, sent))
        })?
    }

    pub(super) fn encoder(&self) -> CommandEncoder {
        self.device().create_command_encoder(&Default::default())
    }
}
