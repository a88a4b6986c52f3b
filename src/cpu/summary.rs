//! Summaries of each head, from the per-row statistics.

use super::call::Call;
use super::results;
use super::table::Table;
use crate::spec::Problem;
use crate::{HeadSummary, Result, Stats};

/// Those of the summaries that were asked for.
pub fn summarise(call: &Call<'_>, per_row: &[Table]) -> Result<Vec<Table>> {
    let Problem { heads, queries, .. } = *call.problem;
    let mut tables = results::tables(call.problem, false, call.problem.stats() & Stats::SUMMARIES)?;
    let column =
        |name| per_row.iter().find(|table| table.name == name).expect("implied").as_floats();
    let lengths = || (0..call.problem.batch()).map(|batch| (batch, call.query_length(batch)));
    for table in &mut tables {
        let entropies = column("entropy");
        if table.name == "width_by_position" {
            for (index, width) in table.as_floats_mut().iter_mut().enumerate() {
                let sequences = lengths().filter(|&(_, len)| index % queries < len);
                *width = mean(
                    sequences.map(|(batch, _)| entropies[batch * heads * queries + index].exp()),
                );
            }
            continue;
        }
        for (head, to) in table.as_floats_mut().chunks_mut(HeadSummary::FIELDS).enumerate() {
            let of_sequence = move |(batch, len)| {
                (0..len).map(move |query| (batch * heads + head) * queries + query)
            };
            let real = |name| {
                let values = column(name);
                lengths().flat_map(of_sequence).map(|row| values[row])
            };
            let sink = f32::from(call.sinks()(head).is_finite());
            let with_a_choice =
                real("entropy").zip(real("visible_keys")).filter(|&(_, keys)| keys >= 2.0);
            to.copy_from_slice(&[
                real("entropy").count() as f32,
                mean(real("entropy")),
                real("entropy").reduce(f32::min).unwrap_or(0.0),
                mean(with_a_choice.map(|(entropy, keys)| entropy / (keys + sink).ln())),
                mean(real("entropy").map(f32::exp)),
                real("max_logit").reduce(f32::max).unwrap_or(0.0),
                mean(real("sink_mass")),
                mean(real("prefix_mass")),
            ]);
            if to[1].is_nan() {
                to[1..].fill(f32::NAN);
            }
        }
    }
    Ok(tables)
}

/// 0 of nothing.
fn mean(values: impl Iterator<Item = f32>) -> f32 {
    let (sum, count) =
        values.fold((0.0, 0.0f64), |(sum, count), x| (sum + f64::from(x), count + 1.0));
    (sum / count.max(1.0)) as f32
}
