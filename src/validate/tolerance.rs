//! The accuracy table, and how far each row may be from it for want of precision.

use crate::error::Result;
use crate::reference::{self, Precision, Results};
use crate::spec::{DType, Problem, Request};
use ndarray::ArrayD;

const VALUES: f64 = 1e-5;
const STATISTICS: f64 = 3e-5;
const STATISTICS_OF_LONG_ROWS: f64 = 1e-4;
const STATISTICS_OF_HALF_TYPES: f64 = 1e-3;
const LONGEST_SHORT_ROW: usize = 16_384;
/// An error of this share of a row's magnitude could be any number at all.
const GROSS: f64 = 0.1;

/// What each row of one result is held to.
#[derive(Debug)]
pub struct Tolerance {
    /// The elements in a row.
    pub width: usize,
    pub rows: Vec<Allowance>,
}

impl Tolerance {
    /// The same for differences between logits, which matter alike however large the logits are.
    pub fn of_gaps(&self, width: usize) -> Self {
        let rows = self.rows.iter().map(|&row| Allowance { magnitude: 1.0, ..row });
        Self { width, rows: rows.collect() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub error: f64,
    magnitude: f64,
}

impl Allowance {
    pub fn is_gross(&self, error: f64) -> bool {
        error > GROSS * self.magnitude
    }
}

/// With the table applied to each result as a whole.
pub fn strict(request: &Request<'_>, exact: &Results) -> Result<Vec<Tolerance>> {
    let table = Table::new(request)?;
    let of_result = |result: &Exact<'_>| {
        let rows = table.of_rows(result);
        let error = largest_finite(rows.iter().map(|row| row.error));
        let magnitude = largest_finite(rows.iter().map(|row| row.magnitude));
        Tolerance { width: result.width, rows: vec![Allowance { error, magnitude }; rows.len()] }
    };
    Ok(Exact::each(exact).iter().map(of_result).collect())
}

/// With the table applied to each row, plus what f32 arithmetic may cost that row.
pub fn by_row(request: &Request<'_>, exact: &Results) -> Result<Vec<Tolerance>> {
    let (table, results) = (Table::new(request)?, Exact::each(exact));
    let in_f32 = reference::evaluate(request, Precision::F32)?;
    let worst: Vec<_> =
        results.iter().map(|result| largest_finite(result.losses(&in_f32))).collect();

    // One run in f32 tells what the worst row loses, but any one row may be lucky in it. So each
    // row's own share comes from several runs with coarser rounding, where that makes a difference.
    let matters =
        results.iter().zip(&worst).any(|(result, &loss)| loss > table.share(result) / 2.0);
    // Where keys change places, a row's response is all or nothing and takes more runs to meet.
    let runs = if worst.iter().any(|&loss| loss > GROSS) { 16 } else { 4 * u64::from(matters) };
    let unknown = if runs == 0 { f64::INFINITY } else { 0.0 };
    let mut own: Vec<Vec<_>> = (results.iter())
        .map(|result| result.losses(&in_f32).map(|loss| 8.0 * loss + unknown).collect())
        .collect();
    for seed in 0..runs {
        let jittered = reference::evaluate(request, Precision::Jittered(seed))?;
        for (result, own) in results.iter().zip(&mut own) {
            let rows = own.iter_mut().zip(result.losses(&jittered));
            rows.for_each(|(own, loss)| *own = own.max(2.0 * loss));
        }
    }

    let of_result = |((result, worst), own): ((&Exact<'_>, f64), Vec<f64>)| {
        let mut rows = table.of_rows(result);
        let widest = largest_finite(rows.iter().map(|row| row.error));
        for (row, own) in rows.iter_mut().zip(own) {
            // A row of few numbers may also be lucky in a 16-bit type.
            let least = table.rounding(result) * row.magnitude;
            row.error = row.error.max(least).min(widest) + own.min(8.0 * worst);
        }
        Tolerance { width: result.width, rows }
    };
    Ok(results.iter().zip(worst).zip(own).map(of_result).collect())
}

/// One of the reference's results, in rows.
struct Exact<'a> {
    name: &'static str,
    values: &'a [f64],
    width: usize,
}

impl<'a> Exact<'a> {
    fn each(results: &'a Results) -> Vec<Self> {
        let of = |(name, array): &'a (&'static str, ArrayD<f64>)| {
            let width = match *name {
                "out" | "weights" | "d_q" | "d_k" | "d_v" | "d_scores" => array.shape().last(),
                _ => None,
            };
            let values = array.as_slice().expect("row-major");
            Self { name, values, width: width.map_or(1, |&width| width.max(1)) }
        };
        results.0.iter().map(of).collect()
    }

    /// Each row's largest error in a run with less precision.
    fn losses(&self, narrow: &'a Results) -> impl Iterator<Item = f64> {
        let narrow = narrow.get(self.name).expect("both runs give the same results");
        let rows = narrow.as_slice().expect("row-major").chunks(self.width);
        rows.zip(self.values.chunks(self.width)).map(|(narrow, exact)| {
            largest_finite(
                narrow.iter().zip(exact).map(|(&narrow, &exact)| distance(narrow, exact)),
            )
        })
    }
}

struct Table<'a> {
    problem: &'a Problem,
    /// For each 16-bit type of `q` or of a gradient, the results of plain attention in it.
    halves: Vec<(Precision, Results)>,
}

fn half_precision(dtype: DType) -> Option<Precision> {
    match dtype {
        DType::F16 => Some(Precision::F16),
        DType::BF16 => Some(Precision::BF16),
        _ => None,
    }
}

impl<'a> Table<'a> {
    fn new(request: &'a Request<'_>) -> Result<Self> {
        let problem = &request.problem;
        let gradients = problem.backward.iter().flat_map(|backward| &backward.gradients);
        let types = gradients.map(|(_, layout)| layout.dtype()).chain([problem.dtype]);
        let mut halves: Vec<(Precision, Results)> = Vec::new();
        for precision in types.filter_map(half_precision) {
            if halves.iter().all(|(known, _)| *known != precision) {
                halves.push((precision, reference::evaluate(request, precision)?));
            }
        }
        Ok(Self { problem, halves })
    }

    /// The type whose column of the table holds for a result: that of its tensor for the gradient
    /// of `k` or `v`, and otherwise that of `q`.
    fn half_of(&self, result: &Exact<'_>) -> Option<Precision> {
        half_precision(match result.name {
            "d_k" => self.problem.kv_dtypes[0],
            "d_v" => self.problem.kv_dtypes[1],
            _ => self.problem.dtype,
        })
    }

    /// The tolerance as a share of the magnitude, before any 16-bit rounding.
    fn share(&self, result: &Exact<'_>) -> f64 {
        let Problem { keys, queries, .. } = *self.problem;
        let terms = if result.name.starts_with("d_") { keys.max(queries) } else { keys };
        match result.name {
            "out" | "weights" => VALUES,
            _ if self.half_of(result).is_some() && self.rounded(result).is_none() => {
                STATISTICS_OF_HALF_TYPES
            }
            _ if terms > LONGEST_SHORT_ROW => STATISTICS_OF_LONG_ROWS,
            _ => STATISTICS,
        }
    }

    /// One of `halves`, if plain attention would store this result in that type.
    fn rounded(&self, result: &Exact<'_>) -> Option<&(Precision, Results)> {
        let is_rounded = matches!(result.name, "out" | "weights" | "d_q" | "d_k" | "d_v");
        let half = self.half_of(result).filter(|_| is_rounded)?;
        self.halves.iter().find(|(precision, _)| *precision == half)
    }

    /// The step of that type at 1, or 0.
    fn rounding(&self, result: &Exact<'_>) -> f64 {
        match self.rounded(result) {
            Some((Precision::F16, _)) => half::f16::EPSILON.to_f64(),
            Some(_) => half::bf16::EPSILON.to_f64(),
            None => 0.0,
        }
    }

    fn of_rows(&self, result: &Exact<'_>) -> Vec<Allowance> {
        let rows = || result.values.chunks(result.width);
        let of_size = |row: &[f64]| {
            let magnitude = largest_finite(row.iter().map(|x| x.abs())).max(1.0);
            Allowance { error: self.share(result) * magnitude, magnitude }
        };
        let mut allowances: Vec<_> = rows().map(of_size).collect();
        if let Some((precision, plain)) = self.rounded(result) {
            for ((allowance, row), loss) in
                allowances.iter_mut().zip(rows()).zip(result.losses(plain))
            {
                // Where the plain route overflows, the type's own rounding still counts.
                let rounding =
                    largest_finite(row.iter().map(|&x| distance(precision.stored(x), x)));
                allowance.error = allowance.error.max(2.0 * loss.max(rounding));
            }
        }
        allowances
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

fn largest_finite(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|x| x.is_finite()).fold(0.0, f64::max)
}
