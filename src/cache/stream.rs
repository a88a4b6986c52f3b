//! A streaming cache for host tensors, on any backend.

use crate::backend::{Backend, Private, Streaming};
use crate::error::Result;
use crate::spec::{Attention, CacheConfig, Inputs, Output, Request, Tensor};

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
pub struct Stream {
    config: CacheConfig,
    cache: Box<dyn Streaming>,
}

impl Stream {
    /// An empty cache on this backend.
    pub fn new(backend: &dyn Backend, config: &CacheConfig) -> Result<Self> {
        config.check()?;
        Ok(Self { config: config.clone(), cache: backend.executor(Private).stream(config)? })
    }

    /// Appends a chunk of tokens, and gives each one's attention over the cache as it then stood.
    ///
    /// `q`, `k` and `v` have a row for each new token. `inputs` may also have `temperature`, `sink`,
    /// `alibi`, and `query_lengths` for how many tokens are real in each sequence. ALiBi counts
    /// distance in slots; `argmax` and `prefix_mass` count tokens from the start of the stream.
    /// An `argmax` of 2^31 or more is given as [`CacheConfig::ARGMAX_TOO_FAR`].
    ///
    /// Bad input, or no room for the cache to grow, leaves it as it was.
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
        let problem = self.config.chunk(attention, &inputs.map(Tensor::layout))?;
        let pending = self.cache.push(&Request::checked(problem, inputs)?)?;
        pending.await
    }

    /// Empties one sequence of the batch.
    pub fn reset(&mut self, sequence: usize) -> Result<()> {
        self.config.check_sequence(sequence)?;
        self.cache.reset(sequence)
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("config", &self.config).finish_non_exhaustive()
    }
}
