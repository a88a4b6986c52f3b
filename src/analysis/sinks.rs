//! Finds the keys that take much of a head's weight.

use super::check_fraction;
use crate::{Error, Output, Result};

/// A key that draws much of a head's weight. This is a real key, not the extra logit of
/// [`Inputs::sink`](crate::Inputs::sink()).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sink {
    /// The query head.
    pub head: usize,
    /// The key's index.
    pub key: usize,
    /// The mean weight that the key gets from the queries that see it, or NaN.
    pub mean_weight: f32,
    /// How many queries the mean is over, in the whole batch.
    pub queries: usize,
}

/// What [`find_sinks`] takes for a sink. Values are checked there.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct SinkRule {
    threshold: f32,
    fewest_queries: Option<usize>,
}

impl Default for SinkRule {
    fn default() -> Self {
        Self::new()
    }
}

impl SinkRule {
    /// The threshold of Gu et al., 2024.
    pub const DEFAULT_THRESHOLD: f32 = 0.3;

    /// The default rule.
    pub fn new() -> Self {
        Self { threshold: Self::DEFAULT_THRESHOLD, fewest_queries: None }
    }

    /// Sets the mean weight that a sink must exceed, from 0 to 1.
    pub fn threshold(self, threshold: f32) -> Self {
        Self { threshold, ..self }
    }

    /// Leaves a sequence out of a key's mean if fewer of its queries than this see the key.
    ///
    /// The last keys of a causal text have so few queries that any local head would make sinks of
    /// them. With `n` the most queries that see one key of the sequence, the default is the lesser
    /// of 16 and `n / 2`. It is raised above `1 / threshold`, so that no single query makes a sink,
    /// but never above `n`.
    pub fn fewest_queries(self, queries: usize) -> Self {
        Self { fewest_queries: Some(queries), ..self }
    }

    fn check(&self) -> Result<()> {
        if self.fewest_queries == Some(0) {
            return Err(Error::argument("fewest_queries", 0, "at least 1"));
        }
        check_fraction("threshold", self.threshold)
    }

    fn fewest_of(&self, most: usize) -> usize {
        let outvote_one = (self.threshold.recip() + 1.0) as usize;
        self.fewest_queries.unwrap_or((most / 2).min(16).max(outvote_one).min(most))
    }
}

/// The heads whose mean weight on the first key is above `threshold`, strongest first. Gu et al.,
/// 2024, use [0.3](SinkRule::DEFAULT_THRESHOLD).
///
/// `output` must hold `Stats::KEY_MASS | Stats::VISIBLE_QUERIES`. A head whose mean is NaN is
/// listed too, ahead of the rest.
pub fn sink_heads(output: &Output, threshold: f32) -> Result<Vec<Sink>> {
    among_first_keys(1, output, &SinkRule::new().threshold(threshold).fewest_queries(1))
}

/// The sinks at any key, strongest first.
///
/// `output` must hold `Stats::KEY_MASS | Stats::VISIBLE_QUERIES`. A head with NaN weights is listed
/// ahead of the rest, once, at the first key that has one.
///
/// ```
/// use attnscope::analysis::{SinkRule, find_sinks, sink_heads};
/// use attnscope::{Attention, Inputs, Reference, Stats, ndarray::{Array3, s}};
///
/// let mut scores = Array3::<f32>::zeros((2, 32, 32));
/// scores.slice_mut(s![1, .., 7]).fill(5.0);
/// let attn = Attention::new().stats(Stats::KEY_MASS | Stats::VISIBLE_QUERIES);
/// let output = attn.run(&Reference, &Inputs::from_scores(scores))?;
///
/// let sinks = find_sinks(&output, &SinkRule::new())?;
/// assert_eq!((sinks.len(), sinks[0].head, sinks[0].key), (1, 1, 7));
/// assert!(sink_heads(&output, 0.3)?.is_empty());
/// # Ok::<(), attnscope::Error>(())
/// ```
pub fn find_sinks(output: &Output, rule: &SinkRule) -> Result<Vec<Sink>> {
    among_first_keys(usize::MAX, output, rule)
}

fn among_first_keys(keys: usize, output: &Output, rule: &SinkRule) -> Result<Vec<Sink>> {
    rule.check()?;
    let mut sinks = Vec::new();
    for (head, totals) in pool(keys, output, rule)?.into_iter().enumerate() {
        let means = totals.iter().enumerate().map(|(key, total)| {
            let mean_weight = (total.mass / total.queries.max(1) as f64) as f32;
            Sink { head, key, mean_weight, queries: total.queries }
        });
        sinks.extend(means.clone().find(|sink| sink.mean_weight.is_nan()));
        sinks.extend(means.filter(|sink| sink.mean_weight > rule.threshold));
    }
    // A NaN may have either sign, and `total_cmp` ranks only the positive ones above all numbers.
    sinks.sort_by(|a, b| b.mean_weight.abs().total_cmp(&a.mean_weight.abs()));
    Ok(sinks)
}

#[derive(Clone, Copy, Default)]
struct Total {
    mass: f64,
    queries: usize,
}

/// Sums over the batch, by head and key.
fn pool(keys: usize, output: &Output, rule: &SinkRule) -> Result<Vec<Vec<Total>>> {
    let (mass, queries) = (output.key_mass()?, output.visible_queries()?);
    if mass.is_empty() {
        return Ok(Vec::new());
    }
    let mut lengths = mass.shape().iter().rev().copied();
    let (keys, heads) = (lengths.next().unwrap_or(1).min(keys), lengths.next().unwrap_or(1));
    let mut totals = vec![vec![Total::default(); keys]; heads];
    for (index, (mass, queries)) in mass.rows().into_iter().zip(queries.rows()).enumerate() {
        let fewest = rule.fewest_of(queries.fold(0, |most, &count| most.max(count as usize)));
        for ((total, &mass), &queries) in totals[index % heads].iter_mut().zip(mass).zip(queries) {
            if queries as usize >= fewest || mass.is_nan() {
                total.mass += f64::from(mass);
                total.queries += queries as usize;
            }
        }
    }
    Ok(totals)
}
