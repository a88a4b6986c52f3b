//! Measures one layer, and keeps only what the report shows of it.

use super::cache_cost::{HeadCost, LayerCost};
use super::pictures::{Pictures, Resolution};
use super::smaller_cache::SmallerCache;
use super::top_keys::TopKeys;
use crate::analysis::{Sink, SinkRule, find_sinks};
use crate::front_end::AnyBackend;
use crate::front_end::Options;
use crate::front_end::Rows;
use crate::front_end::{Error, Result};
use crate::ndarray::{Array3, Array4, ArrayD, Axis, s};
use crate::{Cpu, HeadSummary, Inputs, Measure, Stats, Tensor};

pub const STATS: Stats = Stats::ENTROPY
    .union(Stats::PREFIX_MASS)
    .union(Stats::VISIBLE_KEYS)
    .union(Stats::KEY_MASS)
    .union(Stats::VISIBLE_QUERIES)
    .union(Stats::HEAD_SUMMARY)
    .union(Stats::TOP);

/// A layer's tensors, and how it attends.
pub struct Call {
    pub inputs: Inputs<Tensor<'static>>,
    pub rows: Rows,
    pub options: Options,
    /// In words, as the user gave it.
    pub mask: String,
    /// How many keys of left padding each sequence had moved to its end.
    pub moved_by: Vec<usize>,
}

pub struct MeasuredLayer {
    pub options: Options,
    pub mask: String,
    pub is_left_padded: bool,
    /// The token of the pictures' first key, in the first sequence.
    pub first_token: usize,
    /// The token of the key that a sink calls 0.
    pub first_real_token: usize,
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
    pub cost: HeadCost,
    pub pictures: Pictures,
    pub top_keys: TopKeys,
}

impl MeasuredLayer {
    pub fn measure(
        call: &Call,
        backend: &AnyBackend,
        resolution: &Resolution,
        cache: &SmallerCache,
    ) -> Result<Self> {
        let Call { inputs, rows, options, mask, moved_by } = call;
        let attention = options.attention();
        let mut without_values = inputs.map(Tensor::view);
        (without_values.v, without_values.v_scale) = (None, None);
        let inputs = &without_values;
        let output = attention.run(backend.as_dyn(), inputs)?;
        let measure = |what| attention.measure(backend.as_dyn(), inputs, &what);
        let [dropped, kept] = LayerCost::measure(call, backend.as_dyn(), cache)?;
        let pooled = Measure::PooledWeights { rows: resolution.rows, columns: resolution.columns };
        let seen = seen_cells(call, &pooled)?;
        let weights = mean_picture(measure(pooled)?)?;
        let seen = seen.broadcast(weights.dim()).expect("it has one head or all");
        let widths = rows.at_rank_3(output.entropy()?)?.mapv(f32::exp);
        let visible = rows.at_rank_3(output.visible_keys()?)?;
        let mass_by_sequence = rows.at_rank_3(output.key_mass()?)?;
        let (top_keys, top_weights) = (output.top_keys()?, output.top_weights()?);
        let shape = (rows.sequences, rows.heads, rows.queries, attention.top);
        let top_keys = top_keys.to_shape(shape).map_err(Error::input)?;
        let top_weights = top_weights.to_shape(shape).map_err(Error::input)?;
        let key_mass = mass_by_sequence.sum_axis(Axis(0));
        let paddings = Vec::from_iter((0..rows.sequences).map(|index| rows.left_padding(index)));
        let mut sinks_by_head = vec![Vec::new(); rows.heads];
        let all_sinks = find_sinks(&output, &SinkRule::new().left_padding(&paddings[..]))?;
        // Heads with NaN are flagged in a list of their own.
        for sink in all_sinks.into_iter().filter(|sink| !sink.mean_weight.is_nan()) {
            sinks_by_head[sink.head].push(sink);
        }

        let head = |(head, (summary, sinks)): (usize, (HeadSummary, Vec<Sink>))| {
            let later = sinks.iter().filter(|sink| sink.key >= options.prefix.unwrap_or(1));
            let mass = |sink: &Sink| -> f32 {
                let places =
                    paddings.iter().enumerate().map(|(at, pad)| [at, head, pad + sink.key]);
                places.filter_map(|place| mass_by_sequence.get(place)).sum()
            };
            let later: f32 = later.map(mass).sum();
            let [widths, visible] = [&widths, &visible].map(|all| all.slice(s![.., head, ..]));
            Head {
                on_sinks: summary.sink_mass
                    + summary.prefix_mass
                    + later / summary.queries.max(1) as f32,
                summary,
                sinks,
                cost: HeadCost {
                    keeping_first: kept.heads[head],
                    keeping_none: dropped.heads[head],
                },
                has_choice: visible.iter().any(|&keys| keys >= 2.0),
                top_keys: TopKeys::new(
                    top_keys.slice(s![0, head, .., ..]),
                    top_weights.slice(s![0, head, .., ..]),
                    resolution.listed_queries,
                ),
                pictures: Pictures {
                    weights: Resolution::heatmap(
                        weights.index_axis(Axis(0), head),
                        seen.index_axis(Axis(0), head),
                    ),
                    key_mass: resolution.by_key(key_mass.row(head)),
                    width: resolution.by_query(widths, rows, head),
                    visible: resolution.by_query(visible, rows, head),
                    dropped: resolution.by_query(dropped.of_head(head), rows, head),
                    kept: resolution.by_query(kept.of_head(head), rows, head),
                },
            }
        };
        Ok(Self {
            options: *options,
            mask: mask.clone(),
            is_left_padded: moved_by.iter().any(|&keys| keys > 0),
            first_token: moved_by[0],
            first_real_token: moved_by[0] + paddings[0],
            backend: backend.describe([&output]),
            heads: output
                .head_summaries()?
                .into_iter()
                .zip(sinks_by_head)
                .enumerate()
                .map(head)
                .collect(),
        })
    }
}

/// The mean of the sequences' pictures.
fn mean_picture(pooled: ArrayD<f32>) -> Result<Array3<f32>> {
    pooled
        .mean_axis(Axis(0))
        .expect("there is a sequence")
        .into_dimensionality()
        .map_err(Error::input)
}

/// The picture of uniform attention under the layer's masks, in which only hidden cells are 0. A
/// real weight may underflow. It has one head, unless the masks tell heads apart.
fn seen_cells(call: &Call, pooled: &Measure) -> Result<Array3<f32>> {
    let (Call { rows, options, .. }, given) = (call, call.inputs.map(Tensor::view));
    let head_axes =
        given.mask.iter().chain(&given.bias).filter_map(|x| x.shape().iter().nth_back(2));
    let heads = head_axes.copied().fold(1, usize::max);
    let zeros = |heads, tokens| Array4::<f32>::zeros((rows.sequences, heads, tokens, 1));
    let mut inputs = Inputs::from_qk(zeros(heads, rows.queries), zeros(heads, rows.keys));
    (inputs.mask, inputs.bias) = (given.mask, given.bias);
    (inputs.key_lengths, inputs.query_lengths) = (given.key_lengths, given.query_lengths);
    // So hot that a bias only hides a key or does not.
    let uniform = options.attention().temperature(1e12);
    mean_picture(uniform.measure(&Cpu, &inputs, pooled)?)
}
