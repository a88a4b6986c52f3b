//! Adds up the results of a stream's steps that have no row of their own: those of keys and heads.

use super::chunks::Results;
use super::{Context, Error, Result, Rows};
use crate::error::try_filled;
use crate::ndarray::{Array2, Array3, Axis, s};
use crate::{HeadSummary, Output, Stats};

pub struct Totals {
    /// Its keys are the places in the stream.
    rows: Rows,
    per_key: Vec<(&'static str, Array3<f64>)>,
    heads: Option<Vec<HeadTotal>>,
}

/// The steps' summaries of one head, each weighted by the rows that it covers.
#[derive(Clone, Default)]
struct HeadTotal {
    rows: f64,
    /// Those that see two keys or more, which alone have an entropy share.
    rows_with_a_choice: f64,
    entropy: f64,
    share: f64,
    width: f64,
    sink_mass: f64,
    prefix_mass: f64,
    /// The least entropy and the largest logit.
    extremes: Option<(f32, f32)>,
}

impl Totals {
    pub fn new(stats: Stats, rows: &Rows) -> Result<Self> {
        let zeros = |name| {
            // Past that, `key_tokens` cannot say which token a key is.
            i32::try_from(rows.keys).ok().with_context(|| {
                format!("--stats {name} has a column for each token, and this stream has too many")
            })?;
            let len = rows.keys.saturating_mul(rows.sequences * rows.heads);
            let shape = (rows.sequences, rows.heads, rows.keys);
            let sums = Array3::from_shape_vec(shape, try_filled(name, len, 0.0)?);
            Ok((name, sums.map_err(Error::input)?))
        };
        let per_key = stats.per_key().names().map(zeros).collect::<Result<_>>()?;
        let heads = stats.contains(Stats::HEAD_SUMMARY);
        let heads = heads.then(|| vec![HeadTotal::default(); rows.heads]);
        Ok(Self { rows: rows.clone(), per_key, heads })
    }

    /// Leaves `step` with only `out` and its per-row results.
    pub fn take_from(&mut self, step: &mut Output) -> Result<()> {
        for (name, sums) in &mut self.per_key {
            let values = step.get(name).expect("it was asked for");
            let (values, tokens) = (self.rows.at_rank_3(values.as_array()?)?, step.key_tokens()?);
            let kv_heads = tokens.shape().iter().nth_back(1).copied().unwrap_or(1);
            let (sequences, heads, columns) = values.dim();
            let tokens = tokens.to_shape((sequences, kv_heads, columns)).map_err(Error::input)?;
            for ((sequence, head, column), &value) in values.indexed_iter() {
                let token = tokens[[sequence, head / (heads / kv_heads), column]];
                if let Ok(token) = usize::try_from(token) {
                    sums[[sequence, head, token]] += f64::from(value);
                }
            }
        }
        if let Some(totals) = &mut self.heads {
            let visible = self.rows.at_rank_3(step.visible_keys()?)?;
            for (head, (total, summary)) in
                totals.iter_mut().zip(step.head_summaries()?).enumerate()
            {
                let rows = visible.slice(s![.., head, ..]);
                total.add(&summary, rows.iter().filter(|&&keys| keys >= 2.0).count());
            }
        }
        let of_rows = Stats::all().per_row() | Stats::TOP;
        let has_rows = |name| name == "out" || of_rows.names().any(|x| x == name);
        step.tensors.retain(|(name, _)| has_rows(*name));
        Ok(())
    }

    /// Per-key results get as many axes as the per-row ones have.
    pub fn into_results(self, row_rank: usize) -> Results {
        let mut results = Results::new();
        for (name, sums) in self.per_key {
            let mut sums = sums.mapv(|sum| sum as f32).into_dyn();
            while sums.ndim() > row_rank {
                sums = sums.remove_axis(Axis(0));
            }
            results.push((name, sums.into()));
        }
        if let Some(totals) = self.heads {
            let table = Array2::from(Vec::from_iter(totals.iter().map(HeadTotal::summary)));
            results.push((Stats::HEAD_SUMMARY.name(), table.into()));
        }
        results
    }
}

impl HeadTotal {
    fn add(&mut self, step: &HeadSummary, rows_with_a_choice: usize) {
        if step.queries == 0 {
            return;
        }
        let rows = step.queries as f64;
        self.rows += rows;
        self.rows_with_a_choice += rows_with_a_choice as f64;
        self.entropy += rows * f64::from(step.mean_entropy);
        self.share += rows_with_a_choice as f64 * f64::from(step.entropy_share);
        self.width += rows * f64::from(step.mean_width);
        self.sink_mass += rows * f64::from(step.sink_mass);
        self.prefix_mass += rows * f64::from(step.prefix_mass);
        let (least, largest) = self.extremes.unwrap_or((f32::INFINITY, f32::NEG_INFINITY));
        self.extremes = Some((least.min(step.least_entropy), largest.max(step.max_logit)));
    }

    /// In the order of the fields of [`HeadSummary`].
    fn summary(&self) -> [f32; HeadSummary::FIELDS] {
        let mean = |sum: f64| (sum / self.rows.max(1.0)) as f32;
        let (least_entropy, max_logit) = self.extremes.unwrap_or_default();
        let mut summary = [
            self.rows as f32,
            mean(self.entropy),
            least_entropy,
            (self.share / self.rows_with_a_choice.max(1.0)) as f32,
            mean(self.width),
            max_logit,
            mean(self.sink_mass),
            mean(self.prefix_mass),
        ];
        if self.entropy.is_nan() {
            summary[1..].fill(f32::NAN);
        }
        summary
    }
}
