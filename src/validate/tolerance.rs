//! The accuracy table.

use crate::reference::{self, Precision, Results};
use crate::spec::{Problem, Request};
use crate::{DType, Result};
use ndarray::ArrayD;

const VALUES: f64 = 1e-5;
const STATISTICS: f64 = 3e-5;
const STATISTICS_OF_LONG_ROWS: f64 = 1e-4;
const STATISTICS_OF_HALF_TYPES: f64 = 1e-3;
const LONGEST_SHORT_ROW: usize = 16_384;

#[derive(Debug)]
pub struct Tolerances(Vec<(&'static str, f64)>);

impl Tolerances {
    pub fn new(request: &Request<'_>, exact: &Results) -> Result<Self> {
        let half = match request.problem.dtype {
            DType::F16 => Some(Precision::F16),
            DType::BF16 => Some(Precision::BF16),
            _ => None,
        };
        let plain = half.map(|precision| reference::evaluate(request, precision)).transpose()?;
        let in_f32 = |terms: usize| {
            if terms > LONGEST_SHORT_ROW { STATISTICS_OF_LONG_ROWS } else { STATISTICS }
        };
        let Problem { keys, queries, .. } = request.problem;
        let tolerance = |name: &str, exact: &ArrayD<f64>| {
            let magnitude = largest_finite(exact.iter().map(|x| x.abs())).max(1.0);
            let in_f32 = in_f32(if name.starts_with("d_") { keys.max(queries) } else { keys });
            let least = match name {
                "out" | "weights" => VALUES,
                "d_q" | "d_k" | "d_v" => in_f32,
                _ => return half.map_or(in_f32, |_| STATISTICS_OF_HALF_TYPES) * magnitude,
            };
            let of_type = half.zip(plain.as_ref()).map_or(0.0, |(precision, plain)| {
                // Where the plain route overflows, the type's own rounding still counts.
                let rounding =
                    largest_finite(exact.iter().map(|&x| distance(precision.stored(x), x)));
                loss(name, exact, plain).max(rounding)
            });
            (least * magnitude).max(2.0 * of_type)
        };
        Ok(Self(exact.0.iter().map(|(name, exact)| (*name, tolerance(name, exact))).collect()))
    }

    pub fn allow_for_f32(&mut self, exact: &Results, in_f32: &Results) {
        for ((name, tolerance), (_, exact)) in self.0.iter_mut().zip(&exact.0) {
            *tolerance += 8.0 * loss(name, exact, in_f32);
        }
    }

    pub fn of(&self, name: &str) -> f64 {
        self.0.iter().find(|(known, _)| *known == name).expect("every result has a tolerance").1
    }
}

/// 0 between two NaNs or equal infinities, and infinite if only one side is NaN.
pub fn distance(found: f64, exact: f64) -> f64 {
    let overflows_alike = found.is_infinite() && found as f32 == exact as f32;
    match (found.is_nan(), exact.is_nan()) {
        (true, true) => 0.0,
        (false, false) if overflows_alike => 0.0,
        (false, false) => (found - exact).abs(),
        _ => f64::INFINITY,
    }
}

fn loss(name: &str, exact: &ArrayD<f64>, narrow: &Results) -> f64 {
    let narrow = narrow.get(name).expect("both runs give the same results");
    largest_finite(narrow.iter().zip(exact).map(|(&narrow, &exact)| distance(narrow, exact)))
}

fn largest_finite(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|x| x.is_finite()).fold(0.0, f64::max)
}
