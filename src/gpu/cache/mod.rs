//! A paged key-value cache on the device.

mod fate;
mod host;
mod journal;
mod memory;
mod recording;
mod sequences;
mod step;

pub use step::CacheStep;

use crate::error::{Error, Result};
use crate::gpu::device::{Gpu, Workspace};
use crate::gpu::plan::Bound;
use crate::gpu::tensor::{DeviceTensor, Outputs, check_apart};
use crate::paging::Change;
use crate::spec::{Attention, CacheConfig, Chunk, Inputs, Layout, Step};
use journal::Journal;
use memory::{Memory, Move};
use recording::Admitted;
use std::sync::Arc;
use step::StepTensors;
use wgpu::CommandEncoder;

/// Of per-key results, beside those of the chunk.
const FEWEST_COLUMNS: usize = 256;

/// A key-value cache for device tensors, whose steps you record into your own encoder.
///
/// Its page tables live on the device, so any number of layers and steps can share a submission.
/// Submit its encoders in the order recorded; one that you drop instead leaves the cache as it was.
/// After an error nothing was recorded, and the cache is as it was too.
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
    /// Where the tokens lie once all of `moves` are made.
    memory: Memory,
    moves: Vec<Move>,
    journal: Journal,
    workspace: Arc<Workspace>,
    /// Shared with its steps. wgpu may take buffers of two devices for equal.
    identity: Arc<()>,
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
        Ok(Self {
            gpu: gpu.clone(),
            config: config.clone(),
            memory: Memory::new(gpu, config)?,
            moves: Vec::new(),
            journal: Journal::new(config)?,
            workspace: workspace.clone(),
            identity: Arc::default(),
        })
    }

    /// The device memory that its pool of keys and values takes.
    pub fn bytes(&self) -> u64 {
        self.memory.bytes()
    }

    /// How many tokens a sequence's stream will have had, once the encoders that you still hold have
    /// run.
    ///
    /// After a step with `query_lengths` it waits for the device to say how many were padding. It
    /// fails if that step has not been submitted, or if the cache reads nothing back, as under a
    /// window with neither a capacity nor a margin.
    pub fn tokens(&mut self, sequence: usize) -> Result<u64> {
        self.config.check_sequence(sequence)?;
        self.settle();
        self.wait_for_lengths(None);
        if self.journal.is_guessing() {
            let expected = "a submitted step, in a cache with a capacity, a margin or no window";
            return Err(Error::argument(
                "query_lengths",
                "lengths that only the device knows",
                expected,
            ));
        }
        Ok(self.journal.expected.extent(sequence).tokens)
    }

    /// How many tokens the free pages could then hold, if it has a stated
    /// [`capacity`](CacheConfig::capacity).
    pub fn free_tokens(&mut self) -> Option<usize> {
        self.settle();
        self.journal.expected.free_tokens(self.spare_pages())
    }

    /// New tensors for the results of a chunk with these layouts.
    ///
    /// Per-key results have a row for each sequence that the cache can hold. Without a window, their
    /// columns last until the longest sequence has about doubled, and for at least 256 tokens.
    pub fn allocate_outputs(
        &self,
        attention: &Attention,
        inputs: &Inputs<impl AsRef<Layout>>,
    ) -> Result<Outputs> {
        let chunk = self.config.chunk(attention, &inputs.map(|tensor| tensor.as_ref().clone()))?;
        let (config, rows) = (&self.config, chunk.problem.queries);
        let held = |sequence| self.journal.expected.extent(sequence).held();
        let longest = || (0..config.batch).map(held).max().unwrap_or(0);
        let columns = config.most_seen(rows.min(config.tokens_at_once));
        let layouts = self.output_layouts(
            &chunk,
            columns.unwrap_or_else(|| (2 * longest()).max(FEWEST_COLUMNS) + rows),
        );
        Ok(self.gpu.allocate_outputs(&[layouts])?.remove(0))
    }

    /// Checks a chunk's tensors, as [`Stream::push`](crate::Stream::push) describes them, and
    /// compiles its kernels. The cache is not changed.
    pub fn bind(
        &self,
        attention: &Attention,
        inputs: &Inputs<DeviceTensor>,
        outputs: &Outputs,
    ) -> Result<CacheStep> {
        let config = &self.config;
        let chunk = config.chunk(attention, &inputs.map(|tensor| tensor.layout().clone()))?;
        self.gpu.shared.owner.check_all(inputs.iter().chain(outputs.iter()))?;
        let columns = outputs.key_tokens.as_ref().and_then(|tokens| tokens.layout().shape().last());
        outputs.check(&self.output_layouts(&chunk, columns.copied().unwrap_or(0)))?;
        check_apart(inputs.iter(), outputs.iter())?;

        let rows = chunk.problem.queries;
        let likely_step = match chunk.problem.batch() == config.batch {
            true => config.batch_step(chunk.clone(), |_| rows)?,
            // A token for as many sequences as there are rows.
            false => {
                let sequences = Vec::from_iter((0..rows.min(config.batch)).map(|one| (one, 1)));
                config.packed_step(chunk.clone(), &sequences)?
            }
        };
        let tensors = StepTensors { chunk, inputs: inputs.clone(), outputs: outputs.clone() };
        let table = &self.journal.expected;
        let slots =
            |one: &crate::spec::Arrival| table.extent(one.sequence).slots(config) + one.rows.len();
        let most_slots = likely_step.arrivals.iter().map(slots).max().unwrap_or(0);
        let form = self.form(&tensors, &likely_step, most_slots.div_ceil(config.page_size));
        let binding = self.bind_to(&self.memory, &tensors, &likely_step, form, &self.workspace)?;
        Ok(CacheStep { tensors, binding, identity: self.identity.clone() })
    }

    /// Appends what the step's `k` and `v` hold when the commands run, and attends with its `q`.
    /// With a window and neither a capacity nor a margin, it allocates nothing on the device,
    /// compiles nothing and reads nothing back.
    ///
    /// A cache that seems full only because of padding or a reset in flight waits for the device,
    /// so as not to grow or fail for tokens that it does not hold.
    pub fn record(&mut self, step: &mut CacheStep, encoder: &mut CommandEncoder) -> Result<()> {
        let admitted = self.admit_step(step, None, Some(encoder))?;
        self.record_change(admitted, &step.binding.bound, encoder);
        Ok(())
    }

    /// [`record`](Self::record) for only some sequences, with no padding, as
    /// [`Stream::push_packed`](crate::Stream::push_packed) describes it.
    ///
    /// One step serves any list. A new list takes a small upload, and the first one of long prompts
    /// or of single tokens may compile another kernel.
    pub fn record_packed(
        &mut self,
        step: &mut CacheStep,
        sequences: &[(usize, usize)],
        encoder: &mut CommandEncoder,
    ) -> Result<()> {
        let admitted = self.admit_step(step, Some(sequences), Some(encoder))?;
        self.record_change(admitted, &step.binding.bound, encoder);
        Ok(())
    }

    /// Records a step and submits it, as [`Gpu::submit`] does a plan: a long chunk goes in several
    /// submissions.
    pub fn submit(&mut self, step: &mut CacheStep) -> Result<()> {
        let admitted = self.admit_step(step, None, None)?;
        self.submit_change(admitted, &step.binding.bound)
    }

    /// The same for [`record_packed`](Self::record_packed).
    pub fn submit_packed(
        &mut self,
        step: &mut CacheStep,
        sequences: &[(usize, usize)],
    ) -> Result<()> {
        let admitted = self.admit_step(step, Some(sequences), None)?;
        self.submit_change(admitted, &step.binding.bound)
    }

    fn submit_change(&mut self, admitted: Admitted, bound: &Bound) -> Result<()> {
        let _turn = bound.scratch.turn();
        let (sent, ..) = self.gpu.submit_with(|job| self.record_job(&admitted, bound, job))?;
        self.note(admitted, sent);
        Ok(())
    }

    fn admit_step(
        &mut self,
        bound: &mut CacheStep,
        sequences: Option<&[(usize, usize)]>,
        encoder: Option<&CommandEncoder>,
    ) -> Result<Admitted> {
        if !Arc::ptr_eq(&bound.identity, &self.identity) {
            let expected = "one from this cache's `bind`";
            return Err(Error::argument("step", "one of another cache", expected));
        }
        let chunk = &bound.tensors.chunk;
        let step: Step = match sequences {
            Some(sequences) => self.config.packed_step(chunk.clone(), sequences)?,
            None => self.config.batch_step(chunk.clone(), |_| chunk.problem.queries)?,
        };
        let is_padded = chunk.has_query_lengths;
        let admitted = self.admit(Change::of_step(&step, &self.config), is_padded, encoder)?;
        self.check_key_columns(&bound.tensors, &step)?;
        let form = self.form(&bound.tensors, &step, admitted.most_pages);
        self.rebind(bound, self.memory_for(&admitted), &step, form)?;
        Ok(admitted)
    }

    fn output_layouts(&self, chunk: &Chunk, columns: usize) -> Outputs<Layout> {
        let batch = self.config.batch;
        let rank = if batch == 1 { chunk.problem.row_shape.len() } else { 3 };
        Outputs::of_chunk(chunk, |heads| [batch, heads, columns][3 - rank..].to_vec())
    }
}
