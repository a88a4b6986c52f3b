//! A streaming cache for host tensors, on any backend.

use crate::backend::{Private, Streaming};
use crate::spec::Request;
use crate::{Attention, Backend, CacheConfig, Inputs, Output, Result, Tensor};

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

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::{DType, Stats};
    use ndarray::Array2;

    /// `age` makes a cache that has just filled look as if it had evicted so many tokens.
    pub fn check_late_argmax<C: Streaming>(
        new: impl Fn(&CacheConfig) -> C,
        age: impl Fn(&mut C, u64),
    ) {
        let config = CacheConfig::new(DType::F32, 1, 4).window(2).keep_first(1);
        let push = |cache: &mut C, keys: &[f32]| {
            let k = Array2::from_shape_fn((keys.len(), 4), |(token, _)| keys[token]);
            let inputs = Inputs::<Tensor>::new(Array2::<f32>::ones(k.dim()), &k, &k);
            let attention = Attention::new().stats(Stats::ARGMAX);
            let problem = config.chunk(&attention, &inputs.map(Tensor::layout)).unwrap();
            let pending = cache.push(&Request::checked(problem, &inputs).unwrap()).unwrap();
            Vec::from_iter(pollster::block_on(pending).unwrap().argmax().unwrap().iter().copied())
        };
        let (last, too_far) = (i32::MAX, CacheConfig::ARGMAX_TOO_FAR);
        // In the first case the first new token is 2^31 - 1. It ties with the next.
        for (evicted, expected) in [
            ((1 << 31) - 4, [last, last, too_far, 0]),
            ((1 << 32) - 4, [too_far, too_far, too_far, 0]),
            (1 << 32, [too_far, too_far, too_far, 0]),
        ] {
            let mut cache = new(&config);
            push(&mut cache, &[1.0, 0.0, 0.0]);
            age(&mut cache, evicted);
            assert_eq!(push(&mut cache, &[2.0, 2.0, 0.0, 0.0]), expected, "after {evicted} tokens");
        }
    }
}
