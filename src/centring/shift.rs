//! How far each row's logits are lowered, and the results that must be raised again.

use crate::error::Result;
use crate::spec::{Output, Partial, Problem, record};
use ndarray::ArrayViewMutD;
use std::borrow::Cow;

/// `exp` of minus this is 0 in f32, so a wider gap between the keys and the sink changes nothing.
const WIDEST_GAP: f64 = 110.0;

#[derive(Clone, Copy, Default)]
pub struct Shift {
    /// Before the temperature divides the logits.
    pub amount: f64,
    /// What `max_logit` and `lse` then lack.
    pub of_max_logit: f64,
    pub of_lse: f64,
}

impl Shift {
    /// Brings a row's `largest` logit, known to within `doubt`, near 0. A sink does not move with the
    /// keys, so with one it only narrows a gap that is wider than matters.
    pub fn new(largest: f64, doubt: f64, temperature: f32, sink: f32) -> Self {
        let temperature = f64::from(temperature);
        let (mut amount, mut of_lse) = (largest, largest);
        if sink.is_finite() {
            let lead = largest - f64::from(sink) * temperature;
            let widest = WIDEST_GAP * temperature + doubt;
            amount = lead - lead.clamp(-widest, widest);
            of_lse = amount.max(0.0);
        }
        Self { amount, of_max_logit: amount / temperature, of_lse: of_lse / temperature }
    }
}

/// Makes `lse` and `max_logit` true again, in the summaries too.
pub fn undo(problem: &Problem, shifts: &[Shift], output: &mut Output) -> Result<()> {
    let raise = |values: &mut ArrayViewMutD<'_, f32>, by: fn(&Shift) -> f64| {
        values
            .iter_mut()
            .zip(shifts)
            .for_each(|(x, shift)| *x = (f64::from(*x) + by(shift)) as f32);
    };
    output.edit("lse", |lse| raise(lse, |shift| shift.of_lse))?;
    output.edit("max_logit", |max_logit| raise(max_logit, |shift| shift.of_max_logit))?;
    if output.get("head_summary").is_none() {
        return Ok(());
    }
    let mut largest = vec![f32::NEG_INFINITY; problem.heads];
    for (row, &logit) in output.max_logit()?.iter().enumerate() {
        let largest = &mut largest[row / problem.queries % problem.heads];
        *largest = largest.max(logit);
    }
    output.edit("head_summary", |summaries| {
        const QUERIES: usize = 0;
        const MAX_LOGIT: usize = 5;
        for (mut summary, &largest) in summaries.rows_mut().into_iter().zip(&largest) {
            if summary[QUERIES] > 0.0 && !summary[MAX_LOGIT].is_nan() {
                summary[MAX_LOGIT] = largest;
            }
        }
    })
}

/// A record's largest logit, unless it has no key or is NaN.
pub fn largest_in(record: &[f32]) -> Option<f64> {
    (record[record::M].abs() < record::POISONED).then_some(record[record::M].into())
}

/// The parts with one shift for each row, so that they can merge, and those shifts if there are any.
pub fn align(parts: &[Partial]) -> (Cow<'_, [Partial]>, Vec<Shift>) {
    if parts.iter().all(|part| part.shifts.is_empty()) {
        return (parts.into(), Vec::new());
    }
    let (Partial { problem, sink, .. }, mut aligned) = (&parts[0], parts.to_vec());
    let words = record::WORDS + problem.value_dim;
    let of_row = |row: usize| {
        let true_largest = |part: &Partial| {
            Some(largest_in(&part.records[row * words..])? + part.shifts.get(row).unwrap_or(&0.0))
        };
        let Some(largest) = parts.iter().filter_map(true_largest).reduce(f64::max) else {
            return Shift::default();
        };
        let head = row / problem.queries % problem.heads;
        let sink = sink.as_ref().map_or(problem.options.sink(), |sink| sink[head]);
        let shift =
            Shift::new(largest, 0.0, parts[0].records[row * words + record::TEMPERATURE], sink);
        for part in &mut aligned {
            if let Some(own) = true_largest(part) {
                let lowest = record::EMPTY.next_up();
                part.records[row * words + record::M] = ((own - shift.amount) as f32).max(lowest);
            }
        }
        shift
    };
    let shifts = (0..problem.rows()).map(of_row).collect();
    (aligned.into(), shifts)
}
