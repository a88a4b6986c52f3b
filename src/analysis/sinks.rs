//! Finds the keys that take much of a head's weight.

use super::check_fraction;
use super::sequences::{Head, sequences};
use crate::error::{Error, Result};
use crate::spec::Output;

/// A sink takes this share, at least, of the weight that uniform attention gives to other keys.
const LEAD_OVER_UNIFORM: f64 = 0.2;

/// A key that draws much of a head's weight. This is a real key, not the extra logit of
/// [`Inputs::sink`](crate::Inputs::sink()).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sink {
    /// The query head.
    pub head: usize,
    /// The key's index, counted from the first key after any left padding. In the results of a cache
    /// it is a column of [`Output::key_tokens`].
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
    left_padding: Option<Vec<usize>>,
    key_starts: Option<Vec<usize>>,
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
        Self {
            threshold: Self::DEFAULT_THRESHOLD,
            fewest_queries: None,
            left_padding: None,
            key_starts: None,
        }
    }

    /// Sets the mean weight that a sink must exceed, from 0 to 1.
    ///
    /// A sink must also exceed `u + 0.2 (1 - u)`, where `u` is what uniform attention gives its key.
    /// A threshold under the default asks for weak keys too, and so applies alone.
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

    /// Gives each sequence's left padding, as [`Attention::padding`](crate::Attention::padding)
    /// finds it.
    ///
    /// The results of a call on host tensors carry their own. In those of a plan it is taken to be the
    /// first keys that no query sees, unless they end as a window's edge does. So give it for a
    /// padded plan that decodes: one query looks the same behind either.
    pub fn left_padding(self, keys: impl Into<Vec<usize>>) -> Self {
        Self { left_padding: Some(keys.into()), ..self }
    }

    /// Gives the starts of packed keys, which the results of a plan need. Those of a call on host
    /// tensors carry their own.
    pub fn key_starts(self, starts: impl Into<Vec<usize>>) -> Self {
        Self { key_starts: Some(starts.into()), ..self }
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

    fn is_met(&self, total: &Total) -> bool {
        let (weight, uniform) = (total.mean(total.mass), total.mean(total.uniform_mass));
        // Where every query sees one key, rounding alone would decide.
        let stands_out = weight - uniform > (LEAD_OVER_UNIFORM * (1.0 - uniform)).max(1e-3);
        weight as f32 > self.threshold && (stands_out || self.threshold < Self::DEFAULT_THRESHOLD)
    }
}

/// The heads whose first key after any left padding is a sink by this
/// [`threshold`](SinkRule::threshold), strongest first. Gu et al., 2024, use
/// [0.3](SinkRule::DEFAULT_THRESHOLD).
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
        let sink = |(key, total): (usize, &Total)| Sink {
            head,
            key,
            mean_weight: total.mean(total.mass) as f32,
            queries: total.queries,
        };
        let keys = totals.iter().enumerate();
        sinks.extend(keys.clone().find(|(_, total)| total.mass.is_nan()).map(sink));
        sinks.extend(keys.filter(|(_, total)| rule.is_met(total)).map(sink));
    }
    // A NaN may have either sign, and `total_cmp` ranks only the positive ones above all numbers.
    sinks.sort_by(|a, b| b.mean_weight.abs().total_cmp(&a.mean_weight.abs()));
    Ok(sinks)
}

#[derive(Clone, Copy, Default)]
struct Total {
    mass: f64,
    uniform_mass: f64,
    queries: usize,
}

impl Total {
    fn mean(&self, mass: f64) -> f64 {
        mass / self.queries.max(1) as f64
    }
}

/// Sums over the sequences, by head and by key after the padding.
fn pool(keys: usize, output: &Output, rule: &SinkRule) -> Result<Vec<Vec<Total>>> {
    let sequences = sequences(output, rule.key_starts.as_deref())?;
    let Some(first) = sequences.first() else { return Ok(Vec::new()) };
    let paddings = left_paddings(&sequences, output, rule)?;
    let longest = sequences.iter().map(|heads| heads[0].mass.len()).fold(0, usize::max);
    let mut totals = vec![vec![Total::default(); longest.min(keys)]; first.len()];
    for (heads, padding) in sequences.iter().zip(paddings) {
        for (Head { mass, viewers }, totals) in heads.iter().zip(&mut totals) {
            let fewest = rule.fewest_of(viewers.of_key.iter().copied().fold(0, usize::max));
            let uniform_mass = viewers.uniform_mass();
            for (total, key) in totals.iter_mut().zip(padding..mass.len()) {
                if viewers.of_key[key] >= fewest || mass[key].is_nan() {
                    total.mass += f64::from(mass[key]);
                    total.uniform_mass += uniform_mass[key];
                    total.queries += viewers.of_key[key];
                }
            }
        }
    }
    Ok(totals)
}

fn left_paddings(sequences: &[Vec<Head>], output: &Output, rule: &SinkRule) -> Result<Vec<usize>> {
    let widest = sequences.iter().flatten().map(|head| head.viewers.seen.len()).fold(0, usize::max);
    let guess = |heads: &Vec<Head>| {
        heads.iter().filter_map(|head| head.viewers.left_padding(widest)).min().unwrap_or(0)
    };
    // Neither a cache nor a packed sequence has any.
    let has_none = output.key_tokens().is_ok() || rule.key_starts.is_some();
    match (&rule.left_padding, &output.left_padding) {
        (Some(given), _) if given.len() == sequences.len() => Ok(given.clone()),
        (Some(given), _) => Err(Error::argument(
            "left_padding",
            format!("{} values", given.len()),
            format!("{}, one per sequence", sequences.len()),
        )),
        _ if has_none => Ok(vec![0; sequences.len()]),
        (_, Some(spans)) => Ok(spans.iter().map(|span| span.left_padding).collect()),
        (_, None) => Ok(sequences.iter().map(guess).collect()),
    }
}
