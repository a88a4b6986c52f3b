//! Settings of the multi-head attention layer.

use super::{LearnedTokensConfig, MultiHeadAttention, Projection, SigmaReparamLinearConfig};
use crate::{Error, Result};
use burn::config::Config;
use burn::module::{Initializer, Param};
use burn::nn::LinearConfig;
use burn::tensor::Device;

/// The core crate's limit.
const LARGEST_HEAD: usize = 1024;
const T5_MAX_DISTANCE: usize = 128;

/// Settings of a [`MultiHeadAttention`]. Apart from `bias`, every option is off by default.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct MultiHeadAttentionConfig {
    /// The size of each token.
    pub d_model: usize,
    /// The number of query heads, which divides `d_model`.
    pub n_heads: usize,
    /// The number of key and value heads, if several query heads share each.
    pub n_kv_heads: Option<usize>,
    /// Hides later keys. The last query lines up with the last key.
    #[config(default = false)]
    pub causal: bool,
    /// Hides the keys that lie this many tokens or more before the query.
    pub window: Option<usize>,
    /// Squeezes scores into `-softcap..softcap` with `tanh`.
    pub softcap: Option<f32>,
    /// Adds 1 to the softmax's denominator, like Burn's `quiet_softmax`.
    #[config(default = false)]
    pub softmax_1: bool,
    /// Learns one extra logit per head. It starts at 0, which is softmax_1.
    #[config(default = false)]
    pub learned_sink: bool,
    /// Learns one temperature per head. It starts at 1, and stays above 0.
    #[config(default = false)]
    pub learned_temperature: bool,
    /// Learns this many tokens, which go before the keys and values and which no mask hides.
    #[config(default = 0)]
    pub sink_tokens: usize,
    /// Makes the four projections [`SigmaReparamLinear`](crate::SigmaReparamLinear).
    #[config(default = false)]
    pub sigma_reparam: bool,
    /// Whether the projections have a bias.
    #[config(default = true)]
    pub bias: bool,
    /// The projections' first values. The default is that of Burn's linear layer.
    #[config(default = "LinearConfig::new(1, 1).initializer")]
    pub initializer: Initializer,
    /// In training, drops each weight with this probability on its way to the output.
    pub dropout: Option<f32>,
    /// Learns a bias for each head and each of so many buckets of distance, as T5 does with 32. A
    /// layer that is not causal gives half of them to later keys. The bias starts at 0.
    pub relative_buckets: Option<usize>,
    /// The distance from which all keys share the last bucket. The default is T5's 128.
    pub relative_max_distance: Option<usize>,
    // Later settings must be `Option`s, or stored configs stop loading: see `mod.rs`.
}

impl MultiHeadAttentionConfig {
    /// Makes the layer. It can be made and loaded on any backend, but runs only on a device from
    /// [`device`](crate::device()) or its siblings.
    pub fn init(&self, device: &Device) -> Result<MultiHeadAttention> {
        let Self { d_model, n_heads, causal, window, softcap, softmax_1, .. } = *self;
        let n_kv_heads = self.n_kv_heads.unwrap_or(n_heads);
        self.check(n_kv_heads)?;

        let d_kv = d_model / n_heads * n_kv_heads;
        let per_head = || Initializer::Zeros.init([n_heads], device);
        let tokens = || LearnedTokensConfig::new(self.sink_tokens, d_model).init(device);
        Ok(MultiHeadAttention {
            query: self.projection(d_model, device)?,
            key: self.projection(d_kv, device)?,
            value: self.projection(d_kv, device)?,
            output: self.projection(d_model, device)?,
            sink: self.learned_sink.then(per_head),
            log_temperature: self.learned_temperature.then(per_head),
            sink_tokens: (self.sink_tokens > 0).then(tokens).transpose()?,
            relative_bias: (self.relative_buckets)
                .map(|buckets| Initializer::Zeros.init([buckets, n_heads], device)),
            is_training: self.dropout.map(|_| Param::from_bool(true)),
            dropout: self.dropout,
            relative_max_distance: self.relative_max_distance.unwrap_or(T5_MAX_DISTANCE),
            d_model,
            n_heads,
            causal,
            window,
            softcap,
            softmax_1,
        })
    }

    fn projection(&self, d_output: usize, device: &Device) -> Result<Projection> {
        let initializer = self.initializer.clone();
        Ok(if self.sigma_reparam {
            let config = SigmaReparamLinearConfig::new(self.d_model, d_output);
            config.with_bias(self.bias).with_initializer(initializer).init(device)?.into()
        } else {
            let config = LinearConfig::new(self.d_model, d_output);
            config.with_bias(self.bias).with_initializer(initializer).init(device).into()
        })
    }

    fn check(&self, n_kv_heads: usize) -> Result<()> {
        let Self { d_model, n_heads, .. } = *self;
        Error::check_not_zero("d_model", d_model)?;
        if !d_model.is_multiple_of(n_heads) || d_model / n_heads > LARGEST_HEAD {
            let expected =
                format!("a divisor of `d_model`, {d_model}, for heads of 1 to {LARGEST_HEAD}");
            return Err(Error::argument("n_heads", n_heads, expected));
        }
        if !n_heads.is_multiple_of(n_kv_heads) {
            let expected = format!("a divisor of `n_heads`, {n_heads}");
            return Err(Error::argument("n_kv_heads", n_kv_heads, expected));
        }
        Error::check_not_zero("window", self.window.unwrap_or(1))?;
        if let Some(cap) = self.softcap.filter(|cap| !cap.is_normal() || *cap < 0.0) {
            return Err(Error::argument("softcap", cap, "a finite number above 0"));
        }
        if let Some(dropout) = self.dropout.filter(|dropout| !(0.0..1.0).contains(dropout)) {
            return Err(Error::argument("dropout", dropout, "a probability from 0 to under 1"));
        }
        if let Some(buckets) = self.relative_buckets {
            if buckets < 4 {
                return Err(Error::argument("relative_buckets", buckets, "at least 4"));
            }
            let exact = if self.causal { buckets / 2 } else { buckets / 4 };
            let far = self.relative_max_distance.unwrap_or(T5_MAX_DISTANCE);
            if far <= exact || i32::try_from(far).is_err() {
                let expected = format!("over the {exact} exact distances, and under 2^31");
                return Err(Error::argument("relative_max_distance", far, expected));
            }
        }
        if self.softmax_1 && self.learned_sink {
            let expected = "only one of them: a learned sink starts as softmax_1";
            return Err(Error::argument("learned_sink", "it and `softmax_1`", expected));
        }
        Ok(())
    }
}
