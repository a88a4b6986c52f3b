//! Summaries of each head, from the per-row statistics.

use super::results;
use crate::cpu::memory::Table;
use crate::cpu::tiling::Call;
use crate::error::Result;
use crate::spec::{HeadSummary, Problem, Stats};

/// Empty, for those of the summaries that were asked for.
pub fn tables(problem: &Problem) -> Result<Vec<Table>> {
    results::tables(problem, false, problem.stats() & Stats::SUMMARIES)
}

pub fn summarise(call: &Call<'_>, per_row: &[Table], tables: &mut [Table]) {
    let Problem { heads, queries, .. } = *call.problem;
    let column = |statistic: Stats| {
        per_row.iter().find(|table| table.name == statistic.name()).expect("implied").as_floats()
    };
    let row_at = |batch, head, query| (batch * heads + head) * queries + query;
    for table in tables {
        let (entropies, visible_keys) = (column(Stats::ENTROPY), column(Stats::VISIBLE_KEYS));
        let sees_a_key = |row: &usize| visible_keys[*row] != 0.0;
        if table.name == Stats::WIDTH_BY_POSITION.name() {
            for (head, widths) in table.as_floats_mut().chunks_mut(queries.max(1)).enumerate() {
                // Queries that stand in the left padding, and see no key, take no position.
                let rows_of = |sequence| {
                    let rows = call.sequence(sequence).query_rows;
                    let batch = if call.problem.packing.is_some() { 0 } else { sequence };
                    let [first, end] = [rows.start, rows.end].map(|row| row_at(batch, head, row));
                    let after = first + queries_in_padding(call, sequence);
                    (if after > first && sees_a_key(&(after - 1)) { first } else { after })..end
                };
                let mut sequences: Vec<_> = (0..call.problem.sequences()).map(rows_of).collect();
                for (position, width) in widths.iter_mut().enumerate() {
                    sequences.retain(|rows| position < rows.len());
                    let rows = sequences.iter().map(|rows| rows.start + position);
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
}

fn queries_in_padding(call: &Call<'_>, sequence: usize) -> usize {
    let padding = call.visibility.left_padding(sequence) as i64;
    if padding == 0 {
        return 0;
    }
    let first_position = call.visibility.bands(sequence)(0).position;
    (padding - first_position).clamp(0, call.sequence(sequence).queries as i64) as usize
}

/// 0 of nothing.
fn mean(values: impl Iterator<Item = f32>) -> f32 {
    let (sum, count) =
        values.fold((0.0, 0.0f64), |(sum, count), x| (sum + f64::from(x), count + 1.0));
    (sum / count.max(1.0)) as f32
}
