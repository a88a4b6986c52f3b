//! Summaries of each head, from the per-row statistics.

use super::results;
use crate::cpu::memory::Table;
use crate::cpu::tiling::Call;
use crate::error::Result;
use crate::spec::{HeadSummary, HeadTotals, Problem, RowFigures, Stats};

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
            let [max_logit, sink_mass, prefix_mass] =
                [Stats::MAX_LOGIT, Stats::SINK_MASS, Stats::PREFIX_MASS].map(column);
            let (has_sink, mut totals) = (call.sinks()(head).is_finite(), HeadTotals::default());
            for row in (0..call.problem.batch()).flat_map(of_sequence) {
                totals.add(RowFigures {
                    entropy: entropies[row],
                    visible_keys: visible_keys[row],
                    max_logit: max_logit[row],
                    sink_mass: sink_mass[row],
                    prefix_mass: prefix_mass[row],
                    has_sink,
                });
            }
            let all = totals.summary();
            to.copy_from_slice(&[
                all.queries as f32,
                all.mean_entropy,
                all.least_entropy,
                all.entropy_share,
                all.mean_width,
                all.max_logit,
                all.sink_mass,
                all.prefix_mass,
            ]);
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
