//! Scratch memory, and who may use it when.
//!
//! It carries a job's state from step to step. Jobs that each run as one pass can share it, since a
//! queue runs one pass at a time. A job in parts needs memory that nothing writes between them.

use super::Gpu;
use super::pool::{Loan, Supply};
use crate::error::Result;
use crate::gpu::dispatch::BufferId;
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use wgpu::BufferUsages;

/// One set of the library's own buffers, made on first use. They hold nothing from run to run.
#[derive(Debug, Default)]
pub struct Memory(Mutex<HashMap<BufferId, wgpu::Buffer>>);

impl Memory {
    pub fn get(
        &self,
        gpu: &Gpu,
        supply: Supply<'_>,
        id: BufferId,
        bytes: u64,
    ) -> Result<wgpu::Buffer> {
        let mut buffers = self.0.lock();
        if buffers.get(&id).is_none_or(|buffer| buffer.size() < bytes) {
            let usage = BufferUsages::STORAGE | BufferUsages::COPY_DST;
            buffers.insert(id, gpu.supply(supply, "scratch memory", bytes, usage)?);
        }
        Ok(buffers[&id].clone())
    }
}

/// What the bindings of a plan share, or the caches of a `Gpu`.
#[derive(Debug, Default)]
pub struct Scratch {
    pub usual: Memory,
    spare: Memory,
    turn: Mutex<()>,
    /// Whether a caller's encoder has used `usual`. That may be submitted at any moment.
    is_recorded: AtomicBool,
}

impl Scratch {
    /// To be held until the library has submitted the last part of a job.
    pub fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock()
    }

    /// Before `usual` goes into a caller's encoder. The first call lets a job in parts leave it.
    pub fn lend_to_caller(&self) {
        if !self.is_recorded.load(SeqCst) {
            let _turn = self.turn();
            self.is_recorded.store(true, SeqCst);
        }
    }

    /// Where the library must run a job in parts, if `usual` is not safe for that.
    pub fn out_of_callers_reach(&self) -> Option<&Memory> {
        self.is_recorded.load(SeqCst).then_some(&self.spare)
    }
}

/// Where a binding gets the library's own buffers.
#[derive(Debug, Default)]
pub struct Workspace {
    pub scratch: Arc<Scratch>,
    /// A host call borrows these.
    pub scratch_loan: Option<Arc<Loan>>,
    pub steps_loan: Option<Arc<Loan>>,
}

impl Workspace {
    pub fn on_loan(loan: &Arc<Loan>) -> Self {
        Self { scratch_loan: Some(loan.clone()), ..Self::default().with_steps_on_loan(loan) }
    }

    /// The same scratch memory, for a binding that does not outlive the loan.
    pub fn with_steps_on_loan(&self, loan: &Arc<Loan>) -> Self {
        Self { scratch: self.scratch.clone(), scratch_loan: None, steps_loan: Some(loan.clone()) }
    }
}
