//! Learned tokens that go before a sequence.

use super::check_sequence;
use crate::{Error, Result};
use burn::config::Config;
use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};

/// Settings of [`LearnedTokens`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct LearnedTokensConfig {
    /// How many tokens there are.
    pub count: usize,
    /// The size of each.
    pub d_model: usize,
    /// Their first values. The default is normal, with a deviation of 0.02.
    #[config(default = "Initializer::Normal { mean: 0.0, std: 0.02 }")]
    pub initializer: Initializer,
    // Later settings must be `Option`s, or stored configs stop loading: see `mod.rs`.
}

impl LearnedTokensConfig {
    /// Makes the tokens, on any backend.
    pub fn init(&self, device: &Device) -> Result<LearnedTokens> {
        Error::check_not_zero("count", self.count)?;
        Error::check_not_zero("d_model", self.d_model)?;
        let fan = Some(self.d_model);
        Ok(LearnedTokens {
            tokens: self.initializer.init_with([self.count, self.d_model], fan, fan, device),
        })
    }
}

/// Learned tokens that pass through a whole model ahead of each sequence: the registers of Darcet
/// et al. (2024), or the sink token of StreamingLLM.
///
/// [`prepend`](Self::prepend) them after the embedding, name their count in each layer's
/// [`MhaInput::registers`](crate::MhaInput::registers), and [`strip`](Self::strip) them at the end.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct LearnedTokens {
    /// `[count, d_model]`.
    pub tokens: Param<Tensor<2>>,
}

impl LearnedTokens {
    /// How many tokens there are.
    pub fn count(&self) -> usize {
        self.tokens.lazy_shape()[0]
    }

    /// From `[B, N, d_model]` to `[B, count + N, d_model]`.
    pub fn prepend(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let tokens = self.tokens.val();
        let [count, d_model] = tokens.dims();
        check_sequence("x", &x, d_model, &tokens)?;
        let tokens = tokens.unsqueeze::<3>().expand([x.dims()[0], count, d_model]);
        Ok(Tensor::cat(vec![tokens, x], 1))
    }

    /// From `[B, count + N, features]` to `[B, N, features]`.
    pub fn strip(&self, x: Tensor<3>) -> Result<Tensor<3>> {
        let (count, tokens) = (self.count(), x.dims()[1]);
        if tokens <= count {
            let expected = format!("more than the {count} that `prepend` adds");
            return Err(Error::argument("x", format!("{tokens} tokens"), expected));
        }
        Ok(x.narrow(1, count, tokens - count))
    }
}
