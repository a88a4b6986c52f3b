//! A model's rotary settings, under the names that Hugging Face's transformers gives them.

use anyhow::{Context, Result, bail};
use attnscope::{Llama3Scaling, Rope, YarnScaling};
use serde::Deserialize;

/// The fields of `config.json` that concern rotary embedding.
#[derive(Deserialize)]
pub struct Rotary {
    rope_theta: Option<f64>,
    rope_scaling: Option<Scaling>,
    /// Where transformers 5 puts the two above.
    rope_parameters: Option<Scaling>,
    max_position_embeddings: Option<usize>,
    original_max_position_embeddings: Option<usize>,
}

#[derive(Default, Deserialize)]
struct Scaling {
    rope_type: Option<String>,
    /// An older name, which some files have as well.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
}

impl Rotary {
    pub fn rope(self, head_dim: usize) -> Result<Rope> {
        let scaling = self.rope_scaling.or(self.rope_parameters).unwrap_or_default();
        let plain = Rope::new(scaling.rope_theta.or(self.rope_theta).unwrap_or(1e4));
        let original_length = (self.original_max_position_embeddings)
            .or(scaling.original_max_position_embeddings)
            .or(self.max_position_embeddings)
            .context("rope scaling needs original_max_position_embeddings");
        let rope = match scaling.rope_type.as_deref().or(scaling.r#type.as_deref()) {
            None | Some("default") => plain,
            Some("linear") => plain.linear(needed("factor", scaling.factor)?),
            Some("llama3") => plain.llama3(scaling.llama3(original_length?)?),
            Some("yarn") => {
                plain.yarn(scaling.yarn(original_length?, self.max_position_embeddings)?)
            }
            Some(other) => {
                bail!("rope_type is {other:?}: expected default, linear, llama3 or yarn")
            }
        };
        // A cache would refuse the same, but only once the weights have been loaded.
        rope.frequencies(head_dim)?;
        Ok(rope)
    }
}

impl Scaling {
    fn llama3(&self, original_length: usize) -> Result<Llama3Scaling> {
        Ok(Llama3Scaling::new(needed("factor", self.factor)?, original_length)
            .low_freq_factor(needed("low_freq_factor", self.low_freq_factor)?)
            .high_freq_factor(needed("high_freq_factor", self.high_freq_factor)?))
    }

    fn yarn(&self, original_length: usize, length: Option<usize>) -> Result<YarnScaling> {
        let implied = length.map(|length| length as f64 / original_length as f64);
        let mut yarn =
            YarnScaling::new(needed("factor", self.factor.or(implied))?, original_length)
                .mscale(self.mscale.unwrap_or(0.0), self.mscale_all_dim.unwrap_or(0.0))
                .truncate(self.truncate.unwrap_or(true));
        // To transformers a beta of 0 means the default.
        if let Some(turns) = self.beta_fast.filter(|&turns| turns != 0.0) {
            yarn = yarn.beta_fast(turns);
        }
        if let Some(turns) = self.beta_slow.filter(|&turns| turns != 0.0) {
            yarn = yarn.beta_slow(turns);
        }
        Ok(self.attention_factor.map_or(yarn, |factor| yarn.attention_factor(factor)))
    }
}

fn needed(name: &str, value: Option<f64>) -> Result<f64> {
    value.with_context(|| format!("rope scaling needs a {name}"))
}
