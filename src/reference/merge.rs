//! Partial results in f64: making, joining and finishing a row's running state.

use super::results::RowResult;
use super::rows::Row;
use super::softmax::{entropy_term, largest};
use super::weighted_sums::term;
use crate::error::{Result, try_filled};
use crate::spec::{Partial, Problem, Stats, record};
use rayon::prelude::*;
use std::f64::consts::LN_2;

/// With `d = (logit - m) / temperature`: `l = sum exp(d)`, `t = sum exp(d) d`, and so on.
pub struct RowState {
    m: f32,
    l: f64,
    t: f64,
    weighted_sums: [f64; record::WEIGHTED_SUMS],
    argmax: u32,
    count: f64,
    temperature: f64,
    values: Vec<f64>,
}

pub fn records(problem: &Problem, state_of: impl Fn(usize) -> RowState + Sync) -> Result<Vec<f32>> {
    let width = record::WORDS + problem.value_dim;
    let mut records = try_filled("partial", problem.rows() * width, 0.0)?;
    records
        .par_chunks_mut(width)
        .enumerate()
        .for_each(|(index, words)| state_of(index).write(words));
    Ok(records)
}

pub fn of_row(row: &Row<'_>, problem: &Problem) -> RowState {
    let logits: Vec<f64> = row.visible.iter().map(|key| key.logit).collect();
    let mut state = RowState::empty(row.temperature, problem.value_dim);
    match largest(&logits) {
        Err(()) => state.m = record::POISONED,
        Ok(None) => {}
        Ok(Some(best)) => {
            (state.m, state.argmax) = (logits[best] as f32, row.visible[best].index as u32);
            for (key, logit) in row.visible.iter().zip(&logits) {
                let d = (logit - logits[best]) / row.temperature;
                state.count += 1.0;
                state.l += d.exp();
                state.t += d.exp() * d;
                for statistic in problem.stats().weighted_sums() {
                    state.weighted_sums[record::index_of(statistic)] +=
                        d.exp() * term(statistic, row.pair(key));
                }
                let values = key.value.iter().flatten().filter(|_| key.gain != 0.0);
                for (sum, &value) in state.values.iter_mut().zip(values) {
                    *sum += d.exp() * key.gain * value;
                }
            }
        }
    }
    state
}

pub fn of_parts(parts: &[Partial], index: usize) -> RowState {
    let width = record::WORDS + parts[0].problem.value_dim;
    let states: Vec<_> =
        parts.iter().map(|part| RowState::read(&part.records[index * width..][..width])).collect();
    let mut total = RowState::empty(states[0].temperature, width - record::WORDS);
    total.m = states.iter().map(|state| state.m).fold(record::EMPTY, f32::max);
    for state in states.iter().filter(|state| state.m != record::EMPTY) {
        let d = (f64::from(state.m) - f64::from(total.m)) / total.temperature;
        total.count += state.count;
        total.l += d.exp() * state.l;
        total.t += d.exp() * (state.t + d * state.l);
        for (sum, part) in total.weighted_sums.iter_mut().zip(state.weighted_sums) {
            *sum += d.exp() * part;
        }
        if state.m == total.m {
            total.argmax = total.argmax.min(state.argmax);
        }
        for (sum, value) in total.values.iter_mut().zip(&state.values) {
            *sum += d.exp() * value;
        }
    }
    total
}

impl RowState {
    fn empty(temperature: f64, value_dim: usize) -> Self {
        let values = vec![0.0; value_dim];
        Self {
            m: record::EMPTY,
            l: 0.0,
            t: 0.0,
            weighted_sums: [0.0; record::WEIGHTED_SUMS],
            argmax: u32::MAX,
            count: 0.0,
            temperature,
            values,
        }
    }

    fn read(words: &[f32]) -> Self {
        Self {
            m: words[record::M],
            l: words[record::L].into(),
            t: f64::from(words[record::T]) * LN_2,
            weighted_sums: std::array::from_fn(|sum| {
                words[record::FIRST_WEIGHTED_SUM + sum].into()
            }),
            argmax: words[record::ARGMAX].to_bits(),
            count: words[record::COUNT].into(),
            temperature: words[record::TEMPERATURE].into(),
            values: words[record::WORDS..].iter().map(|&x| x.into()).collect(),
        }
    }

    fn write(&self, words: &mut [f32]) {
        words[record::M] = self.m;
        words[record::L] = self.l as f32;
        words[record::T] = (self.t / LN_2) as f32;
        for statistic in Stats::all().weighted_sums() {
            words[record::word_of(statistic)] =
                self.weighted_sums[record::index_of(statistic)] as f32;
        }
        words[record::COUNT] = self.count as f32;
        words[record::ARGMAX] = f32::from_bits(self.argmax);
        words[record::TEMPERATURE] = self.temperature as f32;
        words[record::WORDS..].iter_mut().zip(&self.values).for_each(|(word, &x)| *word = x as f32);
    }

    pub fn finish(self, sink: f64) -> RowResult {
        if self.m >= record::POISONED {
            return RowResult::not_a_number(self.values.len(), 0);
        }
        let mut result = RowResult::empty(self.values.len());
        if self.m == record::EMPTY {
            (result.lse, result.sink_mass) = (sink, f64::from(sink > f64::NEG_INFINITY));
            return result;
        }
        result.max_logit = f64::from(self.m) / self.temperature;
        let shift = result.max_logit.max(sink);
        let (of_keys, of_sink) = ((result.max_logit - shift).exp(), (sink - shift).exp());
        let total = of_keys * self.l + of_sink;
        result.lse = shift + total.ln();
        result.max_weight = of_keys / total;
        result.sink_mass = of_sink / total;
        result.weighted_sums = self.weighted_sums.map(|sum| sum * result.max_weight);
        result.visible_keys = self.count;
        result.argmax = Some(self.argmax.into());
        // The chain rule: first keys or sink, then which key.
        let key_mass = self.l * result.max_weight;
        let among_keys = self.l.ln() - self.t / self.l;
        result.entropy =
            (entropy_term(key_mass) + entropy_term(result.sink_mass) + key_mass * among_keys)
                .max(0.0);
        result.out = self.values.iter().map(|sum| sum * result.max_weight).collect();
        result
    }
}
