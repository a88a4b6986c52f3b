//! One transformer block, around its cache.

use super::Config;
use super::checkpoint::Checkpoint;
use super::layers::{FeedForward, Linear, RmsNorm};
use anyhow::Result;
use attnscope::ndarray::{Array2, Ix3};
use attnscope::{Attention, Inputs, Output, Stream};

pub struct Block {
    head_dim: usize,
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
}

impl Block {
    pub fn take(weights: &mut Checkpoint, config: &Config, layer: usize) -> Result<Self> {
        let &Config { width, inner_width, head_dim, epsilon, .. } = config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        Ok(Self {
            head_dim,
            attention_norm: RmsNorm::take(weights, &name("input_layernorm"), width, epsilon)?,
            q: Linear::take(weights, &name("self_attn.q_proj"), queries, width)?,
            k: Linear::take(weights, &name("self_attn.k_proj"), keys, width)?,
            v: Linear::take(weights, &name("self_attn.v_proj"), keys, width)?,
            out: Linear::take(weights, &name("self_attn.o_proj"), width, queries)?,
            feed_forward_norm: RmsNorm::take(
                weights,
                &name("post_attention_layernorm"),
                width,
                epsilon,
            )?,
            feed_forward: FeedForward::take(weights, &name("mlp"), width, inner_width)?,
        })
    }

    /// Updates the new tokens' rows, and gives their attention for its statistics. `sequences`
    /// says how many of the rows each has, in turn.
    pub fn apply(
        &self,
        x: &mut Array2<f32>,
        cache: &mut Stream,
        attention: &Attention,
        sequences: &[(usize, usize)],
    ) -> Result<Output> {
        let tokens = x.nrows();
        let normed = self.attention_norm.apply(x.view());
        let by_head = |projection: &Linear| {
            let rows = projection.apply(normed.view());
            let shape = (tokens, rows.ncols() / self.head_dim, self.head_dim);
            rows.into_shape_with_order(shape).map(|rows| rows.permuted_axes([1, 0, 2]))
        };
        // No positions here: the cache rotates by slot.
        let inputs = Inputs::new(by_head(&self.q)?, by_head(&self.k)?, by_head(&self.v)?);
        let output = cache.push_packed(attention, &inputs, sequences)?;

        let by_token = output.out::<f32>()?.into_dimensionality::<Ix3>()?.permuted_axes([1, 0, 2]);
        *x += &self.out.apply(by_token.to_shape((tokens, self.out.weight.ncols()))?.view());
        *x += &self.feed_forward.apply(self.feed_forward_norm.apply(x.view()).view());
        Ok(output)
    }
}
