//! Checks the results that depend on every row of a head: per-key statistics and summaries.

use super::{AnyTensor, FinishedCall};
use crate::bench::{Case, Operation};
use crate::front_end::{Options, Result};
use crate::{Expected, Stats, Tensor};

/// The most query-key pairs of one head that the reference runs in about a second.
pub const MOST_PAIRS: usize = 1 << 22;
/// How far a total may be from its exact value, as a share of that value.
const TOTAL_TOLERANCE: f64 = 1e-3;

impl FinishedCall<'_> {
    /// A line for each such result of the last head that is wrong.
    pub fn head_mismatches(&self) -> Result<Vec<String>> {
        let Case { batch, heads, queries, keys, options, .. } = self.case;
        let head = heads - 1;
        let mut results = Vec::new();
        for name in options.stats().per_key().names() {
            let view = self.result(name).expect("the call asked for it");
            results.push((name, view.read([0..batch, head..heads])?));
        }
        for name in ["head_summary", "width_by_position"] {
            if let Some(view) = self.result(name) {
                let last_head = head..heads;
                results.push((name, view.read([last_head])?));
            }
        }
        if results.is_empty() {
            return Ok(Vec::new());
        }

        let wrong: Vec<_> = if (batch * queries).saturating_mul(keys) <= MOST_PAIRS {
            let last_head = |name, view: &AnyTensor<'_>| {
                let count = match (name, self.case.operation) {
                    ("k" | "v", Operation::Attention { kv_heads, .. }) => kv_heads,
                    _ => heads,
                };
                view.read([0..batch, count - 1..count])
            };
            let inputs = self.inputs.try_map(last_head)?;
            let options = Options { stats: Some(options.stats() - Stats::WEIGHTS), ..options };
            let validation = Expected::new(&options.attention(), &inputs)?.check(results)?;
            let failed = validation.checks().iter().filter(|check| !check.passed());
            failed.map(ToString::to_string).collect()
        } else {
            let total = |(name, tensor): &(&str, Tensor<'_>)| {
                self.wrong_total(name, tensor.to_f32().iter().copied().map(f64::from).sum())
            };
            results.iter().filter_map(total).collect()
        };
        Ok(wrong.into_iter().map(|line| format!("head {head}: {line}")).collect())
    }

    /// For a head that is too large for the reference: what its mask alone says about a sum.
    fn wrong_total(&self, name: &str, total: f64) -> Option<String> {
        let case = &self.case;
        let seen = || (0..case.queries).map(|query| case.keys_seen(query, query));
        let in_all = |of_one: f64| of_one * case.batch as f64;
        let (least, most) = match name {
            // Each row that sees a key gives out 1, less what a sink takes.
            "key_mass" => {
                let rows = in_all(seen().filter(|&keys| keys > 0.0).count() as f64);
                (if case.options.softmax1 { 0.0 } else { rows }, rows)
            }
            "visible_queries" => (in_all(seen().sum()), in_all(seen().sum())),
            // A width is at least 1, and at most the visible keys and a sink.
            "width_by_position" => (case.queries as f64, seen().map(|keys| keys + 1.0).sum()),
            // A largest logit may be -inf, so this rules out only NaN.
            _ => (f64::NEG_INFINITY, f64::INFINITY),
        };
        let allowed = least * (1.0 - TOTAL_TOLERANCE)..=most * (1.0 + TOTAL_TOLERANCE);
        (!allowed.contains(&total))
            .then(|| format!("{name} sums to {total}, expected from {least} to {most}"))
    }
}
