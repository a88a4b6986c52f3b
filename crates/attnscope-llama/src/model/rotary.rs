//! A model's rotary frequencies, under the names that Hugging Face's transformers gives the rules.

use anyhow::{Result, bail, ensure};
use attnscope::Rope;
use serde::Deserialize;
use std::f64::consts::TAU;

#[derive(Default, Deserialize)]
pub struct Scaling {
    rope_type: Option<String>,
    /// An older name, which some files have as well.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Scaling {
    pub fn rope(&self, theta: Option<f64>, head_dim: usize) -> Result<Rope> {
        let theta = positive("rope_theta", self.rope_theta.or(theta).or(Some(1e4)))?;
        let plain = (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64));
        let frequencies = match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            None | Some("default") => return Ok(Rope::new(theta)),
            Some("linear") => {
                let factor = positive("factor", self.factor)?;
                plain.map(|frequency| frequency / factor).collect()
            }
            Some("llama3") => plain.map(self.llama3()?).collect(),
            Some(other) => bail!("rope_type is {other:?}: expected default, linear or llama3"),
        };
        Ok(Rope::from_frequencies(frequencies))
    }

    /// Slows the pairs that make few turns over the first training length, and leaves fast ones be.
    fn llama3(&self) -> Result<impl Fn(f64) -> f64> {
        let factor = positive("factor", self.factor)?;
        let few = positive("low_freq_factor", self.low_freq_factor)?;
        let many = positive("high_freq_factor", self.high_freq_factor)?;
        let length =
            positive("original_max_position_embeddings", self.original_max_position_embeddings)?;
        ensure!(few < many, "rope scaling needs low_freq_factor below high_freq_factor");
        Ok(move |frequency: f64| {
            let unscaled = ((frequency * length / TAU - few) / (many - few)).clamp(0.0, 1.0);
            frequency * (unscaled + (1.0 - unscaled) / factor)
        })
    }
}

fn positive(name: &str, value: Option<f64>) -> Result<f64> {
    match value {
        Some(value) if value > 0.0 => Ok(value),
        _ => bail!("rotary embedding needs a {name} above 0"),
    }
}
