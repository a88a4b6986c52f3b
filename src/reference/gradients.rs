//! The gradients, a row at a time, straight from the chain rule.

use super::results::RowResult;
use super::rows::{Incoming, Key, Row, Rows};
use super::{Precision, Results, softmax};
use crate::error::{Result, try_filled};
use crate::spec::{Backward, PairTensor, Problem, Stats};
use ndarray::ArrayD;
use rayon::prelude::*;

const ROWS_AT_ONCE: usize = 64;

#[derive(Default)]
struct RowGradients {
    /// Each visible key's index, its weight after dropout, and the gradient of its score.
    keys: Vec<(usize, f64, f64)>,
    /// For each tensor that pairs share: each term, with its key or its element of a table.
    shared: Vec<(PairTensor, usize, f64)>,
    sink: f64,
    temperature: f64,
}

pub fn differentiate(
    problem: &Problem,
    backward: &Backward,
    rows: &Rows<'_>,
    precision: Precision,
) -> Result<Results> {
    let mut results = Vec::new();
    for (name, layout) in &backward.gradients {
        let zeros = try_filled(name, layout.shape().iter().product(), 0.0)?;
        let array = ArrayD::from_shape_vec(layout.shape(), zeros).expect("sized from the shape");
        results.push((*name, array));
    }
    let options = problem.options.clone().stats(Stats::KEY_MASS);
    let listing_weights = Problem { options, ..problem.clone() };
    let count = if results.iter().all(|(_, array)| array.is_empty()) { 0 } else { problem.rows() };

    for start in (0..count).step_by(ROWS_AT_ONCE) {
        crate::stopping::check();
        let batch: Vec<_> = (start..count.min(start + ROWS_AT_ONCE))
            .into_par_iter()
            .map(|index| {
                let (row, incoming) = (rows.row(index), rows.incoming(index));
                let forward = softmax::attend(&row, &listing_weights, precision);
                (index, of_row(&row, &forward, &incoming, problem, precision), incoming)
            })
            .collect();
        results.par_iter_mut().for_each(|(name, array)| {
            let shape = array.shape().to_vec();
            let sums = array.as_slice_mut().expect("row-major");
            for (index, gradients, incoming) in &batch {
                let add = |at: usize, x: f64| sums[at] = precision.working(sums[at] + x);
                add_row(name, &shape, *index, gradients, incoming, (problem, rows), add);
            }
        });
    }
    for (name, array) in &mut results {
        if matches!(*name, "d_q" | "d_k" | "d_v") {
            array.mapv_inplace(|sum| precision.stored(sum));
        }
    }
    Ok(Results(results))
}

fn of_row(
    row: &Row<'_>,
    forward: &RowResult,
    incoming: &Incoming,
    problem: &Problem,
    precision: Precision,
) -> RowGradients {
    if row.visible.is_empty() {
        // Its `lse` is the sink, and nothing else depends on anything.
        let sink = if incoming.lse.is_finite() { forward.sink_mass * incoming.lse } else { 0.0 };
        return RowGradients { sink, ..RowGradients::default() };
    }
    let weights: Vec<f64> = forward.seen.iter().map(|&(_, p)| p).collect();
    let of_weights: Vec<f64> = (row.visible.iter())
        .map(|key| match key.value {
            Some(_) if key.gain == 0.0 => 0.0,
            Some(value) => precision.stored(
                precision.sum(incoming.values.iter().zip(value).map(|(d, v)| d * v)) * key.gain,
            ),
            None => incoming.values.get(key.index).copied().unwrap_or(0.0),
        })
        .collect();
    let mean = precision.sum(weights.iter().zip(&of_weights).map(|(p, d)| p * d));
    // Dropout does not excuse a row whose `d_out` is not finite.
    let d_out = incoming.values.iter().filter(|_| problem.value_dim > 0);
    if ![mean, incoming.entropy, incoming.lse].iter().chain(d_out).all(|x| x.is_finite()) {
        let keys = row.visible.iter().map(|key| (key.index, f64::NAN, f64::NAN)).collect();
        let shared = row.visible.iter().flat_map(|key| shared_terms(row, key, f64::NAN, problem));
        return RowGradients {
            keys,
            shared: shared.collect(),
            sink: f64::NAN,
            temperature: f64::NAN,
        };
    }

    let of_logit = |p: f64, of_weight: f64| {
        let of_entropy = softmax::entropy_term(p) - p * forward.entropy;
        precision.stored(p * (of_weight - mean + incoming.lse) + incoming.entropy * of_entropy)
    };
    let mut gradients =
        RowGradients { sink: of_logit(forward.sink_mass, 0.0), ..RowGradients::default() };
    for ((key, &p), &of_weight) in row.visible.iter().zip(&weights).zip(&of_weights) {
        let of_shaped = precision.stored(of_logit(p, of_weight) / row.temperature);
        let of_score = precision.stored(of_shaped * key.slope * problem.scale());
        gradients.keys.push((key.index, p * key.gain, of_score));
        gradients.shared.extend(shared_terms(row, key, of_shaped, problem));
        let term = precision.working(of_shaped * key.logit / row.temperature);
        gradients.temperature = precision.working(gradients.temperature - term);
    }
    gradients
}

/// `of_logit` is the gradient of the key's logit before the temperature.
fn shared_terms(
    row: &Row<'_>,
    key: &Key<'_>,
    of_logit: f64,
    problem: &Problem,
) -> Vec<(PairTensor, usize, f64)> {
    let mut terms = Vec::new();
    for (tensor, _) in problem.pair_tensors() {
        match tensor {
            PairTensor::Bias => terms.push((tensor, key.index, of_logit)),
            PairTensor::Alibi => {
                let distance = row.position.abs_diff(key.place as i64) as f64;
                terms.push((tensor, key.index, -of_logit * distance));
            }
            PairTensor::Table(table) => {
                let reads = key.reads.iter().filter(|read| read.table == table);
                terms.extend(reads.map(|read| (tensor, read.place, of_logit * read.slope)));
            }
        }
    }
    terms
}

/// The flat index of the element that broadcasts to this place.
fn broadcast_from(shape: &[usize], place: &[usize]) -> usize {
    let own_axes = place[place.len() - shape.len()..].iter().zip(shape);
    own_axes.fold(0, |flat, (at, len)| flat * len + at % len)
}

/// Calls `add` with each index into the flat gradient `name` that row `index` adds to.
fn add_row(
    name: &str,
    shape: &[usize],
    index: usize,
    gradients: &RowGradients,
    incoming: &Incoming,
    (problem, rows): (&Problem, &Rows<'_>),
    mut add: impl FnMut(usize, f64),
) {
    let (first_key, head) = (rows.first_row_of_k(index), index / problem.queries % problem.heads);
    let mut add_scaled = |row: usize, factor: f64, features: &[f64]| {
        for (feature, x) in features.iter().enumerate().filter(|_| factor != 0.0) {
            add(row * features.len() + feature, factor * x);
        }
    };
    let keys = gradients.keys.iter().copied();
    match name {
        "d_q" => keys.for_each(|(key, _, d)| add_scaled(index, d, &rows.key(index, key))),
        "d_k" => {
            let q = rows.first_input(index);
            keys.for_each(|(key, _, d)| add_scaled(first_key + key, d, &q));
        }
        "d_v" => keys.for_each(|(key, p, _)| add_scaled(first_key + key, p, &incoming.values)),
        "d_scores" => keys.for_each(|(key, _, d)| add(index * problem.keys + key, d)),
        "d_sink" => add(head, gradients.sink),
        "d_temperature" => add(broadcast_from(shape, &rows.place(index)), gradients.temperature),
        _ => {
            let own = gradients.shared.iter().filter(|(of, ..)| of.gradient_name() == name);
            for &(tensor, at, term) in own {
                let flat = match tensor {
                    PairTensor::Bias => {
                        broadcast_from(shape, &[rows.place(index), vec![at]].concat())
                    }
                    PairTensor::Alibi => head,
                    PairTensor::Table(_) => at,
                };
                add(flat, term);
            }
        }
    }
}
