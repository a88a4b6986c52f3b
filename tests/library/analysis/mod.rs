//! The `analysis` module.

mod collapse;
mod collapse_runs;
mod formulas;
mod history;
mod sinks;

use attnscope::{Error, HeadSummary, Result};
use std::fmt::Debug;

#[track_caller]
fn assert_refused(result: Result<impl Debug>, argument: &str) {
    let is_refused = matches!(&result, Err(Error::Argument { name, .. }) if *name == argument);
    assert!(is_refused, "`{argument}` gave {result:?}");
}

/// A head whose entropy is this share of 4 nats.
fn summary(share: f32) -> HeadSummary {
    let mut summary = HeadSummary::default();
    summary.queries = 64;
    summary.entropy_share = share;
    summary.mean_entropy = 4.0 * share;
    summary.max_logit = 8.0 * (1.0 - share);
    summary
}
