//! The term of each weighted sum, and the loop that sums weights times terms.

use crate::spec::Stats;

/// One weighted sum over a run of a row's keys.
pub fn over(keys: KeyRun<'_>, statistic: Stats) -> f64 {
    match statistic {
        Stats::PREFIX_MASS => keys.before(keys.prefix_end).sum(|_position, _key| 1.0),
        Stats::MEAN_DISTANCE => keys.sum(|position, key| (position - key).abs()),
        _ => unreachable!("{statistic} has no term"),
    }
}

/// A query's weights for consecutive keys. Positions and keys count along the whole sequence, or
/// along a cache's whole stream.
#[derive(Clone, Copy)]
pub struct KeyRun<'a> {
    pub weights: &'a [f32],
    pub first_key: u64,
    pub position: i64,
    /// Where the sequence's first `prefix` keys end.
    pub prefix_end: u64,
}

impl KeyRun<'_> {
    /// Skips the keys from `end` on, for a term that is 0 there.
    fn before(self, end: u64) -> Self {
        let len = end.saturating_sub(self.first_key).min(self.weights.len() as u64);
        Self { weights: &self.weights[..len as usize], ..self }
    }

    /// `term` takes the query's position and the key's index. It must be finite, since hidden keys
    /// take part with a weight of 0.
    fn sum(self, term: impl Fn(f64, f64) -> f64) -> f64 {
        if self.weights.is_empty() {
            return 0.0;
        }
        // Several sums, so that they are vectorised.
        const SUMS: usize = 8;
        let (position, (whole, rest)) = (self.position as f64, self.weights.as_chunks::<SUMS>());
        let mut keys: [f64; SUMS] = std::array::from_fn(|at| (self.first_key + at as u64) as f64);
        let mut sums = [0.0; SUMS];
        for weights in whole {
            for ((sum, key), &p) in sums.iter_mut().zip(&mut keys).zip(weights) {
                *sum += f64::from(p) * term(position, *key);
                *key += SUMS as f64;
            }
        }
        let last = rest.iter().zip(keys).map(|(&p, key)| f64::from(p) * term(position, key));
        sums.into_iter().chain(last).sum()
    }
}
