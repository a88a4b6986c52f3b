//! Submits a bound plan in parts that are short enough for a desktop's GPU watchdog.

use super::bound::{Bound, Step, record_signed};
use crate::error::Result;
use crate::gpu::device::{Gpu, Job};

impl Job<'_> {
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
        self.shared.owner.check("bound", &bound.gpu.shared.owner)?;
        let _turn = bound.scratch.turn();
        self.submit_with(|job| job.record_in_parts(bound)).map(drop)
    }
}
