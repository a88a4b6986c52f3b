//! Compares sampled rows of Burn's result with a plain f64 computation.

use crate::Stop;
use crate::case::Case;
use crate::operation::Operation;
use burn::tensor::{DType, Tensor};

const CHECKED_ROWS: usize = 16;

pub fn check(case: &Case, operation: &Operation, out: &Tensor<4>) -> Result<(), Stop> {
    let tolerance = if case.dtype == DType::F32 { 1e-4 } else { 3e-2 };
    for sample in 0..CHECKED_ROWS {
        let row = sample * (case.rows() - 1) / (CHECKED_ROWS - 1);
        let Some(expected) = expected_row(case, operation, row) else { continue };
        // Long rows have small results, which an absolute bound would hardly test.
        let bound = tolerance * expected.iter().fold(0.0, |most, x| x.abs().max(most));
        for (entry, (found, expected)) in read(out, row, 1).into_iter().zip(expected).enumerate() {
            if found.is_nan() || (found - expected).abs() > bound {
                return Err(Stop::Failed(format!(
                    "wrong result in row {row}, entry {entry}: {found:.6e}, \
                     expected {expected:.6e} within {bound:.1e}"
                )));
            }
        }
    }
    Ok(())
}

/// None if the row sees no key.
fn expected_row(case: &Case, operation: &Operation, row: usize) -> Option<Vec<f64>> {
    let (q, k, v) = match operation {
        Operation::Softmax { scores } => return softmax(case, row, read(scores, row, 1)),
        Operation::Attention { q, k, v, .. } => (q, k, v),
    };
    let first_key = row / q.dims()[2] * case.keys;
    let query = read(q, row, 1);
    let logit = |key: &[f64]| {
        key.iter().zip(&query).map(|(k, q)| k * q).sum::<f64>() / (case.dim as f64).sqrt()
    };
    let logits = read(k, first_key, case.keys).chunks(case.dim).map(logit).collect();
    let weights = softmax(case, row, logits)?;
    let mut out = vec![0.0; case.dim];
    for (weight, value) in weights.iter().zip(read(v, first_key, case.keys).chunks(case.dim)) {
        out.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
    }
    Some(out)
}

fn softmax(case: &Case, row: usize, mut logits: Vec<f64>) -> Option<Vec<f64>> {
    // Unit-normal inputs can't overflow an f64, so no maximum is subtracted.
    for (key, logit) in logits.iter_mut().enumerate() {
        *logit = if case.is_visible(row % case.queries, key) { logit.exp() } else { 0.0 };
    }
    let sum: f64 = logits.iter().sum();
    (sum != 0.0).then(|| logits.iter().map(|weight| weight / sum).collect())
}

/// The stored values of `count` rows, counting through the first three axes.
fn read(tensor: &Tensor<4>, first: usize, count: usize) -> Vec<f64> {
    let [batch, heads, rows, width] = tensor.dims();
    let rows = tensor.clone().reshape([batch * heads * rows, width]).narrow(0, first, count);
    rows.into_data().try_into_vec_as().expect("any float converts to f64")
}
