//! Summaries of each head, from its rows' results.

use super::Results;
use super::rows::Rows;
use crate::spec::{HeadSummary, Request, Stats};

/// Fills in those of the summaries that were asked for.
pub fn summarise(request: &Request<'_>, rows: &Rows<'_>, results: &mut Results) {
    let problem = &request.problem;
    let rows_of = |sequence: usize, head: usize| {
        let batch = if problem.packing.is_some() { 0 } else { sequence };
        let first = (batch * problem.heads + head) * problem.queries;
        request.query_rows(sequence).map(move |query| first + query)
    };
    let of = |statistic: Stats, row: usize| {
        results.get(statistic.name()).and_then(|array| array.as_slice()).expect("implied")[row]
    };
    let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len().max(1) as f64;
    let (mut summaries, mut widths) = (Vec::new(), Vec::new());

    for head in (0..problem.heads).filter(|_| problem.stats().intersects(Stats::SUMMARIES)) {
        let sees_a_key = |row: &usize| of(Stats::VISIBLE_KEYS, *row) != 0.0;
        // Queries that stand in the left padding, and see no key, take no position.
        let with_a_position = |sequence| {
            let mut all: Vec<_> = rows_of(sequence, head).collect();
            let padding = rows.left_padding(sequence) as i64;
            let in_padding = |row: &&usize| {
                padding > 0 && rows.position(**row) < padding && !request.is_padding(**row)
            };
            let count = all.iter().take_while(in_padding).count();
            if !all[..count].last().is_some_and(sees_a_key) {
                all.drain(..count);
            }
            all
        };
        let sequences: Vec<_> = (0..problem.sequences()).map(with_a_position).collect();
        let width = |row| of(Stats::ENTROPY, row).exp();
        for position in 0..problem.queries {
            let at_position = sequences.iter().filter_map(|rows| rows.get(position).copied());
            widths.push(mean(at_position.filter(sees_a_key).map(width).collect()));
        }
        if !problem.stats().contains(Stats::HEAD_SUMMARY) {
            continue;
        }

        let of_sequence = |sequence| rows_of(sequence, head);
        let real: Vec<_> =
            (0..problem.sequences()).flat_map(of_sequence).filter(sees_a_key).collect();
        let all = |statistic| real.iter().map(|&row| of(statistic, row)).collect::<Vec<_>>();
        let sink = f64::from(rows.sink_of(head) > f64::NEG_INFINITY);
        let with_a_choice = real.iter().filter(|&&row| of(Stats::VISIBLE_KEYS, row) >= 2.0);
        let shares = with_a_choice
            .map(|&row| of(Stats::ENTROPY, row) / (of(Stats::VISIBLE_KEYS, row) + sink).ln());
        let mut summary: [f64; HeadSummary::FIELDS] = [
            real.len() as f64,
            mean(all(Stats::ENTROPY)),
            all(Stats::ENTROPY).into_iter().reduce(f64::min).unwrap_or(0.0),
            mean(shares.map(|share| share.max(HeadSummary::LEAST_SHARE.into())).collect()),
            mean(real.iter().map(|&row| width(row)).collect()),
            all(Stats::MAX_LOGIT).into_iter().reduce(f64::max).unwrap_or(0.0),
            mean(all(Stats::SINK_MASS)),
            mean(all(Stats::PREFIX_MASS)),
        ];
        if summary[1].is_nan() {
            summary[1..].fill(f64::NAN);
        }
        summaries.extend(summary);
    }
    results.fill(Stats::HEAD_SUMMARY, summaries);
    results.fill(Stats::WIDTH_BY_POSITION, widths);
}
