//! A streaming cache for host tensors, on any backend.

use crate::backend::{Backend, Pending, Private, Streaming};
use crate::error::Result;
use crate::paging::{Change, PageTable, SavedSequence};
use crate::spec::{Attention, CacheConfig, Inputs, Output, Request, Step, Tensor};

/// A key-value cache that takes host tensors. For device tensors see [`KvCache`](crate::KvCache).
///
/// ```
/// use attnscope::{Attention, CacheConfig, DType, Gpu, Inputs, Stream, ndarray::{Array2, array}};
///
/// let config = CacheConfig::new(DType::F32, 1, 4).value_dim(1).window(1).keep_first(1);
/// let mut stream = Stream::new(&Gpu::new()?, &config)?;
/// let (x, v) = (Array2::<f32>::zeros((3, 4)), array![[1.0f32], [100.0], [3.0]]);
/// let result = stream.push(&Attention::new(), &Inputs::new(&x, &x, &v))?;
/// // The third token sees the first and itself.
/// assert!((result.out::<f32>()?[[2, 0]] - 2.0).abs() < 1e-5);
/// # Ok::<(), attnscope::Error>(())
/// ```
///
/// After any error the cache is as it was.
pub struct Stream {
    config: CacheConfig,
    /// The same books as the backend's, so that every backend refuses the same changes.
    table: PageTable,
    cache: Box<dyn Streaming>,
}

impl Stream {
    /// An empty cache on this backend.
    pub fn new(backend: &dyn Backend, config: &CacheConfig) -> Result<Self> {
        config.check()?;
        let (table, cache) = (PageTable::new(config)?, backend.executor(Private).stream(config)?);
        Ok(Self { config: config.clone(), table, cache })
    }

    /// Appends a chunk of tokens, and gives each one's attention over the cache as it then stood.
    ///
    /// `q`, `k` and `v` have a row for each new token of each sequence, and `query_lengths` may say
    /// how many are real. `inputs` may also have `temperature`, `sink` and `alibi`, and a `mask` or
    /// `bias` whose last column is the chunk's last token. With `q` alone nothing is appended, and
    /// every query stands where the next token would.
    ///
    /// ALiBi counts distance in slots; `argmax` and `prefix_mass` count tokens from the start of the
    /// stream. An `argmax` of 2^31 or more is given as [`CacheConfig::ARGMAX_TOO_FAR`].
    #[cfg(not(target_family = "wasm"))]
    pub fn push(&mut self, attention: &Attention, inputs: &Inputs<Tensor<'_>>) -> Result<Output> {
        pollster::block_on(self.push_async(attention, inputs))
    }

    /// [`push`](Self::push) without blocking. Once polled, it appends even if it is then dropped.
    pub async fn push_async(
        &mut self,
        attention: &Attention,
        inputs: &Inputs<Tensor<'_>>,
    ) -> Result<Output> {
        let chunk = self.config.chunk(attention, &inputs.map(Tensor::layout))?;
        let request = Request::checked(chunk.problem.clone(), inputs)?;
        let step = self.config.batch_step(chunk, |sequence| request.query_length(sequence))?;
        self.start(&request, &step)?.await
    }

    /// [`push`](Self::push) for only some sequences, with no padding.
    ///
    /// `sequences` lists each with its number of tokens. Those lie one after another along the token
    /// axis of `q`, `k` and `v`, which have no batch axis. Any rows after them are padding.
    ///
    /// ```
    /// use attnscope::{Attention, CacheConfig, Cpu, DType, Inputs, Stats, Stream, ndarray::Array3};
    ///
    /// let mut stream = Stream::new(&Cpu, &CacheConfig::new(DType::F32, 1, 4).batch(8))?;
    /// let (x, attention) = (Array3::<f32>::ones((1, 3, 4)), Attention::new().stats(Stats::VISIBLE_KEYS));
    /// let result = stream.push_packed(&attention, &Inputs::new(&x, &x, &x), &[(5, 2), (0, 1)])?;
    /// assert_eq!(result.visible_keys()?.as_slice().unwrap(), [1.0, 2.0, 1.0]);
    /// # Ok::<(), attnscope::Error>(())
    /// ```
    #[cfg(not(target_family = "wasm"))]
    pub fn push_packed(
        &mut self,
        attention: &Attention,
        inputs: &Inputs<Tensor<'_>>,
        sequences: &[(usize, usize)],
    ) -> Result<Output> {
        pollster::block_on(self.push_packed_async(attention, inputs, sequences))
    }

    /// [`push_packed`](Self::push_packed) without blocking.
    pub async fn push_packed_async(
        &mut self,
        attention: &Attention,
        inputs: &Inputs<Tensor<'_>>,
        sequences: &[(usize, usize)],
    ) -> Result<Output> {
        let chunk = self.config.chunk(attention, &inputs.map(Tensor::layout))?;
        let request = Request::checked(chunk.problem.clone(), inputs)?;
        let step = self.config.packed_step(chunk, sequences)?;
        self.start(&request, &step)?.await
    }

    /// Empties one sequence, and frees the pages that no other has.
    pub fn reset(&mut self, sequence: usize) -> Result<()> {
        self.truncate(sequence, 0)
    }

    /// Takes back all but the first `tokens` of a sequence's stream. Under a window that reaches as
    /// far as the [`margin`](CacheConfig::margin), or into the kept first tokens.
    pub fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()> {
        let change = Change::Truncate { sequence, tokens };
        self.change(&change, |cache| cache.truncate(sequence, tokens))
    }

    /// Replaces sequence `to` with a copy of `from`. They share pages until those are written.
    pub fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        let fork =
            |cache: &mut dyn Streaming| if from == to { Ok(()) } else { cache.fork(from, to) };
        self.change(&Change::Fork { from, to }, fork)
    }

    /// Copies a sequence out of the cache, which keeps it.
    #[cfg(not(target_family = "wasm"))]
    pub fn save(&mut self, sequence: usize) -> Result<SavedSequence> {
        pollster::block_on(self.save_async(sequence))
    }

    /// [`save`](Self::save) without blocking.
    pub async fn save_async(&mut self, sequence: usize) -> Result<SavedSequence> {
        self.config.check_sequence(sequence)?;
        self.cache.save(sequence)?.await
    }

    /// Replaces a sequence with one that a cache of the same policy saved, on any backend.
    pub fn resume(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()> {
        let saved = saved.fitted_to(&self.config)?;
        let change = Change::Resume { sequence, extent: saved.extent };
        self.change(&change, |cache| cache.resume(sequence, &saved))
    }

    /// How many tokens a sequence's stream has had, evicted ones included.
    pub fn tokens(&self, sequence: usize) -> Result<u64> {
        self.config.check_sequence(sequence)?;
        Ok(self.table.extent(sequence).tokens)
    }

    /// How many tokens the pool's free pages could hold, if it has a stated
    /// [`capacity`](CacheConfig::capacity).
    pub fn free_tokens(&self) -> Option<usize> {
        self.table.free_tokens(0)
    }

    /// The memory that the backend has set aside for keys and values.
    pub fn bytes(&self) -> u64 {
        self.cache.bytes()
    }

    fn start(&mut self, request: &Request<'_>, step: &Step) -> Result<Pending<Output>> {
        self.change(&Change::of_step(step, &self.config), |cache| cache.push(request, step))
    }

    fn change<T>(
        &mut self,
        change: &Change,
        make: impl FnOnce(&mut dyn Streaming) -> Result<T>,
    ) -> Result<T> {
        self.table.check(change, 0)?;
        make(&mut *self.cache).inspect(|_| self.table.apply(change))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("config", &self.config).finish_non_exhaustive()
    }
}
