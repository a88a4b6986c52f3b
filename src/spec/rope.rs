//! Rotary position embedding, as plain data.

use crate::error::{Error, Result};

/// How a cache rotates queries and keys by their slots.
///
/// Pair `i` turns by `slot * frequency(i)` radians. Of `R` rotated features, feature `f` pairs
/// with `f + R / 2`, as in Hugging Face's Llama.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rope {
    frequencies: Frequencies,
    rotated: Option<usize>,
    pub(crate) adjacent_pairs: bool,
    /// What it multiplies the scores by.
    pub(crate) score_factor: f64,
}

#[derive(Clone, Debug, PartialEq)]
enum Frequencies {
    Theta(f64),
    Given(Vec<f64>),
}

impl Rope {
    /// Pair `i` has the frequency `theta^(-2 i / R)`. Many models use 10,000.
    pub fn new(theta: f64) -> Self {
        Self {
            frequencies: Frequencies::Theta(theta),
            rotated: None,
            adjacent_pairs: false,
            score_factor: 1.0,
        }
    }

    /// Your own frequencies, one for each pair, as YaRN and Llama 3 need.
    pub fn from_frequencies(frequencies: Vec<f64>) -> Self {
        Self {
            frequencies: Frequencies::Given(frequencies),
            rotated: None,
            adjacent_pairs: false,
            score_factor: 1.0,
        }
    }

    /// Rotates only the first `features`. The default is all, or two for each given frequency.
    pub fn rotated(self, features: usize) -> Self {
        Self { rotated: Some(features), ..self }
    }

    /// Pairs feature `2 i` with `2 i + 1`, as GPT-J does.
    pub fn adjacent_pairs(self) -> Self {
        Self { adjacent_pairs: true, ..self }
    }

    /// One for each pair.
    pub(crate) fn frequencies(&self, head_dim: usize) -> Result<Vec<f64>> {
        let rotated = self.rotated.unwrap_or(match &self.frequencies {
            Frequencies::Theta(_) => head_dim,
            Frequencies::Given(given) => 2 * given.len(),
        });
        if !rotated.is_multiple_of(2) || !(2..=head_dim).contains(&rotated) {
            let expected = format!("an even number from 2 to the head size, {head_dim}");
            return Err(Error::argument("rope", format!("{rotated} rotated features"), expected));
        }
        let frequencies = match &self.frequencies {
            &Frequencies::Theta(theta) if !(theta.is_finite() && theta > 0.0) => {
                return Err(Error::argument(
                    "rope",
                    format!("theta {theta}"),
                    "a finite number above 0",
                ));
            }
            Frequencies::Theta(theta) => (0..rotated / 2)
                .map(|pair| theta.powf(-2.0 * pair as f64 / rotated as f64))
                .collect(),
            Frequencies::Given(given) => given.clone(),
        };
        if frequencies.len() != rotated / 2 {
            let found = format!("{} frequencies", frequencies.len());
            return Err(Error::argument(
                "rope",
                found,
                format!("one for each pair of {rotated} features"),
            ));
        }
        match frequencies.iter().find(|frequency| !frequency.is_finite()) {
            Some(bad) => {
                Err(Error::argument("rope", format!("a frequency of {bad}"), "finite ones"))
            }
            None => Ok(frequencies),
        }
    }
}
