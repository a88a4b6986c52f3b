//! A Llama-family decoder.

mod block;
mod caches;
mod checkpoint;
mod config;
mod layers;
mod rotary;

pub use caches::{Caches, Step, is_full_pool};
pub use config::Config;

use crate::source::Source;
use anyhow::{Result, ensure};
use attnscope::ndarray::{Array2, ArrayView2};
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

    /// The next token's logits, for each of these rows of [`Step::hidden`].
    pub fn logits(&self, hidden: ArrayView2<'_, f32>) -> Result<Array2<f32>> {
        let logits =
            self.head.as_ref().unwrap_or(&self.embedding).apply(self.norm.apply(hidden).view());
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        Ok(logits)
    }
}
