//! A streaming key-value cache on the device.

mod fate;
mod growth;
mod slots;
mod tally;

use crate::backend::{Pending, Streaming};
use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Job, Supply, Workspace};
use crate::gpu::kernels::Kernel;
use crate::gpu::plan::{Bound, Buffers, record_for_caller};
use crate::gpu::schedule;
use crate::gpu::tensor::{DeviceTensor, OutputKind, Outputs, check_apart};
use crate::spec::{
    Attention, CacheConfig, DType, Inputs, Layout, Output, PassedOver, Problem, Request,
};
use growth::{Arrivals, Move};
use ndarray::Array2;
use slots::Slots;
use std::sync::Arc;
use tally::{Change, Tally};

const COUNTER_BYTES: u64 = 16;

/// A key-value cache for device tensors, whose steps you record into your own encoder.
///
/// Its counters live on the device, so any number of layers and steps can share a submission. With
/// a window, [`record`](Self::record) allocates nothing, compiles nothing and reads nothing back.
/// Without one the cache doubles when it is full. Submit its encoders in the order recorded; one
/// that you drop instead leaves the cache as it was.
///
/// ```
/// use attnscope::{Attention, CacheConfig, DType, Gpu, Inputs, KvCache, Stats, ndarray::Array4};
///
/// let gpu = Gpu::new()?;
/// let mut cache = KvCache::new(&gpu, &CacheConfig::new(DType::F32, 2, 8).window(6).keep_first(2))?;
/// let token = gpu.upload(Array4::<f32>::ones((1, 2, 1, 8)))?;
/// let (attn, inputs) = (Attention::new().stats(Stats::ENTROPY), Inputs::new(&token, &token, &token));
/// let mut step = cache.bind(&attn, &inputs, &cache.allocate_outputs(&attn, &inputs)?)?;
///
/// let mut encoder = gpu.device().create_command_encoder(&Default::default());
/// for _ in 0..20 {
///     cache.record(&mut step, &mut encoder)?;
/// }
/// gpu.queue().submit([encoder.finish()]);
/// assert!((step.read()?.entropy()?[[0, 0, 0]] - 8f32.ln()).abs() < 1e-5);
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    gpu: Gpu,
    config: CacheConfig,
    slots: Slots,
    counters: DeviceTensor,
    frequencies: DeviceTensor,
    workspace: Arc<Workspace>,
    /// These two are used only without a window.
    tally: Tally,
    moves: Vec<Move>,
    /// Shared with its steps. wgpu may take buffers of two devices for equal.
    identity: Arc<()>,
}

/// A chunk's tensors bound to a [`KvCache`], ready to record any number of times.
#[derive(Debug)]
pub struct CacheStep {
    gpu: Gpu,
    problem: Problem,
    inputs: Inputs<DeviceTensor>,
    outputs: Outputs,
    kernel: Kernel,
    passed_over: Vec<PassedOver>,
    bound: Bound,
    /// That of the cache that it belongs to.
    identity: Arc<()>,
    /// Where that kept its keys when this was bound.
    keys: wgpu::Buffer,
}

impl KvCache {
    /// An empty cache.
    pub fn new(gpu: &Gpu, config: &CacheConfig) -> Result<Self> {
        Self::with_workspace(gpu, config, &gpu.shared.cache_workspace)
    }

    pub(crate) fn with_workspace(
        gpu: &Gpu,
        config: &CacheConfig,
        workspace: &Arc<Workspace>,
    ) -> Result<Self> {
        config.check()?;
        let count =
            config.window.map_or(0, |window| config.kept() + window + config.tokens_at_once - 1);
        Self::on_slots(gpu, config, Slots::new(gpu, config, count)?, workspace)
    }

    fn on_slots(
        gpu: &Gpu,
        config: &CacheConfig,
        slots: Slots,
        workspace: &Arc<Workspace>,
    ) -> Result<Self> {
        let turns = config.turns()?;
        let words = Array2::from_shape_fn((turns.len(), 2), |(pair, word)| {
            (turns[pair] >> (32 * word)) as i32
        });
        let counters = gpu.zeros(Layout::new(DType::I32, &[config.batch, 1, 1, 4]))?;
        gpu.shared.hardware.check_binding("a cache's counters", counters.layout().bytes())?;
        // wgpu would zero them where no signature can show that it did.
        let zeros = vec![0; counters.layout().bytes() as usize];
        gpu.write_signed("a cache's counters", || {
            gpu.queue().write_buffer(counters.buffer(), 0, &zeros)
        })?;
        Ok(Self {
            gpu: gpu.clone(),
            config: config.clone(),
            slots,
            counters,
            frequencies: gpu.upload(words)?,
            workspace: workspace.clone(),
            tally: Tally::new(config.batch),
            moves: Vec::new(),
            identity: Arc::default(),
        })
    }

    /// The device memory that its keys and values take.
    pub fn bytes(&self) -> u64 {
        self.slots.bytes()
    }

    /// New tensors for the results of a chunk with these layouts.
    pub fn allocate_outputs(
        &self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
    ) -> Result<Outputs> {
        self.outputs_for(
            &self.config.chunk(attention, &inputs.map(|tensor| tensor.as_ref().clone()))?.problem,
        )
    }

    /// Checks a chunk's tensors, as [`Stream::push`](crate::Stream::push) describes them, and
    /// compiles its kernels. The cache is not changed.
    pub fn bind(
        &self,
        attention: &Attention,
        inputs: &Inputs<DeviceTensor>,
        outputs: &Outputs,
    ) -> Result<CacheStep> {
        let problem =
            self.config.chunk(attention, &inputs.map(|tensor| tensor.layout().clone()))?.problem;
        self.gpu.shared.owner.check_all(inputs.iter().chain(outputs.iter()))?;
        outputs.check(&Outputs::of(&problem, &OutputKind::Results))?;
        check_apart(inputs.iter(), outputs.iter())?;
        self.bind_to(&self.slots, problem, inputs, outputs)
    }

    /// Appends what the step's `k` and `v` hold when the commands run, and attends with its `q`.
    /// After an error nothing was recorded, and the cache is as it was.
    ///
    /// A cache that seems full only because of padding or a reset in flight waits for the device,
    /// so as not to grow for tokens that it does not hold.
    pub fn record(
        &mut self,
        step: &mut CacheStep,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        self.check_step(step)?;
        if self.config.window.is_none() {
            let arrivals = Arrivals::of(step);
            self.wait_if_that_may_save_growing(&arrivals, Some(encoder));
            for _ in 0..self.make_room(step, encoder, &arrivals, false)? {
                step.bound.ledger.expect_from(encoder);
            }
        }
        step.bound.record(encoder);
        Ok(())
    }

    /// Records a step and submits it, as [`Gpu::submit`] does a plan: a long chunk goes in several
    /// submissions.
    pub fn submit(&mut self, step: &mut CacheStep) -> Result<()> {
        self.check_step(step)?;
        let (gpu, scratch) = (self.gpu.clone(), step.bound.scratch.clone());
        let arrivals = Arrivals::of(step);
        self.wait_if_that_may_save_growing(&arrivals, None);
        let _turn = scratch.turn();
        self.undoing_on_error(|cache| {
            gpu.submit_with(|job| {
                job.signatures += cache.make_room(step, &mut job.encoder, &arrivals, true)?;
                job.record_in_parts(&step.bound)
            })
        })
        .map(drop)
    }

    /// If a submission fails, nothing was copied into any new slots.
    fn undoing_on_error<T>(&mut self, submit: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = (self.slots.clone(), self.tally.clone(), self.moves.clone());
        submit(self).inspect_err(|_| (self.slots, self.tally, self.moves) = before)
    }

    fn check_step(&self, step: &CacheStep) -> Result<()> {
        if !Arc::ptr_eq(&step.identity, &self.identity) {
            return Err(Error::argument(
                "step",
                "one of another cache",
                "one from this cache's `bind`",
            ));
        }
        Ok(())
    }

    /// Empties one sequence of the batch, at this point of the encoder.
    pub fn reset(&mut self, sequence: usize, encoder: &mut wgpu::CommandEncoder) -> Result<()> {
        self.clear_counters(sequence, encoder, false)?;
        let ledger = self.gpu.ledger()?;
        ledger.sign_copies(encoder);
        ledger.expect_from(encoder);
        record_for_caller(&[], ledger, encoder);
        Ok(())
    }

    fn clear_counters(
        &mut self,
        sequence: usize,
        encoder: &mut wgpu::CommandEncoder,
        is_certain: bool,
    ) -> Result<()> {
        self.config.check_sequence(sequence)?;
        encoder.clear_buffer(
            self.counters.buffer(),
            sequence as u64 * COUNTER_BYTES,
            Some(COUNTER_BYTES),
        );
        if self.config.window.is_none() {
            self.tally.entry(encoder, is_certain).changes[sequence] =
                Change { is_reset: true, arrivals: 0 };
        }
        Ok(())
    }

    fn outputs_for(&self, problem: &Problem) -> Result<Outputs> {
        Ok(self.gpu.allocate_outputs(&[Outputs::of(problem, &OutputKind::Results)])?.remove(0))
    }

    fn bind_to(
        &self,
        slots: &Slots,
        problem: Problem,
        inputs: &Inputs<DeviceTensor>,
        outputs: &Outputs,
    ) -> Result<CacheStep> {
        let part = Problem {
            queries: problem.queries.min(self.config.tokens_at_once),
            // Rotated queries stay in f32.
            has_f32_operand: self.config.rope.is_some(),
            ..problem.clone()
        };
        let mut passed_over = Vec::new();
        let hardware = self.gpu.proven_hardware([&part], &OutputKind::Results, &mut passed_over)?;
        let choice = self.gpu.choose(&hardware, &part)?;
        passed_over.extend_from_slice(&choice.passed_over);
        let mut buffers = Buffers::default();
        let [k, v, counters, frequencies] = [&slots.k, &slots.v, &self.counters, &self.frequencies]
            .map(|tensor| buffers.place(tensor));
        let task = choice.task(
            &problem,
            inputs.map(|tensor| buffers.place(tensor)),
            outputs.map(|_, tensor| buffers.place(tensor)),
        );
        let store = schedule::cache::Store { k, v, counters, frequencies };
        let schedule = schedule::cache::lower(&hardware, &self.config, &store, &task)?;
        Ok(CacheStep {
            gpu: self.gpu.clone(),
            bound: self.gpu.bind(&schedule, &buffers, &self.workspace)?,
            problem,
            inputs: inputs.clone(),
            outputs: outputs.clone(),
            kernel: choice.kernel,
            passed_over,
            identity: self.identity.clone(),
            keys: slots.k.buffer().clone(),
        })
    }
}

impl CacheStep {
    /// The name of the kernel that attends.
    pub fn kernel(&self) -> String {
        self.kernel.to_string()
    }

    /// Device memory that it uses beyond its tensors and the cache. Most of it is scratch memory,
    /// at most 128 MiB, that all the caches of a [`Gpu`] share.
    pub fn extra_bytes(&self) -> u64 {
        self.bound.extra_bytes()
    }

    /// How many submissions [`KvCache::submit`] makes of it.
    pub fn submissions(&self) -> usize {
        self.bound.submissions().len()
    }

    /// Copies its outputs to the host, after all the work that was submitted before.
    #[cfg(not(target_family = "wasm"))]
    pub fn read(&self) -> Result<Output> {
        pollster::block_on(self.read_async())
    }

    /// [`read`](Self::read) without blocking. This call submits the copy, so the future gives the
    /// results of the last step submitted, however late it is awaited. It borrows nothing.
    pub fn read_async(&self) -> impl Future<Output = Result<Output>> + use<> {
        self.read_some(self.outputs.clone())
    }

    /// [`read_async`](Self::read_async) without `out`.
    pub fn read_statistics_async(&self) -> impl Future<Output = Result<Output>> + use<> {
        self.read_some(self.outputs.statistics())
    }

    fn read_some(&self, some: Outputs) -> impl Future<Output = Result<Output>> + use<> {
        let stats = self.problem.stats();
        let pending = self.gpu.start_reading_output(some, stats, self.kernel(), &self.passed_over);
        async move { pending?.await }
    }
}

impl Streaming for KvCache {
    fn push(&mut self, request: &Request<'_>, _: &crate::spec::Step) -> Result<Pending<Output>> {
        let (gpu, loan) = (self.gpu.clone(), self.gpu.loan());
        let layouts = [Outputs::of(&request.problem, &OutputKind::Results)];
        let outputs = gpu.outputs_from(Supply::Zeroed(&loan), &layouts)?.remove(0);
        let (pending, step) = gpu.releasing_on_error(|| {
            let inputs = gpu.upload_inputs([&request.inputs].into_iter(), &loan)?.remove(0);
            #[allow(clippy::arc_with_non_send_sync, reason = "it is both, outside a browser")]
            let borrowing = Arc::new(self.workspace.with_steps_on_loan(&loan));
            let own = std::mem::replace(&mut self.workspace, borrowing);
            let step = self.bind_to(&self.slots, request.problem.clone(), &inputs, &outputs);
            self.workspace = own;
            let mut step = step?;
            let pending = self.undoing_on_error(|cache| {
                let record = |job: &mut Job<'_>| {
                    let sequences = 0..cache.config.batch;
                    let most = sequences.map(|sequence| request.query_length(sequence)).collect();
                    let arrivals = Arrivals { most, are_padded: false };
                    job.signatures +=
                        cache.make_room(&mut step, &mut job.encoder, &arrivals, true)?;
                    loan.clear(job);
                    job.record_in_parts(&step.bound)
                };
                gpu.submit_and_read_outputs(record, &[outputs])
            })?;
            Ok((pending, step))
        })?;
        let pending = loan.repay_after(pending);
        let (stats, kernel, passed_over) =
            (request.problem.stats(), step.kernel(), step.passed_over);
        Ok(Box::pin(
            async move { pending.await?.remove(0).into_output(stats, kernel, &passed_over) },
        ))
    }

    fn fork(&mut self, _: usize, _: usize) -> Result<()> {
        todo!()
    }
    fn truncate(&mut self, _: usize, _: u64) -> Result<()> {
        todo!()
    }
    fn save(&mut self, _: usize) -> Result<Pending<crate::SavedSequence>> {
        todo!()
    }
    fn resume(&mut self, _: usize, _: &crate::SavedSequence) -> Result<()> {
        todo!()
    }
    fn bytes(&self) -> u64 {
        todo!()
    }
}
