//! Gathers rows into named f64 arrays.

use crate::error::{Result, try_filled};
use crate::spec::{DType, Layout, Output, Problem, Stats, Tensor, record};
use half::{bf16, f16};
use ndarray::ArrayD;
use rayon::prelude::*;

/// Bounds the memory of rows that wait to be copied into the arrays.
const ROWS_AT_ONCE: usize = 256;

pub struct RowResult {
    pub out: Vec<f64>,
    pub weights: Vec<f64>,
    pub entropy: f64,
    pub lse: f64,
    pub max_weight: f64,
    pub max_logit: f64,
    pub argmax: Option<u64>,
    pub sink_mass: f64,
    /// Each at its [`record::index_of`].
    pub weighted_sums: [f64; record::WEIGHTED_SUMS],
    pub visible_keys: f64,
    /// Each visible key and its weight.
    pub seen: Vec<(usize, f64)>,
    /// The heaviest keys' places and weights, in order.
    pub top: Vec<(u64, f64)>,
}

impl RowResult {
    /// A row with no visible key and no sink.
    pub fn empty(value_dim: usize) -> Self {
        let none = f64::NEG_INFINITY;
        Self { lse: none, max_logit: none, ..Self::filled(0.0, value_dim, 0) }
    }

    pub fn not_a_number(value_dim: usize, keys: usize) -> Self {
        Self::filled(f64::NAN, value_dim, keys)
    }

    /// With its keys numbered from this element of a per-key result.
    pub fn with_keys_from(mut self, first: usize) -> Self {
        self.seen.iter_mut().for_each(|(key, _)| *key += first);
        self
    }

    fn filled(x: f64, value_dim: usize, keys: usize) -> Self {
        Self {
            out: vec![x; value_dim],
            weights: vec![x; keys],
            entropy: x,
            lse: x,
            max_weight: x,
            max_logit: x,
            argmax: None,
            sink_mass: x,
            weighted_sums: [x; record::WEIGHTED_SUMS],
            visible_keys: x,
            seen: Vec::new(),
            top: Vec::new(),
        }
    }

    /// The value of a per-row statistic.
    fn statistic(&self, statistic: Stats) -> f64 {
        match statistic {
            Stats::ENTROPY => self.entropy,
            Stats::LSE => self.lse,
            Stats::MAX_WEIGHT => self.max_weight,
            Stats::MAX_LOGIT => self.max_logit,
            Stats::ARGMAX => self.argmax.map_or(-1.0, |key| key as f64),
            Stats::SINK_MASS => self.sink_mass,
            Stats::VISIBLE_KEYS => self.visible_keys,
            _ if statistic == statistic.weighted_sums() => {
                self.weighted_sums[record::index_of(statistic)]
            }
            _ => unreachable!("{statistic} has no reference"),
        }
    }

    /// Gives a statistic, or else `out`, this row's share. A per-key result comes whole.
    fn write(&self, statistic: Option<Stats>, to: &mut [f64]) {
        match statistic {
            None => to.copy_from_slice(&self.out),
            Some(Stats::WEIGHTS) => to.copy_from_slice(&self.weights),
            Some(Stats::KEY_MASS) => self.seen.iter().for_each(|&(key, p)| to[key] += p),
            Some(Stats::VISIBLE_QUERIES) => self.seen.iter().for_each(|&(key, _)| to[key] += 1.0),
            Some(Stats::TOP_KEYS) => {
                to.fill(-1.0);
                to.iter_mut().zip(&self.top).for_each(|(to, &(key, _))| *to = key as f64);
            }
            Some(Stats::TOP_WEIGHTS) => {
                to.fill(if self.max_weight.is_nan() { f64::NAN } else { 0.0 });
                to.iter_mut().zip(&self.top).for_each(|(to, &(_, p))| *to = p);
            }
            Some(per_row) => to[0] = self.statistic(per_row),
        }
    }
}

fn statistic_named(name: &str) -> Option<Stats> {
    Stats::all().named().find_map(|(statistic, known)| (known == name).then_some(statistic))
}

/// The results that a problem asks for, `argmax` among them, as f64.
#[derive(Clone, Debug)]
pub struct Results(pub Vec<(&'static str, ArrayD<f64>)>);

impl Results {
    pub fn collect(problem: &Problem, row: impl Fn(usize) -> RowResult + Sync) -> Result<Self> {
        Self::with_keys(problem, problem.shape_of(Stats::KEY_MASS), row)
    }

    /// With per-key results of this shape.
    pub fn with_keys(
        problem: &Problem,
        per_key_shape: Vec<usize>,
        row: impl Fn(usize) -> RowResult + Sync,
    ) -> Result<Self> {
        let shape_of = |statistic: Stats| match statistic.per_key().is_empty() {
            true => problem.shape_of(statistic),
            false => per_key_shape.clone(),
        };
        let out = (problem.value_dim > 0).then(|| ("out", problem.result_shape(problem.value_dim)));
        let stats = problem.stats().named().map(|(stat, name)| (name, shape_of(stat)));
        let mut arrays = Vec::new();
        for (name, shape) in out.into_iter().chain(stats) {
            let values = try_filled(name, shape.iter().product(), 0.0)?;
            arrays
                .push((name, ArrayD::from_shape_vec(shape, values).expect("sized from the shape")));
        }
        let rows = if problem.has_row_results() { problem.rows() } else { 0 };
        for start in (0..rows).step_by(ROWS_AT_ONCE) {
            crate::stopping::check();
            let indices = start..rows.min(start + ROWS_AT_ONCE);
            let results: Vec<_> = indices.clone().into_par_iter().map(&row).collect();
            for (name, array) in &mut arrays {
                let statistic = statistic_named(name);
                let (step, width) = match statistic {
                    Some(summary) if Stats::SUMMARIES.contains(summary) => continue,
                    Some(per_key) if per_key == per_key.per_key() => (0, array.len()),
                    _ => (array.len() / rows, array.len() / rows),
                };
                let values = array.as_slice_mut().expect("row-major");
                for (index, result) in indices.clone().zip(&results) {
                    result.write(statistic, &mut values[index * step..][..width]);
                }
            }
        }
        Ok(Self(arrays))
    }

    pub fn get(&self, name: &str) -> Option<&ArrayD<f64>> {
        self.0.iter().find_map(|(known, array)| (*known == name).then_some(array))
    }

    /// Sets a statistic, if it was asked for.
    pub fn fill(&mut self, statistic: Stats, values: Vec<f64>) {
        for (_, array) in self.0.iter_mut().filter(|(known, _)| *known == statistic.name()) {
            array.as_slice_mut().expect("row-major").copy_from_slice(&values);
        }
    }

    pub fn into_output(self, problem: &Problem) -> Output {
        let round = |(name, array): (&'static str, ArrayD<f64>)| {
            let dtype = match name {
                "out" => problem.dtype,
                "key_tokens" => DType::I32,
                _ => problem.gradient(name).map_or_else(
                    || statistic_named(name).expect("all that is left").dtype(),
                    Layout::dtype,
                ),
            };
            let tensor: Tensor<'static> = match dtype {
                DType::I32 => array.mapv(|key| key as i32).into(),
                DType::F16 => array.mapv(f16::from_f64).into(),
                DType::BF16 => array.mapv(bf16::from_f64).into(),
                _ => array.mapv(|x| x as f32).into(),
            };
            (name, tensor)
        };
        Output {
            passed_over: Vec::new(),
            left_padding: None,
            tensors: self.0.into_iter().map(round).collect(),
            backend: "reference",
            kernel: "f64".into(),
        }
    }
}
