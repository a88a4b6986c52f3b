//! What scoring a text gives.

use crate::flags::ModelFlags;
use crate::policy::Policy;
use serde_json::{Map, json};
use std::ops::RangeInclusive;

pub struct Losses {
    pub policy: Policy,
    /// Entry `i` is `-ln p` of token `i + 1`.
    pub nll: Vec<f64>,
    /// What a token takes in the caches of all layers.
    pub bytes_per_token: usize,
}

impl Losses {
    pub fn perplexity(&self) -> f64 {
        perplexity(&self.nll)
    }

    /// The positions of the predicted tokens and their perplexity, `span` at a time.
    pub fn by_position(&self, span: usize) -> impl Iterator<Item = (RangeInclusive<usize>, f64)> {
        self.nll.chunks(span).enumerate().map(move |(index, part)| {
            (index * span + 1..=index * span + part.len(), perplexity(part))
        })
    }
}

fn perplexity(nll: &[f64]) -> f64 {
    (nll.iter().sum::<f64>() / nll.len() as f64).exp()
}

pub fn to_json(flags: &ModelFlags, tokens: &[u32], results: &[Losses]) -> String {
    let entry = |losses: &Losses| {
        let Losses { bytes_per_token, nll, .. } = losses;
        json!({ "perplexity": losses.perplexity(), "bytes_per_token": bytes_per_token, "nll": nll })
    };
    let results: Map<_, _> =
        results.iter().map(|losses| (losses.policy.to_string(), entry(losses))).collect();
    let file = json!({
        "model": flags.model,
        "cache_type": flags.cache_type.to_string(),
        "token_ids": tokens,
        "results": results,
    });
    format!("{file}\n")
}
