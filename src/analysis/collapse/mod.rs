//! Watches the heads of a model through a training run.

mod alert;
mod csv;
mod detector;
mod history;
mod level;
mod plot;
mod rule;

pub use alert::{Alert, AlertKind};
pub use history::Span;
pub use rule::CollapseRule;

use crate::error::{Error, Result};
use crate::spec::HeadSummary;
use detector::Detector;
use history::History;
use std::collections::BTreeMap;

/// Reports heads that lose entropy suddenly, saturate, stay near uniform or are not finite, once an
/// episode.
///
/// A head that sharpens is learning, and raises nothing unless its logits run apart. Memory grows
/// with the number of heads, and not with the number of steps.
///
/// ```
/// use attnscope::analysis::CollapseMonitor;
/// use attnscope::{Attention, Inputs, Reference, Stats, ndarray::array};
///
/// let scores = array![[1.0f32, 0.5, 0.0, -0.5]];
/// let mut monitor = CollapseMonitor::default();
/// let mut alerts = Vec::new();
/// for step in 0..20 {
///     let scale = if step < 12 { 1.0 } else { 50.0 };
///     let attn = Attention::new().scale(scale).stats(Stats::HEAD_SUMMARY);
///     let summaries = attn.run(&Reference, &Inputs::from_scores(&scores))?.head_summaries()?;
///     alerts.extend(monitor.observe(step, 0, &summaries)?);
/// }
/// assert_eq!(alerts.len(), 1);
/// assert_eq!(alerts[0].to_string(), "step 12, layer 0, head 0: entropy share fell from 0.90 to 0.00");
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CollapseMonitor {
    rule: CollapseRule,
    layers: BTreeMap<usize, Layer>,
}

#[derive(Clone, Debug)]
struct Layer {
    last_step: u64,
    heads: Vec<Head>,
}

#[derive(Clone, Debug, Default)]
struct Head {
    detector: Detector,
    history: History,
}

impl CollapseMonitor {
    /// A monitor with these thresholds. `CollapseMonitor::default()` has the default ones.
    pub fn new(rule: CollapseRule) -> Result<Self> {
        rule.check()?;
        Ok(Self { rule, layers: BTreeMap::new() })
    }

    /// Takes a summary for each head of a layer, and returns the episodes that start with them.
    ///
    /// A layer's steps must rise, by any amounts, and its number of heads must stay the same; a
    /// refused call changes nothing. A summary in which no row sees two keys is passed over.
    pub fn observe(
        &mut self,
        step: u64,
        layer: usize,
        summaries: &[HeadSummary],
    ) -> Result<Vec<Alert>> {
        if let Some(known) = self.layers.get(&layer) {
            known.check_next(step, layer, summaries.len())?;
        }
        let new = || Layer { last_step: step, heads: vec![Head::default(); summaries.len()] };
        let state = self.layers.entry(layer).or_insert_with(new);
        state.last_step = step;

        let mut alerts = Vec::new();
        for (head, (state, summary)) in state.heads.iter_mut().zip(summaries).enumerate() {
            let kinds = state.observe(&self.rule, step, summary);
            alerts.extend(kinds.into_iter().map(|kind| Alert { step, layer, head, kind }));
        }
        Ok(alerts)
    }

    /// All of a head's past, oldest first; empty for a head that was never observed.
    ///
    /// A span starts as one observation. Whenever the history is full, its spans join in pairs.
    pub fn history(&self, layer: usize, head: usize) -> &[Span] {
        let head = self.layers.get(&layer).and_then(|layer| layer.heads.get(head));
        head.map_or(&[], |head| &head.history.spans)
    }

    /// Every history as CSV: the columns are `layer`, `head` and the fields of a [`Span`].
    pub fn to_csv(&self) -> String {
        csv::Table(self).to_string()
    }

    /// An SVG plot of entropy share by step, with a panel for each layer.
    pub fn to_svg(&self) -> String {
        plot::Plot::new(self).to_string()
    }
}

impl Layer {
    fn check_next(&self, step: u64, layer: usize, heads: usize) -> Result<()> {
        if step <= self.last_step {
            let expected = format!("a step after {}, the last of layer {layer}", self.last_step);
            return Err(Error::argument("step", step, expected));
        }
        if heads != self.heads.len() {
            let expected = format!("the {} that layer {layer} had before", self.heads.len());
            return Err(Error::argument("summaries", format!("{heads} heads"), expected));
        }
        Ok(())
    }

    fn histories(&self) -> impl Iterator<Item = (usize, &[Span])> + Clone {
        self.heads.iter().map(|head| &head.history.spans[..]).enumerate()
    }
}

impl Head {
    fn observe(&mut self, rule: &CollapseRule, step: u64, summary: &HeadSummary) -> Vec<AlertKind> {
        let finite = is_finite(summary).then_some(summary);
        if finite.is_some_and(has_no_choice) {
            return Vec::new();
        }
        let kinds = self.detector.observe(rule, step, finite);
        self.history.push(Span::new(step, finite, kinds.len()), rule.spans);
        kinds
    }
}

/// A share of 0 says that no row saw two keys, except in a summary made by hand, which has no width.
fn has_no_choice(summary: &HeadSummary) -> bool {
    summary.queries == 0 || (summary.entropy_share == 0.0 && summary.mean_width > 0.0)
}

fn is_finite(summary: &HeadSummary) -> bool {
    let entropies = [summary.mean_entropy, summary.least_entropy, summary.entropy_share];
    let others = [summary.mean_width, summary.sink_mass, summary.prefix_mass];
    // A `max_logit` of -inf only says that no key was visible.
    entropies.into_iter().chain(others).all(f32::is_finite) && summary.max_logit < f32::INFINITY
}
