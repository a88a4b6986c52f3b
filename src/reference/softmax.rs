//! One row's results, straight from their definitions.

use super::Precision;
use super::results::RowResult;
use super::rows::Row;
use super::weighted_sums::term;
use crate::spec::{Problem, Stats, record};

/// The key with the largest logit, the first on a tie, or `Err` if a logit is NaN or +inf.
pub fn largest(logits: &[f64]) -> Result<Option<usize>, ()> {
    if logits.iter().any(|z| z.is_nan() || *z == f64::INFINITY) {
        return Err(());
    }
    Ok((0..logits.len()).reduce(|best, key| if logits[key] > logits[best] { key } else { best }))
}

pub fn attend(row: &Row<'_>, problem: &Problem, precision: Precision) -> RowResult {
    let keys = &row.visible;
    let logits: Vec<f64> =
        keys.iter().map(|key| precision.stored(key.logit / row.temperature)).collect();
    let Ok(best) = largest(&logits) else {
        let seen = keys.iter().map(|key| (key.index, f64::NAN)).collect();
        return RowResult { seen, ..RowResult::not_a_number(problem.value_dim, problem.keys) };
    };
    let max_logit = best.map_or(f64::NEG_INFINITY, |best| logits[best]);
    let shift = max_logit.max(row.sink);
    let mut result = RowResult::empty(problem.value_dim);
    if problem.stats().contains(Stats::WEIGHTS) {
        result.weights = vec![0.0; problem.keys];
    }
    if shift == f64::NEG_INFINITY {
        return result;
    }

    let exp = |z: f64| precision.working(precision.working(z - shift).exp());
    let total = precision.sum(logits.iter().chain([&row.sink]).map(|&z| exp(z)));
    let weights: Vec<f64> = logits.iter().map(|&z| precision.stored(exp(z) / total)).collect();
    let weighted = || keys.iter().zip(&weights);

    result.sink_mass = precision.stored(exp(row.sink) / total);
    result.entropy =
        precision.sum(weights.iter().chain([&result.sink_mass]).map(|&p| entropy_term(p)));
    result.lse = precision.stored(shift + total.ln());
    result.max_logit = max_logit;
    result.visible_keys = keys.len() as f64;
    if !problem.stats().per_key().is_empty() {
        result.seen = weighted().map(|(key, &p)| (key.index, p)).collect();
    }
    result.max_weight = best.map_or(0.0, |best| weights[best]);
    result.argmax = best.map(|best| keys[best].place);
    if problem.top_keys() > 0 {
        // The keys are in order, and the sort is stable.
        let mut ranked = Vec::from_iter(0..keys.len());
        ranked.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("none is NaN"));
        ranked.truncate(problem.top_keys());
        result.top = ranked.into_iter().map(|at| (keys[at].place, weights[at])).collect();
    }
    for statistic in problem.stats().weighted_sums() {
        let terms = weighted().map(|(key, &p)| (p, term(statistic, row.pair(key))));
        // A key with no term is no part of the sum, and so adds no rounding to it.
        let products = terms.filter(|&(_, term)| term != 0.0).map(|(p, term)| p * term);
        result.weighted_sums[record::index_of(statistic)] = precision.sum(products);
    }
    for (key, &p) in weighted() {
        if let Some(weight) = result.weights.get_mut(key.index) {
            *weight = p;
        }
        let values = key.value.iter().flatten().filter(|_| key.gain != 0.0);
        for (sum, &value) in result.out.iter_mut().zip(values) {
            *sum = precision.working(*sum + precision.working(p * key.gain * value));
        }
    }
    result.out.iter_mut().for_each(|sum| *sum = precision.stored(*sum));
    result
}

pub fn given_weights(weights: &[f64], problem: &Problem, precision: Precision) -> RowResult {
    let zeros = weights.iter().map(|&p| (p as f32).to_bits().trailing_zeros()).min();
    let slack = f64::from(problem.slack_of_row(zeros.unwrap_or(u32::BITS)));
    let lacking = 1.0 - weights.iter().sum::<f64>();
    let mut result = RowResult::empty(0);
    result.entropy = if weights.iter().any(|&p| p < 0.0 || p.is_nan()) || lacking < -slack {
        f64::NAN
    } else {
        let rest = (lacking > slack).then_some(&lacking);
        precision.sum(weights.iter().chain(rest).map(|&p| entropy_term(p))).max(0.0)
    };
    result
}

/// One outcome's share of the entropy.
pub fn entropy_term(p: f64) -> f64 {
    if p == 0.0 { 0.0 } else { -p * p.ln() }
}
