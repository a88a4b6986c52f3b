//! Sends work to the queue in submissions short enough for a desktop's GPU watchdog.

use super::{Bound, Gpu};
use crate::Result;
use std::sync::PoisonError;
use wgpu::{CommandEncoder, SubmissionIndex};

impl Gpu {
    /// Submits a bound plan, and does not wait for it.
    ///
    /// A long job goes in several submissions, so that none runs into the system's GPU watchdog.
    /// Threads may share a plan this way, since the steps of two calls never interleave.
    pub fn submit(&self, bound: &Bound) -> Result<()> {
        self.check_owner("bound", bound.owner)?;
        self.submit_with(|encoder| self.record_in_parts(bound, encoder)).map(drop)
    }

    pub(super) fn submit_with(
        &self,
        record: impl FnOnce(&mut CommandEncoder) -> Result<()>,
    ) -> Result<SubmissionIndex> {
        // Scratch memory holds a call's state from one of its submissions to the next.
        let _alone = self.shared.submitting.lock().unwrap_or_else(PoisonError::into_inner);
        self.catching("a submission", || {
            let mut encoder = self.encoder();
            record(&mut encoder)?;
            Ok(self.queue().submit([encoder.finish()]))
        })?
    }

    /// Within `submit_with`: submits all but the last part, which stays in `encoder`.
    pub(super) fn record_in_parts(
        &self,
        bound: &Bound,
        encoder: &mut CommandEncoder,
    ) -> Result<()> {
        for (index, steps) in bound.submissions().into_iter().enumerate() {
            if index > 0 {
                self.queue().submit([std::mem::replace(encoder, self.encoder()).finish()]);
            }
            bound.record_steps(steps, encoder)?;
        }
        Ok(())
    }

    fn encoder(&self) -> CommandEncoder {
        self.device().create_command_encoder(&Default::default())
    }
}
