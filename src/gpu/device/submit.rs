//! Sends the library's own work to the queue.

use super::Gpu;
use super::ledger::Ledger;
use crate::error::Result;
use std::sync::PoisonError;
use wgpu::{CommandEncoder, SubmissionIndex};

/// Work that the library submits itself.
pub(crate) struct Job<'a> {
    pub gpu: &'a Gpu,
    pub ledger: &'a Ledger,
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
}

impl Gpu {
    /// Returns what `record` does, the last submission, and the signatures sent up to that.
    pub(crate) fn submit_with<T>(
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

    pub(crate) fn encoder(&self) -> CommandEncoder {
        self.device().create_command_encoder(&Default::default())
    }
}
