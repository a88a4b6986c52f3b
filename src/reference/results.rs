//! Gathers rows into named f64 arrays.

use crate::error::try_filled;
use crate::spec::Problem;
use crate::{DType, Output, Result, Tensor};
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
    pub argmax: Option<usize>,
    pub sink_mass: f64,
    pub prefix_mass: f64,
    pub visible_keys: f64,
    /// Each visible key and its weight.
    pub seen: Vec<(usize, f64)>,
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
            prefix_mass: x,
            visible_keys: x,
            seen: Vec::new(),
        }
    }

    fn write(&self, name: &str, to: &mut [f64]) {
        match name {
            "out" => to.copy_from_slice(&self.out),
            "weights" => to.copy_from_slice(&self.weights),
            "entropy" => to[0] = self.entropy,
            "lse" => to[0] = self.lse,
            "max_weight" => to[0] = self.max_weight,
            "max_logit" => to[0] = self.max_logit,
            "argmax" => to[0] = self.argmax.map_or(-1.0, |key| key as f64),
            "sink_mass" => to[0] = self.sink_mass,
            "prefix_mass" => to[0] = self.prefix_mass,
            "visible_keys" => to[0] = self.visible_keys,
            "key_mass" => self.seen.iter().for_each(|&(key, p)| to[key] += p),
            "visible_queries" => self.seen.iter().for_each(|&(key, _)| to[key] += 1.0),
            _ => unreachable!("{name} has no reference"),
        }
    }
}

/// The results that a problem asks for, `argmax` among them, as f64.
#[derive(Clone, Debug)]
pub struct Results(pub Vec<(&'static str, ArrayD<f64>)>);

impl Results {
    pub fn collect(problem: &Problem, row: impl Fn(usize) -> RowResult + Sync) -> Result<Self> {
        let out = (problem.value_dim > 0).then(|| ("out", problem.result_shape(problem.value_dim)));
        let stats = problem.stats().named().map(|(stat, name)| (name, problem.shape_of(stat)));
        let mut arrays = Vec::new();
        for (name, shape) in out.into_iter().chain(stats) {
            let values = try_filled(name, shape.iter().product(), 0.0)?;
            arrays
                .push((name, ArrayD::from_shape_vec(shape, values).expect("sized from the shape")));
        }
        let rows = if problem.has_row_results() { problem.rows() } else { 0 };
        for start in (0..rows).step_by(ROWS_AT_ONCE) {
            let indices = start..rows.min(start + ROWS_AT_ONCE);
            let results: Vec<_> = indices.clone().into_par_iter().map(&row).collect();
            for (name, array) in &mut arrays {
                let sharing = match *name {
                    "head_summary" | "width_by_position" => continue,
                    "key_mass" | "visible_queries" => problem.queries,
                    _ => 1,
                };
                let width = array.len() / (rows / sharing);
                let values = array.as_slice_mut().expect("row-major");
                for (index, result) in indices.clone().zip(&results) {
                    result.write(name, &mut values[index / sharing * width..][..width]);
                }
            }
        }
        Ok(Self(arrays))
    }

    pub fn get(&self, name: &str) -> Option<&ArrayD<f64>> {
        self.0.iter().find_map(|(known, array)| (*known == name).then_some(array))
    }

    /// Sets a result, if it was asked for.
    pub fn fill(&mut self, name: &str, values: Vec<f64>) {
        for (_, array) in self.0.iter_mut().filter(|(known, _)| *known == name) {
            array.as_slice_mut().expect("row-major").copy_from_slice(&values);
        }
    }

    pub fn into_output(self, dtype: DType) -> Output {
        let round = |(name, array): (&'static str, ArrayD<f64>)| {
            let tensor: Tensor<'static> = match (name, dtype) {
                ("argmax", _) => array.mapv(|key| key as i32).into(),
                ("out" | "d_q" | "d_k" | "d_v", DType::F16) => array.mapv(f16::from_f64).into(),
                ("out" | "d_q" | "d_k" | "d_v", DType::BF16) => array.mapv(bf16::from_f64).into(),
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
