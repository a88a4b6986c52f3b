//! Layers that save, load and train as Burn's own do.
//!
//! Users store configs and records, and those must load in every later version:
//! - A new setting must be an `Option`. Burn's `Config` derive gives serde no defaults, so a stored
//!   config that lacks any other field is an error, `#[config(default)]` or not.
//! - A module's field names are the paths in its records. A new parameter must be an `Option` too.

mod direction;
mod mha;
mod mha_config;
mod mha_input;
mod projection;
mod sigma_reparam;
mod tokens;
mod variants;

pub use mha::{MhaOutput, MultiHeadAttention};
pub use mha_config::MultiHeadAttentionConfig;
pub use mha_input::MhaInput;
pub use projection::Projection;
pub use sigma_reparam::{SigmaReparamLinear, SigmaReparamLinearConfig};
pub use tokens::{LearnedTokens, LearnedTokensConfig};

use crate::device::check_same;
use crate::{Error, Result};
use burn::tensor::Tensor;

/// Fails unless `x` is `[B, N, features]` and Burn could combine it with `weights`.
fn check_sequence(
    name: &'static str,
    x: &Tensor<3>,
    features: usize,
    weights: &Tensor<2>,
) -> Result<()> {
    check_same(name, &x.device(), &weights.device())?;
    if x.dims()[2] != features {
        let expected = format!("[batch, tokens, {features}]");
        return Err(Error::argument(name, format!("{:?}", x.dims()), expected));
    }
    if weights.dtype().is_float() && x.dtype() != weights.dtype() {
        let expected = format!("{}, the type of the weights", weights.dtype().name());
        return Err(Error::argument(name, x.dtype().name(), expected));
    }
    Ok(())
}
