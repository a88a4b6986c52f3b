//! Rotary position embedding, as plain data.

use super::keys::MAX_FEATURES;
use super::rope_scaling::{Llama3Scaling, Scaling, YarnScaling, positive};
use crate::error::{Error, Result};

/// How a cache rotates queries and keys by their slots.
///
/// Pair `i` turns by `slot * frequency(i)` radians. Of `R` rotated features, feature `f` pairs
/// with `f + R / 2`, as in Hugging Face's Llama. The settings are checked when a cache is made.
///
/// ```
/// use attnscope::{Llama3Scaling, Rope, YarnScaling};
///
/// let llama = Rope::new(5e5).llama3(Llama3Scaling::new(8.0, 8192));
/// let qwen = Rope::new(1e6).yarn(YarnScaling::new(4.0, 32_768));
/// assert_eq!((llama.frequencies(128)?.len(), llama.score_factor()), (64, 1.0));
/// assert!((qwen.score_factor() - 1.2965).abs() < 1e-4);
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rope {
    frequencies: Frequencies,
    scaling: Option<Scaling>,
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
        Self::unscaled(Frequencies::Theta(theta))
    }

    /// Your own frequencies, one for each pair.
    pub fn from_frequencies(frequencies: Vec<f64>) -> Self {
        Self::unscaled(Frequencies::Given(frequencies))
    }

    fn unscaled(frequencies: Frequencies) -> Self {
        Self { frequencies, scaling: None, rotated: None, adjacent_pairs: false, score_factor: 1.0 }
    }

    /// Divides every frequency by `factor`, in place of any other scaling.
    pub fn linear(self, factor: f64) -> Self {
        self.scaled(Scaling::Linear(factor))
    }

    /// Scales the frequencies as Llama 3.1 and its successors do, in place of any other scaling.
    pub fn llama3(self, settings: Llama3Scaling) -> Self {
        self.scaled(Scaling::Llama3(settings))
    }

    /// Scales the frequencies and the scores by YaRN, in place of any other scaling. It needs a
    /// theta, and every feature must be rotated unless the attention factor is 1.
    pub fn yarn(self, settings: YarnScaling) -> Self {
        self.scaled(Scaling::Yarn(settings))
    }

    fn scaled(self, scaling: Scaling) -> Self {
        Self { scaling: Some(scaling), score_factor: scaling.score_factor(), ..self }
    }

    /// Rotates only the first `features`. The default is all, or two for each given frequency.
    pub fn rotated(self, features: usize) -> Self {
        Self { rotated: Some(features), ..self }
    }

    /// Pairs feature `2 i` with `2 i + 1`, as GPT-J does.
    pub fn adjacent_pairs(self) -> Self {
        Self { adjacent_pairs: true, ..self }
    }

    /// What a cache multiplies each product of a query and a key by: the square of YaRN's attention
    /// factor, or else 1. An engine that rotates for itself multiplies its scale by this.
    pub fn score_factor(&self) -> f64 {
        self.score_factor
    }

    /// The radians that each position adds to each pair, after any scaling. It fails on the
    /// settings that a cache with heads of this size would refuse.
    pub fn frequencies(&self, head_dim: usize) -> Result<Vec<f64>> {
        let rotated = self.rotated_features(head_dim)?;
        let (mut frequencies, theta) = match &self.frequencies {
            &Frequencies::Theta(theta) => {
                positive("theta", theta)?;
                let of_pair = |pair| theta.powf(-2.0 * pair as f64 / rotated as f64);
                ((0..rotated / 2).map(of_pair).collect(), Some(theta))
            }
            Frequencies::Given(given) => (given.clone(), None),
        };
        if frequencies.len() != rotated / 2 {
            let found = format!("{} frequencies", frequencies.len());
            let expected = format!("one for each pair of {rotated} features");
            return Err(Error::argument("rope", found, expected));
        }
        self.scaling.iter().try_for_each(|scaling| scaling.apply(&mut frequencies, theta))?;
        self.check_score_factor(rotated, head_dim)?;
        match frequencies.iter().find(|frequency| !frequency.is_finite()) {
            Some(bad) => {
                Err(Error::argument("rope", format!("a frequency of {bad}"), "finite ones"))
            }
            None => Ok(frequencies),
        }
    }

    fn rotated_features(&self, head_dim: usize) -> Result<usize> {
        if head_dim > MAX_FEATURES {
            return Err(Error::argument("head_dim", head_dim, format!("1 to {MAX_FEATURES}")));
        }
        let rotated = self.rotated.unwrap_or(match &self.frequencies {
            Frequencies::Theta(_) => head_dim,
            Frequencies::Given(given) => 2 * given.len(),
        });
        if !rotated.is_multiple_of(2) || !(2..=head_dim).contains(&rotated) {
            let expected = format!("an even number from 2 to the head size, {head_dim}");
            return Err(Error::argument("rope", format!("{rotated} rotated features"), expected));
        }
        Ok(rotated)
    }

    fn check_score_factor(&self, rotated: usize, head_dim: usize) -> Result<()> {
        let factor = self.score_factor;
        if !(factor > 0.0 && (factor as f32).is_normal()) {
            let found = format!("a score factor of {factor:e}");
            return Err(Error::argument("rope", found, "one above 0 that an f32 holds"));
        }
        // A model scales only the rotated features, and a cache can scale only whole scores.
        if factor != 1.0 && rotated < head_dim {
            let expected = format!("all {head_dim}, unless YaRN's attention factor is 1");
            return Err(Error::argument("rope", format!("{rotated} rotated features"), expected));
        }
        Ok(())
    }
}
