//! The rules that stretch a rotary embedding over a longer context, under the names that their
//! settings have in a Hugging Face `config.json`.

use crate::error::{Error, Result};
use std::f64::consts::TAU;

/// The settings of `"rope_type": "llama3"`, for [`Rope::llama3`](crate::Rope::llama3).
///
/// A pair that turns often over the original context keeps its frequency, one that turns seldom is
/// slowed by `factor`, and those between are blended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Llama3Scaling {
    factor: f64,
    original_length: usize,
    low_freq_factor: f64,
    high_freq_factor: f64,
}

impl Llama3Scaling {
    /// Llama 3.1 has 8 and 8,192.
    pub fn new(factor: f64, original_max_position_embeddings: usize) -> Self {
        let original_length = original_max_position_embeddings;
        Self { factor, original_length, low_freq_factor: 1.0, high_freq_factor: 4.0 }
    }

    /// Pairs with fewer turns than this are slowed in full. The default is 1.
    pub fn low_freq_factor(self, turns: f64) -> Self {
        Self { low_freq_factor: turns, ..self }
    }

    /// Pairs with more turns than this are left alone. The default is 4.
    pub fn high_freq_factor(self, turns: f64) -> Self {
        Self { high_freq_factor: turns, ..self }
    }

    fn apply(&self, frequencies: &mut [f64]) -> Result<()> {
        let (factor, length) = (positive("factor", self.factor)?, length(self.original_length)?);
        let few = positive("low_freq_factor", self.low_freq_factor)?;
        let many = positive("high_freq_factor", self.high_freq_factor)?;
        if few >= many {
            let expected = format!("less than high_freq_factor, {many}");
            return Err(Error::argument("rope", format!("low_freq_factor {few}"), expected));
        }
        for frequency in frequencies {
            let turns = frequency.abs() * length / TAU;
            slow(frequency, factor, (many - turns) / (many - few));
        }
        Ok(())
    }
}

/// The settings of `"rope_type": "yarn"` (Peng et al., 2023), for [`Rope::yarn`](crate::Rope::yarn).
///
/// YaRN slows the pairs that turn seldom over the original context, and multiplies both queries and
/// keys by an attention factor, which is `1 + 0.1 ln(factor)` by default.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct YarnScaling {
    factor: f64,
    original_length: usize,
    beta_fast: f64,
    beta_slow: f64,
    attention_factor: Option<f64>,
    mscales: [f64; 2],
    truncate: bool,
}

impl YarnScaling {
    /// Stretches the original context by `factor`.
    pub fn new(factor: f64, original_max_position_embeddings: usize) -> Self {
        Self {
            factor,
            original_length: original_max_position_embeddings,
            beta_fast: 32.0,
            beta_slow: 1.0,
            attention_factor: None,
            mscales: [0.0; 2],
            truncate: true,
        }
    }

    /// Pairs with more turns than this are left alone. The default is 32.
    pub fn beta_fast(self, turns: f64) -> Self {
        Self { beta_fast: turns, ..self }
    }

    /// Pairs with fewer turns than this are slowed in full. The default is 1.
    pub fn beta_slow(self, turns: f64) -> Self {
        Self { beta_slow: turns, ..self }
    }

    /// Sets the attention factor outright, whatever [`mscale`](Self::mscale) says.
    pub fn attention_factor(self, attention_factor: f64) -> Self {
        Self { attention_factor: Some(attention_factor), ..self }
    }

    /// Makes the attention factor `m(mscale) / m(mscale_all_dim)`, where `m(x)` is
    /// `1 + 0.1 x ln(factor)`. As in transformers, it has no effect if either is 0.
    ///
    /// DeepSeek's models also multiply their own scale by `m(mscale_all_dim)` squared. That belongs
    /// in [`Attention::scale`](crate::Attention::scale).
    pub fn mscale(self, mscale: f64, mscale_all_dim: f64) -> Self {
        Self { mscales: [mscale, mscale_all_dim], ..self }
    }

    /// Says whether the blended range is widened to whole pairs, as it is by default.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    fn resolved_attention_factor(&self) -> f64 {
        let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * self.factor.max(1.0).ln();
        self.attention_factor.unwrap_or(match self.mscales {
            [0.0, _] | [_, 0.0] => magnitude(1.0),
            [mscale, all_dim] => magnitude(mscale) / magnitude(all_dim),
        })
    }

    fn apply(&self, frequencies: &mut [f64], theta: Option<f64>) -> Result<()> {
        let Some(theta) = theta.filter(|&theta| theta > 1.0) else {
            let found = theta.map_or("given frequencies".into(), |theta| format!("theta {theta}"));
            return Err(Error::argument("rope", found, "a theta above 1 for YaRN"));
        };
        let (factor, length) = (positive("factor", self.factor)?, length(self.original_length)?);
        let many = positive("beta_fast", self.beta_fast)?;
        let few = positive("beta_slow", self.beta_slow)?;
        if few > many {
            let expected = format!("at most beta_fast, {many}");
            return Err(Error::argument("rope", format!("beta_slow {few}"), expected));
        }
        positive("attention_factor", self.resolved_attention_factor())?;

        let pairs = frequencies.len() as f64;
        let pair_with = |turns: f64| pairs * (length / (turns * TAU)).ln() / theta.ln();
        let (first, last) = (pair_with(many), pair_with(few));
        let (first, last) =
            if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        // Models were trained with these bounds, though the upper one counts features and not pairs.
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            slow(frequency, factor, (pair as f64 - first) / width);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    Linear(f64),
    Llama3(Llama3Scaling),
    Yarn(YarnScaling),
}

impl Scaling {
    /// `theta` is that of the frequencies, unless they were given one by one.
    pub fn apply(&self, frequencies: &mut [f64], theta: Option<f64>) -> Result<()> {
        match self {
            &Self::Linear(factor) => positive("factor", factor).map(|factor| {
                frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }),
            Self::Llama3(settings) => settings.apply(frequencies),
            Self::Yarn(settings) => settings.apply(frequencies, theta),
        }
    }

    pub fn score_factor(&self) -> f64 {
        match self {
            Self::Yarn(settings) => settings.resolved_attention_factor().powi(2),
            Self::Linear(_) | Self::Llama3(_) => 1.0,
        }
    }
}

/// A `share` of 1 or more divides by `factor`, and one of 0 or less changes nothing.
fn slow(frequency: &mut f64, factor: f64, share: f64) {
    let share = share.clamp(0.0, 1.0);
    *frequency *= 1.0 - share + share / factor;
}

fn length(original: usize) -> Result<f64> {
    positive("original_max_position_embeddings", original as f64)
}

pub fn positive(setting: &str, value: f64) -> Result<f64> {
    if value.is_finite() && value > 0.0 {
        return Ok(value);
    }
    Err(Error::argument("rope", format!("{setting} {value}"), "a finite number above 0"))
}
