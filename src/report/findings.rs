//! What stands out in a model, in the sentences that the terminal and the page share.

use super::Report;
use super::cache_cost::Cost;
use super::layer::{Head, MeasuredLayer};
use super::layers::Layers;
use crate::analysis::Sink;
use crate::front_end::text::count;
use std::collections::BTreeSet;
use std::fmt;

/// A list stops here, and counts the rest.
const LONGEST_LIST: usize = 10;
/// A head is near collapse below this share of the entropy that its visible keys allow.
const COLLAPSED_BELOW: f32 = 0.05;

/// The heads that stand out in a model. It prints as numbered lists.
#[derive(Clone, Debug, PartialEq)]
pub struct Findings {
    /// The heads with the strongest sinks.
    pub sinks: Ranking,
    /// The heads with a NaN, and then those whose entropy is near collapse.
    pub concerns: Ranking,
    /// The heads in which the smaller cache moves most weight.
    pub cache: Ranking,
}

/// The ten heads, at most, in which one thing stands out most.
#[derive(Clone, Debug, PartialEq)]
pub struct Ranking {
    /// What stands out.
    pub title: &'static str,
    /// Worst first.
    pub items: Vec<Finding>,
    /// What the items leave out, or that there are none.
    pub summary: String,
}

/// What stands out in one head.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The layer's number.
    pub layer: usize,
    /// The query head's index.
    pub head: usize,
    /// What was found, in words.
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Concern {
    Nan,
    /// With its entropy share.
    Collapse(f32),
}

impl Concern {
    pub fn of(head: &Head) -> Option<Self> {
        let share = head.summary.entropy_share;
        let out_is_nan = head.cost.keeping_first.out_change.is_some_and(f32::is_nan);
        if head.summary.mean_entropy.is_nan() || out_is_nan {
            return Some(Self::Nan);
        }
        (head.has_choice && share < COLLAPSED_BELOW).then_some(Self::Collapse(share))
    }
}

impl fmt::Display for Concern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nan => f.write_str("NaN in its results"),
            Self::Collapse(share) => {
                write!(f, "near collapse, {:.1}% of full entropy", 100.0 * share)
            }
        }
    }
}

pub fn describe_sink(sink: &Sink, layer: &MeasuredLayer, model: &Layers) -> String {
    let token = model.token(layer.first_real_token + sink.key);
    let token = token.map(|token| format!(" \"{token}\"")).unwrap_or_default();
    format!("{:.3} on key {}{token}", sink.mean_weight, sink.key)
}

impl Findings {
    pub(super) fn of(report: &Report) -> Self {
        let (mut sinks, mut concerns, mut costs) = (Vec::new(), Vec::new(), Vec::new());
        for (source, layer) in report.numbered() {
            for (index, head) in layer.heads.iter().enumerate() {
                let finding = |text| Finding { layer: source.number, head: index, text };
                if let Some(sink) = head.sinks.first() {
                    sinks.push((
                        -sink.mean_weight,
                        finding(describe_sink(sink, layer, &report.model)),
                    ));
                }
                let cost = head.cost.keeping_first;
                if cost.weight_moved > 0.0 {
                    costs.push((-cost.weight_moved, finding(cost.to_string())));
                }
                concerns.extend(Concern::of(head).map(|x| (x, finding(x.to_string()))));
            }
        }
        let heads = report.layers.len() * report.rows.heads;
        Self {
            sinks: Ranking::ranked(
                "Strongest sinks, by mean weight",
                "Heads with a sink",
                sinks,
                heads,
            ),
            concerns: Ranking::ranked("Near collapse, or NaN", "Heads flagged", concerns, heads),
            cache: Ranking {
                summary: describe_mean_cost(report),
                ..Ranking::ranked("Cost of a smaller cache", "", costs, heads)
            },
        }
    }
}

fn describe_mean_cost(report: &Report) -> String {
    let mean = |of: fn(&Head) -> Cost| {
        let heads = report.layers.iter().flat_map(|layer| &layer.heads);
        let costs =
            Vec::from_iter(heads.filter(|head| Concern::of(head) != Some(Concern::Nan)).map(of));
        let changes: Option<f32> = costs.iter().map(|cost| cost.out_change).sum();
        let (moved, count): (f32, _) =
            (costs.iter().map(|x| x.weight_moved).sum(), costs.len() as f32);
        Cost { weight_moved: moved / count, out_change: changes.map(|sum| sum / count) }
    };
    let (with, without) =
        (mean(|head| head.cost.keeping_first), mean(|head| head.cost.keeping_none));
    if with.weight_moved.is_nan() {
        return "It is not known, since every head has a NaN.".into();
    }
    let caches = report.layers.iter().map(|layer| report.cache.describe(&layer.options));
    let caches = Vec::from_iter(BTreeSet::from_iter(caches)).join(" or ");
    let first = count(report.cache.keep_first, "first key", "first keys");
    format!("In the mean head, {caches} with {first} {with}. With none it {without}.")
}

impl Ranking {
    /// The least keys come first.
    pub(super) fn ranked<K: PartialOrd>(
        title: &'static str,
        counted: &str,
        mut all: Vec<(K, Finding)>,
        heads: usize,
    ) -> Self {
        all.sort_by(|(a, _), (b, _)| a.partial_cmp(b).expect("no key is NaN"));
        let summary = format!("{counted}: {} of {heads}.", all.len());
        let items = all.into_iter().take(LONGEST_LIST).map(|(_, finding)| finding).collect();
        Self { title, items, summary }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {}, head {}: {}", self.layer, self.head, self.text)
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}. {}", self.title, self.summary)?;
        (1..).zip(&self.items).try_for_each(|(rank, item)| writeln!(f, "{rank:3}. {item}"))
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.sinks, self.concerns, self.cache)
    }
}
