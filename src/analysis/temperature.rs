//! Temperatures that sharpen attention over more keys than a model was trained on.

use crate::error::{Error, Result};
use crate::spec::Output;
use ndarray::ArrayD;

/// A temperature for each context length: 1 up to the trained length, and lower past it.
///
/// ```
/// use attnscope::analysis::TemperatureRule;
/// use attnscope::{Attention, Inputs, Mask, Reference, Stats, Tensor, ndarray::Array2};
///
/// assert!((TemperatureRule::yarn(4096)?.temperature(32 * 4096) - 0.551493).abs() < 1e-6);
///
/// // Each row gets the temperature for the keys that it sees.
/// let x = Array2::<f32>::ones((16, 8));
/// let inputs: Inputs<Tensor> = Inputs::new(&x, &x, &x);
/// let attn = Attention::new().mask(Mask::causal());
/// let counts = attn.clone().stats(Stats::VISIBLE_KEYS).run(&Reference, &inputs)?;
/// let temperature = TemperatureRule::log_length(4)?.per_row(&counts)?;
/// assert_eq!((temperature[3], temperature[15]), (1.0, 0.5));
/// attn.run(&Reference, &inputs.temperature(temperature))?;
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TemperatureRule {
    formula: Formula,
    trained_length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Formula {
    Yarn,
    LogLength,
}

impl TemperatureRule {
    /// YaRN's rule (Peng et al., 2023): `1 / (0.1 ln s + 1)^2` for a context `s` times the trained
    /// length. YaRN also changes RoPE's frequencies, which this leaves to you.
    pub fn yarn(trained_length: usize) -> Result<Self> {
        Self::new(Formula::Yarn, trained_length, 1)
    }

    /// Log-length scaling: over `n` keys, the logits are multiplied by `ln n / ln trained_length`.
    pub fn log_length(trained_length: usize) -> Result<Self> {
        Self::new(Formula::LogLength, trained_length, 2)
    }

    /// The temperature for a context of `keys`, to give to
    /// [`Attention::temperature`](crate::Attention::temperature).
    pub fn temperature(&self, keys: usize) -> f32 {
        let (keys, trained) = (keys as f64, self.trained_length as f64);
        let temperature = match self.formula {
            _ if keys <= trained => 1.0,
            Formula::Yarn => (0.1 * (keys / trained).ln() + 1.0).powi(-2),
            Formula::LogLength => trained.ln() / keys.ln(),
        };
        temperature as f32
    }

    /// Each row's temperature, to give to [`Inputs::temperature`](crate::Inputs::temperature()).
    /// `output` must hold [`Stats::VISIBLE_KEYS`](crate::Stats::VISIBLE_KEYS).
    pub fn per_row(&self, output: &Output) -> Result<ArrayD<f32>> {
        Ok(output.visible_keys()?.mapv(|keys| self.temperature(keys as usize)))
    }

    fn new(formula: Formula, trained_length: usize, shortest: usize) -> Result<Self> {
        if trained_length < shortest {
            let expected = format!("at least {shortest}");
            return Err(Error::argument("trained_length", trained_length, expected));
        }
        Ok(Self { formula, trained_length })
    }
}
