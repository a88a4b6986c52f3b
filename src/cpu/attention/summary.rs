//! Summaries of each head, from the per-row statistics.

use super::results;
use crate::cpu::memory::Table;
use crate::cpu::tiling::Call;
use crate::error::Result;
use crate::spec::{HeadSummary, Problem, Stats};

/// Those of the summaries that were asked for.
pub fn summarise(call: &Call<'_>, per_row: &[Table]) -> Result<Vec<Table>> {
    let Problem { heads, queries, .. } = *call.problem;
    let mut tables = results::tables(call.problem, false, call.problem.stats() & Stats::SUMMARIES)?;
    let column = |statistic: Stats| {
        per_row.iter().find(|table| table.name == statistic.name()).expect("implied").as_floats()
    };
    let row_at = |batch, head, query| (batch * heads + head) * queries + query;
    for table in &mut tables {
        let (entropies, visible_keys) = (column(Stats::ENTROPY), column(Stats::VISIBLE_KEYS));
        let sees_a_key = |row: &usize| visible_keys[*row] != 0.0;
        if table.name == Stats::WIDTH_BY_POSITION.name() {
            for (head, widths) in table.as_floats_mut().chunks_mut(queries.max(1)).enumerate() {
                // Queries that stand in the left padding, and see no key, take no position.
                let rows_of = |batch| {
                    let [first, end] = [0, queries].map(|query| row_at(batch, head, query));
                    let after = first + queries_in_padding(call, batch);
                    (if after > first && sees_a_key(&(after - 1)) { first } else { after })..end
                };
                let sequences: Vec<_> = (0..call.problem.batch()).map(rows_of).collect();
                for (position, width) in widths.iter_mut().enumerate() {
                    let rows = sequences.iter().filter_map(|rows| rows.clone().nth(position));
                    *width = mean(rows.filter(sees_a_key).map(|row| entropies[row].exp()));
                }
            }
            continue;
        }
        for (head, to) in table.as_floats_mut().chunks_mut(HeadSummary::FIELDS).enumerate() {
            let of_sequence = |batch| row_at(batch, head, 0)..row_at(batch, head, queries);
            let real = |statistic| {
                let (values, rows) =
                    (column(statistic), (0..call.problem.batch()).flat_map(of_sequence));
                rows.filter(sees_a_key).map(|row| values[row])
            };
            let sink = f32::from(call.sinks()(head).is_finite());
            let with_a_choice = real(Stats::ENTROPY)
                .zip(real(Stats::VISIBLE_KEYS))
                .filter(|&(_, keys)| keys >= 2.0);
            let share = |(entropy, keys): (f32, f32)| {
                (entropy / (keys + sink).ln()).max(HeadSummary::LEAST_SHARE)
            };
            to.copy_from_slice(&[
                real(Stats::ENTROPY).count() as f32,
                mean(real(Stats::ENTROPY)),
                real(Stats::ENTROPY).reduce(f32::min).unwrap_or(0.0),
                mean(with_a_choice.map(share)),
                mean(real(Stats::ENTROPY).map(f32::exp)),
                real(Stats::MAX_LOGIT).reduce(f32::max).unwrap_or(0.0),
                mean(real(Stats::SINK_MASS)),
                mean(real(Stats::PREFIX_MASS)),
            ]);
            if to[1].is_nan() {
                to[1..].fill(f32::NAN);
            }
        }
    }
    Ok(tables)
}

fn queries_in_padding(call: &Call<'_>, batch: usize) -> usize {
    let (padding, real) =
        (call.visibility.left_padding(batch) as i64, call.query_length(batch) as i64);
    let first_position = call.visibility.bands(batch)(0).position;
    if padding == 0 { 0 } else { (padding - first_position).clamp(0, real) as usize }
}

/// 0 of nothing.
fn mean(values: impl Iterator<Item = f32>) -> f32 {
    let (sum, count) =
        values.fold((0.0, 0.0f64), |(sum, count), x| (sum + f64::from(x), count + 1.0));
    (sum / count.max(1.0)) as f32
}
