//! A Llama-family decoder, and one text's run through it.

mod block;
mod checkpoint;
mod config;
mod layers;
mod rotary;

pub use config::Config;

use crate::policy::Policy;
use crate::source::Source;
use anyhow::{Result, ensure};
use attnscope::ndarray::{Array2, ArrayView2, Axis};
use attnscope::{Attention, Backend, Output, Stream};
use block::Block;
use checkpoint::Checkpoint;
use layers::{Linear, RmsNorm};

pub struct Model {
    pub config: Config,
    embedding: Linear,
    blocks: Vec<Block>,
    norm: RmsNorm,
    /// None if the embedding serves.
    head: Option<Linear>,
}

impl Model {
    pub fn load(source: &Source, config: Config) -> Result<Self> {
        let Config { vocabulary, width, epsilon, .. } = config;
        let mut weights = Checkpoint::read(source)?;
        let embedding = Linear::take(&mut weights, "model.embed_tokens", vocabulary, width)?;
        let blocks = (0..config.layers).map(|layer| Block::take(&mut weights, &config, layer));
        let blocks = blocks.collect::<Result<_>>()?;
        let norm = RmsNorm::take(&mut weights, "model.norm", width, epsilon)?;
        let has_head = !config.tied || weights.has("lm_head.weight");
        let head = has_head
            .then(|| Linear::take(&mut weights, "lm_head", vocabulary, width))
            .transpose()?;
        weights.finish()?;
        Ok(Self { config, embedding, blocks, norm, head })
    }

    pub fn start(
        &self,
        backend: &dyn Backend,
        policy: Policy,
        attention: Attention,
    ) -> Result<Run<'_>> {
        let cache = self.config.cache(policy)?;
        let caches = self.blocks.iter().map(|_| Stream::new(backend, &cache));
        Ok(Run { model: self, attention, caches: caches.collect::<Result<_, _>>()? })
    }

    /// The next token's logits, for each of these rows of [`Step::hidden`].
    pub fn logits(&self, hidden: ArrayView2<'_, f32>) -> Result<Array2<f32>> {
        let logits =
            self.head.as_ref().unwrap_or(&self.embedding).apply(self.norm.apply(hidden).view());
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        Ok(logits)
    }
}

pub struct Run<'a> {
    model: &'a Model,
    attention: Attention,
    caches: Vec<Stream>,
}

pub struct Step {
    /// The last block's row for each token fed.
    pub hidden: Array2<f32>,
    /// One for each layer.
    pub attention: Vec<Output>,
}

impl Run<'_> {
    /// Takes tokens that passed [`Config::check_tokens`].
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Step> {
        let rows: Vec<_> = tokens.iter().map(|&token| token as usize).collect();
        let mut hidden = self.model.embedding.weight.select(Axis(0), &rows);
        let attention = (self.model.blocks.iter().zip(&mut self.caches))
            .map(|(block, cache)| block.apply(&mut hidden, cache, &self.attention))
            .collect::<Result<_>>()?;
        Ok(Step { hidden, attention })
    }
}
