//! The term of each weighted sum: what a key's weight is multiplied by.

use crate::spec::Stats;

/// A query and a key that it sees. Both count along the whole sequence, or a cache's whole stream.
#[derive(Clone, Copy)]
pub struct Pair {
    pub position: f64,
    pub key: f64,
    /// Where the sequence's first `prefix` keys end.
    pub prefix_end: f64,
}

pub fn term(statistic: Stats, pair: Pair) -> f64 {
    match statistic {
        Stats::PREFIX_MASS => f64::from(pair.key < pair.prefix_end),
        Stats::MEAN_DISTANCE => (pair.position - pair.key).abs(),
        _ => unreachable!("{statistic} has no term"),
    }
}
