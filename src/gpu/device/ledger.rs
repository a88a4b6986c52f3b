//! Proves that work ran. wgpu takes a failed Metal command buffer for a completed one.
//!
//! Each native command buffer that holds our work also signs a ledger on the device. The host
//! counts the signatures that it sent, and every read brings the ledger back to compare.

use super::Gpu;
use super::pool::Supply;
use crate::error::{Error, Result};
use crate::gpu::tensor::DeviceTensor;
use crate::spec::{DType, Layout, Tensor};
use bytemuck::{Pod, Zeroable};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use wgpu::{CommandEncoder, ComputePass, SubmissionIndex};

const MARKS: usize = 64;
/// The other marks are for uploads.
const MARK_OF_COPIES: usize = 0;

/// As in `ledger.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Page {
    count: u32,
    /// Shows that the page was set up, and is not what its buffer held before.
    identity: u32,
    /// Shows that the copy to the host ran, and is not that of an earlier read.
    reading: u32,
    /// Each 0 is a signature that `count` does not have yet.
    marks: [u32; MARKS],
}

/// What the ledgers of one queue share.
#[derive(Default)]
pub struct Signing {
    pipeline: OnceLock<wgpu::ComputePipeline>,
    /// A submission takes along all the uploads so far, so it must not part one from its marks.
    /// Re-entrant, since a submission runs the caller's callbacks, which may upload.
    queueing: ReentrantMutex<()>,
}

/// The record of some work whose results stand or fall together. Its counts wrap.
#[derive(Debug)]
pub struct Ledger {
    pub page: DeviceTensor,
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    identity: u32,
    /// The signatures that the library has put on the queue.
    sent: AtomicU32,
    /// Those in the caller's encoders, once wgpu calls them done. No other call shows that an
    /// encoder was submitted, and not dropped.
    done: Arc<AtomicU32>,
    marks_used: AtomicUsize,
    has_lost_a_job: AtomicBool,
    is_excused: AtomicBool,
}

/// What the host knew when it asked for a copy of the page.
pub struct Reading {
    serial: u32,
    done_before: u32,
    done_with_copy: Arc<OnceLock<u32>>,
}

pub enum Proof {
    Complete,
    /// Signatures are missing that another thread may have submitted only after the copy.
    ReadAgain,
}

pub fn lost_job() -> Error {
    Error::device("a job did not run, though the driver reported no error")
}

/// No two calls give the same.
fn serial() -> u32 {
    // Far from the small numbers that a used buffer is likely to hold.
    static NEXT: AtomicU32 = AtomicU32::new(0x9e37_79b9);
    NEXT.fetch_add(1, SeqCst)
}

fn place_of_mark(mark: usize) -> u64 {
    (offset_of!(Page, marks) + 4 * mark) as u64
}

impl Ledger {
    /// One signature, after our dispatches in a pass.
    pub fn sign_pass(&self, pass: &mut ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// One signature, for the copies and clears since the last pass. A signed pass must follow.
    pub fn sign_copies(&self, encoder: &mut CommandEncoder) {
        encoder.clear_buffer(self.page.buffer(), place_of_mark(MARK_OF_COPIES), Some(4));
    }

    /// Expects one more signature, if the caller ever submits this encoder.
    pub fn expect_from(&self, encoder: &CommandEncoder) {
        let done = self.done.clone();
        encoder.on_submitted_work_done(move || _ = done.fetch_add(1, SeqCst));
    }

    /// The same, for the encoder of this pass.
    pub fn expect_from_pass(&self, pass: &ComputePass<'_>) {
        let done = self.done.clone();
        pass.on_submitted_work_done(move || _ = done.fetch_add(1, SeqCst));
    }

    /// Writes off what the next read finds missing. A browser refuses a submission only after it
    /// was counted, and that error has been reported.
    #[cfg(target_family = "wasm")]
    pub fn excuse(&self) {
        self.is_excused.store(true, SeqCst);
    }

    /// Before the submission of `encoder`, which copies the page. No other reading may start first.
    pub fn start_reading(&self, queue: &wgpu::Queue, encoder: &CommandEncoder) -> Reading {
        let serial = serial();
        let place = offset_of!(Page, reading) as u64;
        queue.write_buffer(self.page.buffer(), place, bytemuck::bytes_of(&serial));
        let done_with_copy = Arc::new(OnceLock::new());
        let (done, then) = (self.done.clone(), done_with_copy.clone());
        encoder.on_submitted_work_done(move || _ = then.set(done.load(SeqCst)));
        Reading { serial, done_before: self.done.load(SeqCst), done_with_copy }
    }

    /// Compares a copy of the page with the signatures that were `sent` up to that copy.
    pub fn check(&self, reading: &Reading, sent: u32, copy: Tensor<'static>) -> Result<Proof> {
        let words = copy.into_array::<i32>()?.into_raw_vec_and_offset().0;
        let page: &Page = bytemuck::from_bytes(bytemuck::cast_slice(&words));
        let marked = page.marks.iter().filter(|&&mark| mark == 0).count() as u32;
        let found = page.count.wrapping_add(marked);
        let missing = |done: u32| sent.wrapping_add(done).wrapping_sub(found).cast_signed();
        let done = reading.done_with_copy.get().copied().unwrap_or_else(|| self.done.load(SeqCst));
        let is_fresh = (page.identity, page.reading) == (self.identity, reading.serial);
        if is_fresh && self.is_excused.swap(false, SeqCst) {
            self.sent.fetch_sub(missing(done).max(0).cast_unsigned(), SeqCst);
        } else if !is_fresh || missing(reading.done_before) > 0 {
            self.has_lost_a_job.store(true, SeqCst);
        }
        if self.has_lost_a_job.load(SeqCst) {
            return Err(lost_job());
        }
        Ok(if missing(done) > 0 { Proof::ReadAgain } else { Proof::Complete })
    }
}

impl Gpu {
    /// The same device, for work that shares no tensor with any other, and so fails alone.
    pub(crate) fn with_own_ledger(&self, supply: Supply<'_>) -> Result<Self> {
        Ok(Self { own_ledger: Some(self.open_ledger(supply)?), ..self.clone() })
    }

    /// All device tensors share one, since any of them may have been computed from any other.
    pub(crate) fn ledger(&self) -> Result<&Arc<Ledger>> {
        if let Some(ledger) = self.own_ledger.as_ref().or(self.shared.ledger.get()) {
            return Ok(ledger);
        }
        let opened = self.open_ledger(Supply::New)?;
        Ok(self.shared.ledger.get_or_init(|| opened))
    }

    fn open_ledger(&self, supply: Supply<'_>) -> Result<Arc<Ledger>> {
        let layout = Layout::new(DType::I32, &[size_of::<Page>() / 4]);
        let page = self.allocate_from(supply, &[("ledger", layout)])?.remove(0);
        let (pipeline, identity) = (self.ledger_pipeline()?.clone(), serial());
        let blank = Page { count: 0, identity, reading: 0, marks: [1; MARKS] };
        let bind_group = self.catching("the ledger", || {
            self.queue().write_buffer(page.buffer(), 0, bytemuck::bytes_of(&blank));
            let resource = page.buffer().as_entire_binding();
            self.device().create_bind_group(&wgpu::BindGroupDescriptor {
                label: Some("ledger"),
                layout: &pipeline.get_bind_group_layout(0),
                entries: &[wgpu::BindGroupEntry { binding: 0, resource }],
            })
        })?;
        #[allow(clippy::arc_with_non_send_sync, reason = "it is both, outside a browser")]
        Ok(Arc::new(Ledger {
            page,
            pipeline,
            bind_group,
            identity,
            sent: AtomicU32::default(),
            done: Arc::default(),
            marks_used: AtomicUsize::default(),
            has_lost_a_job: AtomicBool::default(),
            is_excused: AtomicBool::default(),
        }))
    }

    fn ledger_pipeline(&self) -> Result<&wgpu::ComputePipeline> {
        let (device, kept) = (self.device(), &self.shared.signing.pipeline);
        if let Some(pipeline) = kept.get() {
            return Ok(pipeline);
        }
        let pipeline = self.catching("the ledger", || {
            let (label, text) = (Some("ledger"), include_str!("ledger.wgsl"));
            let source = wgpu::ShaderSource::Wgsl(text.into());
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: None,
                module: &device
                    .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
                entry_point: Some("main"),
                compilation_options: Default::default(),
                cache: None,
            })
        })?;
        Ok(kept.get_or_init(|| pipeline))
    }

    /// Runs `write`, which writes to buffers through the queue, between two signatures. With one on
    /// each side, a submission by a thread of the caller's leaves neither half unsigned.
    pub(crate) fn write_signed(&self, what: &str, write: impl FnOnce()) -> Result<()> {
        let (ledger, turn) = (self.ledger()?, self.queueing());
        if ledger.marks_used.load(SeqCst) + 2 >= MARKS {
            let mut encoder = self.encoder();
            ledger.sign_pass(&mut encoder.begin_compute_pass(&Default::default()));
            self.send_in_turn(&turn, encoder, 1)?;
        }
        let sign = || {
            let mark = ledger.marks_used.fetch_add(1, SeqCst) + 1;
            self.queue().write_buffer(ledger.page.buffer(), place_of_mark(mark), &[0; 4]);
            ledger.sent.fetch_add(1, SeqCst);
        };
        self.catching(what, || {
            sign();
            write();
            sign();
        })
    }

    /// Submits an encoder that holds so many signatures. Also returns how many were sent in all.
    pub(crate) fn send_signed(
        &self,
        encoder: CommandEncoder,
        signatures: u32,
    ) -> Result<(SubmissionIndex, u32)> {
        self.send_in_turn(&self.queueing(), encoder, signatures)
    }

    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn flush_uploads(&self) -> Result<SubmissionIndex> {
        let _turn = self.queueing();
        self.catching("a submission", || self.queue().submit([self.encoder().finish()]))
    }

    fn send_in_turn(
        &self,
        _turn: &ReentrantMutexGuard<'_, ()>,
        encoder: CommandEncoder,
        signatures: u32,
    ) -> Result<(SubmissionIndex, u32)> {
        let ledger = self.ledger()?;
        // Counted first, ahead of any upload by a callback. A signed pass frees the marks.
        let marks = if signatures > 0 { ledger.marks_used.swap(0, SeqCst) } else { 0 };
        let sent = ledger.sent.fetch_add(signatures, SeqCst).wrapping_add(signatures);
        let index = self.catching("a submission", || self.queue().submit([encoder.finish()]));
        if index.is_err() {
            ledger.marks_used.fetch_max(marks, SeqCst);
            ledger.sent.fetch_sub(signatures, SeqCst);
        }
        Ok((index?, sent))
    }

    fn queueing(&self) -> ReentrantMutexGuard<'_, ()> {
        self.shared.signing.queueing.lock()
    }
}
