//! A cache for each layer. All hold the same sequences.

use super::Model;
use anyhow::Result;
use attnscope::ndarray::{Array2, Axis};
use attnscope::{Attention, Backend, CacheConfig, Output, Stream};

pub struct Caches<'a> {
    pub model: &'a Model,
    attention: Attention,
    layers: Vec<Stream>,
}

pub struct Step {
    /// The last block's row for each token fed.
    pub hidden: Array2<f32>,
    /// One for each layer.
    pub attention: Vec<Output>,
}

impl<'a> Caches<'a> {
    pub fn new(
        model: &'a Model,
        backend: &dyn Backend,
        cache: &CacheConfig,
        attention: Attention,
    ) -> Result<Self> {
        let layers = model.blocks.iter().map(|_| Stream::new(backend, cache));
        Ok(Self { model, attention, layers: layers.collect::<Result<_, _>>()? })
    }

    /// [`feed_packed`](Self::feed_packed) for sequence 0 alone.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Step> {
        self.feed_packed(&[(0, tokens)])
    }

    /// Gives each of these sequences its tokens, which passed [`Config::check_tokens`], in one step.
    ///
    /// [`Config::check_tokens`]: super::Config::check_tokens
    pub fn feed_packed(&mut self, arrivals: &[(usize, &[u32])]) -> Result<Step> {
        let tokens = arrivals.iter().flat_map(|(_, tokens)| *tokens);
        let rows = Vec::from_iter(tokens.map(|&token| token as usize));
        let counts = Vec::from_iter(arrivals.iter().map(|&(at, tokens)| (at, tokens.len())));
        let mut hidden = self.model.embedding.weight.select(Axis(0), &rows);
        let attention = (self.model.blocks.iter().zip(&mut self.layers))
            .map(|(block, cache)| block.apply(&mut hidden, cache, &self.attention, &counts))
            .collect::<Result<_>>()?;
        Ok(Step { hidden, attention })
    }

    pub fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        Ok(self.layers.iter_mut().try_for_each(|cache| cache.fork(from, to))?)
    }

    pub fn reset(&mut self, sequence: usize) -> Result<()> {
        Ok(self.layers.iter_mut().try_for_each(|cache| cache.reset(sequence))?)
    }

    /// Forgets the last `tokens` of a sequence.
    pub fn take_back(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        let kept = self.layers[0].tokens(sequence)? - tokens as u64;
        Ok(self.layers.iter_mut().try_for_each(|cache| cache.truncate(sequence, kept))?)
    }

    pub fn free_tokens(&self) -> Option<usize> {
        self.layers[0].free_tokens()
    }
}

/// Whether a step failed for want of pages. All layers have the same pages free, so it was the first
/// that refused, and nothing has changed.
pub fn is_full_pool(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(attnscope::Error::Limit { limit: "capacity", .. }))
}
