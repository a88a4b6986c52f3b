//! Holds losses to those of another run or another program.

use super::losses::Losses;
use crate::policy::Policy;
use crate::{terminal, text};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::collections::HashMap;
use std::path::Path;

#[derive(Deserialize)]
pub struct Expected {
    token_ids: Vec<u32>,
    results: HashMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    nll: Vec<f64>,
}

impl Expected {
    /// The file may go on past these tokens.
    pub fn read(path: &Path, tokens: &[u32], policies: &[Policy]) -> Result<Self> {
        let (expected, shown): (Self, _) = (text::read_json(path)?, path.display());
        ensure!(expected.token_ids.starts_with(tokens), "{shown} is about other tokens");
        for policy in policies {
            let entry = expected.results.get(&policy.to_string());
            let found =
                entry.with_context(|| format!("{shown} has no losses for {policy}"))?.nll.len();
            let needed = tokens.len() - 1;
            ensure!(found >= needed, "{shown} has {found} losses for {policy}, not {needed}");
        }
        Ok(expected)
    }

    /// Prints each policy's largest difference, and tells whether all are small enough.
    pub fn judge(&self, results: &[Losses], tolerance: f64) -> Result<bool> {
        let mut passed = true;
        for Losses { policy, nll, .. } in results {
            let pairs = nll.iter().zip(&self.results[&policy.to_string()].nll);
            let differences = pairs.map(|(found, expected)| (found - expected).abs()).zip(1usize..);
            let (worst, token) =
                differences.max_by(|a, b| a.0.total_cmp(&b.0)).context("no losses")?;
            let close = worst <= tolerance;
            let verdict = if close { "within" } else { "FAILED: over" };
            terminal::write(format_args!(
                "{policy}: largest difference {worst:.1e} at token {token}, {verdict} {tolerance:e}\n"
            ))?;
            passed &= close;
        }
        Ok(passed)
    }
}
