//! Measures one layer, and keeps only what the report shows of it.

use super::cache::Cache;
use super::pictures::{Pictures, Resolution};
use crate::backend::Selected;
use crate::options::Options;
use crate::rows::Rows;
use anyhow::Result;
use attnscope::analysis::{Sink, SinkRule, find_sinks};
use attnscope::ndarray::{Axis, Ix4, s};
use attnscope::{HeadSummary, Inputs, Measure, Stats, Tensor};

pub const STATS: Stats = Stats::ENTROPY
    .union(Stats::PREFIX_MASS)
    .union(Stats::VISIBLE_KEYS)
    .union(Stats::KEY_MASS)
    .union(Stats::VISIBLE_QUERIES)
    .union(Stats::HEAD_SUMMARY);

/// A layer's tensors, and how it attends.
pub struct Call {
    pub inputs: Inputs<Tensor<'static>>,
    pub rows: Rows,
    pub options: Options,
}

pub struct Layer {
    pub options: Options,
    /// The line that says what computed it.
    pub backend: String,
    pub heads: Vec<Head>,
}

pub struct Head {
    pub summary: HeadSummary,
    /// Strongest first.
    pub sinks: Vec<Sink>,
    /// The share of all weight that goes to the first keys, to `sinks` and to a sink logit.
    pub on_sinks: f32,
    /// Whether any query sees two keys. If none does, low entropy says nothing.
    pub has_choice: bool,
    pub pictures: Pictures,
}

impl Layer {
    pub fn measure(
        call: &Call,
        backend: &Selected,
        resolution: &Resolution,
        cache: &Cache,
    ) -> Result<Self> {
        let Call { inputs, rows, options } = call;
        let attention = options.attention();
        let output = backend.run(&attention, inputs)?;
        let measure = |what| attention.measure(backend.as_dyn(), inputs, &what);
        let variation = |keeps_first| {
            let smaller = cache.apply(options, keeps_first).attention();
            rows.at_rank_3(measure(Measure::TotalVariation(smaller))?.view())
        };
        let (dropped, kept) = (variation(false)?, variation(true)?);
        let pooled = Measure::PooledWeights { rows: resolution.rows, columns: resolution.columns };
        let weights = measure(pooled)?.into_dimensionality::<Ix4>()?;
        let weights = weights.mean_axis(Axis(0)).expect("there is a sequence");
        let widths = rows.at_rank_3(output.entropy()?)?.mapv(f32::exp);
        let visible = rows.at_rank_3(output.visible_keys()?)?;
        let key_mass = rows.at_rank_3(output.key_mass()?)?.sum_axis(Axis(0));
        let mut all_sinks = find_sinks(&output, &SinkRule::new())?;
        // Heads with NaN are flagged in a list of their own.
        all_sinks.retain(|sink| !sink.mean_weight.is_nan());

        let head = |(head, summary): (usize, HeadSummary)| {
            let sinks: Vec<_> =
                all_sinks.iter().filter(|sink| sink.head == head).copied().collect();
            let later = sinks.iter().filter(|sink| sink.key >= options.prefix.unwrap_or(1));
            let later: f32 = later.map(|sink| key_mass[[head, sink.key]]).sum();
            let [widths, visible, dropped, kept] =
                [&widths, &visible, &dropped, &kept].map(|all| all.slice(s![.., head, ..]));
            Head {
                on_sinks: summary.sink_mass
                    + summary.prefix_mass
                    + later / summary.queries.max(1) as f32,
                summary,
                sinks,
                has_choice: visible.iter().any(|&keys| keys >= 2.0),
                pictures: Pictures {
                    weights: Resolution::heatmap(weights.index_axis(Axis(0), head)),
                    key_mass: resolution.by_key(key_mass.row(head)),
                    width: resolution.by_query(widths, rows),
                    visible: resolution.by_query(visible, rows),
                    dropped: resolution.by_query(dropped, rows),
                    kept: resolution.by_query(kept, rows),
                },
            }
        };
        Ok(Self {
            options: *options,
            backend: backend.describe(&output),
            heads: output.head_summaries()?.into_iter().enumerate().map(head).collect(),
        })
    }
}
