//! What scoring a text gives.

use crate::policy::Policy;
use serde_json::{Map, json};
use std::ops::RangeInclusive;

pub struct Losses {
    pub policy: Policy,
    /// Entry `i` is `-ln p` of token `i + 1`.
    pub nll: Vec<f64>,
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

pub fn to_json(model: &str, tokens: &[u32], results: &[Losses]) -> String {
    let entry = |losses: &Losses| json!({ "perplexity": losses.perplexity(), "nll": losses.nll });
    let results: Map<_, _> =
        results.iter().map(|losses| (losses.policy.to_string(), entry(losses))).collect();
    format!("{}\n", json!({ "model": model, "token_ids": tokens, "results": results }))
}
