//! A report's findings as numbers, a line of JSON for each head, and how two reports differ.

use super::Report;
use super::findings::{Concern, Finding, Ranking};
use super::layer::{Head, MeasuredLayer};
use super::layers::LayerSource;
use crate::front_end::text::count;
use crate::front_end::{Result, ensure};
use serde_json::{Map, Value, json};
use std::fmt;

/// The version of the lines' keys and meanings.
const FORMAT: u32 = 1;

/// How each head differs from the same head of an earlier report. It prints as numbered lists.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    /// The heads whose entropy, weight on sinks and cost of a smaller cache changed most.
    pub changes: Vec<Ranking>,
    /// Whether the inputs differ in length or in their tokens, which changes the figures too.
    pub inputs_differ: bool,
    lines: String,
}

/// A head, and where it is.
#[derive(Clone, Copy)]
struct Place<'a> {
    source: &'a LayerSource,
    layer: &'a MeasuredLayer,
    index: usize,
    head: &'a Head,
}

impl Report {
    /// A JSON object for each head, each on a line. `docs/report.md` lists the keys.
    pub fn json_lines(&self) -> String {
        lines(self.places().map(|place| self.object(place)))
    }

    /// With a report on the same layers, heads and smaller cache, such as an earlier checkpoint's.
    pub fn compare(&self, before: &Self) -> Result<Comparison> {
        let shape = |report: &Self| {
            let layers = count(report.layers.len(), "layer", "layers");
            format!("{layers} of {}", count(report.rows.heads, "head", "heads"))
        };
        let (own, other) = (shape(self), shape(before));
        ensure!(own == other, "{own} cannot be compared with {other}");
        ensure!(
            self.cache == before.cache,
            "the reports have different smaller caches: give both the same `window` and `keep_first`"
        );
        let pairs = || self.places().zip(before.places());
        for (now, then) in pairs() {
            let [now, then] = [now.source.number, then.source.number];
            ensure!(now == then, "layer {now} cannot be compared with layer {then}");
        }
        let object = |(now, then): (Place<'_>, Place<'_>)| {
            let mut object = self.object(now);
            for ((name, now), (_, then)) in figures(now.head).into_iter().zip(figures(then.head)) {
                object.insert(format!("{name}_before"), then.into());
                object.insert(format!("{name}_change"), (now - then).into());
            }
            object.insert("sinks_before".into(), before.sinks(then));
            object
        };
        let ranking = |title, figure: fn(&Head) -> f32| {
            let changes = pairs().filter_map(|(place, then)| {
                let (now, then) = (figure(place.head), figure(then.head));
                let text = format!("from {then:.3} to {now:.3}");
                let finding = Finding { layer: place.source.number, head: place.index, text };
                // Becoming NaN, or ceasing to be, is the largest change.
                let size = (now - then).abs().min(f32::INFINITY);
                (now != then && !(now.is_nan() && then.is_nan())).then_some((-size, finding))
            });
            Ranking::ranked(title, "Heads that changed", changes.collect(), pairs().count())
        };
        let lengths =
            |report: &Self| [report.rows.sequences, report.rows.queries, report.rows.keys];
        let tokens = self.model.tokens().zip(before.model.tokens());
        Ok(Comparison {
            changes: vec![
                ranking("Largest changes in mean entropy", |head| head.summary.mean_entropy),
                ranking("Largest changes in weight on sinks", |head| head.on_sinks),
                ranking("Largest changes in weight moved by the smaller cache", |head| {
                    head.cost.keeping_first.weight_moved
                }),
            ],
            inputs_differ: lengths(self) != lengths(before) || tokens.is_some_and(|(a, b)| a != b),
            lines: lines(pairs().map(object)),
        })
    }

    fn places(&self) -> impl Iterator<Item = Place<'_>> {
        self.numbered().flat_map(|(source, layer)| {
            layer.heads.iter().enumerate().map(move |(index, head)| Place {
                source,
                layer,
                index,
                head,
            })
        })
    }

    fn object(&self, place: Place<'_>) -> Map<String, Value> {
        let Place { source, layer, index, head } = place;
        let (behind, ahead) = self.cache.reach(&layer.options);
        let before_figures = [
            ("format", json!(FORMAT)),
            ("model", json!(self.model.name())),
            ("layer", json!(source.number)),
            ("source", json!(source.label())),
            ("head", json!(index)),
            ("queries", json!(head.summary.queries)),
        ];
        let concern = Concern::of(head).map(|concern| match concern {
            Concern::Nan => "nan",
            Concern::Collapse(_) => "near_collapse",
        });
        let after_figures = [
            ("sinks", self.sinks(place)),
            ("concern", json!(concern)),
            ("cache_window", json!(behind + ahead)),
            ("cache_keep_first", json!(self.cache.keep_first)),
        ];
        let figures = figures(head).map(|(name, value)| (name, value.into()));
        let all = before_figures.into_iter().chain(figures).chain(after_figures);
        all.map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn sinks(&self, Place { layer, head, .. }: Place<'_>) -> Value {
        let sinks = head.sinks.iter().map(|sink| {
            let token =
                self.model.tokens().and_then(|all| all.get(layer.first_real_token + sink.key));
            json!({"key": sink.key, "token": token, "mean_weight": sink.mean_weight})
        });
        sinks.collect()
    }
}

impl Comparison {
    /// Those of the later report, in which each figure `x` is joined by `x_before` and `x_change`.
    pub fn json_lines(&self) -> &str {
        &self.lines
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes.iter().try_for_each(|ranking| write!(f, "{ranking}"))
    }
}

/// One that is not known is NaN, which JSON writes as null.
fn figures(Head { summary, on_sinks, cost, .. }: &Head) -> [(&'static str, f32); 12] {
    [
        ("mean_entropy", summary.mean_entropy),
        ("least_entropy", summary.least_entropy),
        ("entropy_share", summary.entropy_share),
        ("mean_width", summary.mean_width),
        ("max_logit", summary.max_logit),
        ("sink_mass", summary.sink_mass),
        ("prefix_mass", summary.prefix_mass),
        ("weight_on_sinks", *on_sinks),
        ("weight_moved", cost.keeping_first.weight_moved),
        ("weight_moved_keeping_none", cost.keeping_none.weight_moved),
        ("out_change", cost.keeping_first.out_change.unwrap_or(f32::NAN)),
        ("out_change_keeping_none", cost.keeping_none.out_change.unwrap_or(f32::NAN)),
    ]
}

fn lines(objects: impl Iterator<Item = Map<String, Value>>) -> String {
    Vec::from_iter(objects.map(|object| Value::Object(object).to_string())).join("\n")
}
