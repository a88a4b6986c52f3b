//! One call: a pass over tiles of rows, and then those over chunks of keys that it needs.

use crate::cpu::attention::{attend, key_statistics, normalisers, results, summary};
use crate::cpu::backward::{self, RowGradient, broadcasts, dkdv, dq, pair_sums};
use crate::cpu::measures::row_entropy;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Tile};
use crate::error::Result;
use crate::spec::{Operation, Stats};
use bytemuck::Pod;

/// The table in which the pass over tiles leaves what the later backward passes need of each row.
const ROW_GRADIENTS: &str = "row_gradients";

/// The results, in the order that every backend gives them.
pub fn run(call: &Call<'_>) -> Result<Vec<Table>> {
    let (problem, wanted) = (call.problem, call.problem.stats());
    let mut tables = results::tables(problem, true, wanted & (wanted.per_row() | Stats::WEIGHTS))?;
    if problem.operation == Operation::RowEntropy {
        row_entropy::of_given_weights(call, &mut tables);
        return Ok(tables);
    }
    let results = tables.len();
    tables.extend(results::tables(problem, false, wanted & Stats::TOP)?);
    tables.extend(backward::tables(problem, ["d_q", "d_scores"])?);
    if !wanted.per_key().is_empty() {
        tables.push(normalisers::table(problem)?);
    }
    if problem.backward.is_some() {
        tables.push(Table::of_each_row::<RowGradient>(ROW_GRADIENTS, problem)?);
    }

    call.tiles().run(&mut tables, |region, parts| {
        let is_padding = region.rows.start >= call.sequence(region.sequence).real_rows().end;
        if is_padding && problem.backward.is_none() {
            return results::write_padding(call, region, parts);
        }
        let tile = Tile::new(call, region);
        let tile_state = attend(&tile, call.splits());
        let finished = tile_state.finish(&tile.rows);
        results::write_rows(&tile_state, &finished, parts);
        tile_state.top.write(&finished, &tile.rows, parts);
        if let Some(weights) = parts.get(Stats::WEIGHTS.name()) {
            results::write_weights(&tile, &finished, weights);
        }
        normalisers::write(&finished, parts);
        if problem.backward.is_some() {
            let rows = dq::of_tile(&tile, region, &tile_state, &finished, parts);
            parts.get(ROW_GRADIENTS).expect("made above").write_each(rows);
        }
    });

    let row_gradients = tables.pop_if(|table| table.name == ROW_GRADIENTS);
    let normalisers = normalisers::take(&mut tables);
    let later = tables.split_off(results);
    tables.extend(key_statistics::compute(call, rows_of(normalisers.as_ref()))?);
    let mut summaries = summary::tables(problem)?;
    summary::summarise(call, &tables, &mut summaries);
    tables.extend(summaries.into_iter().chain(later));
    tables.extend(dkdv::compute(call, rows_of(row_gradients.as_ref()))?);
    tables.extend(broadcasts::compute(problem, rows_of(row_gradients.as_ref()))?);
    tables.extend(pair_sums::compute(call, rows_of(row_gradients.as_ref()))?);
    Ok(tables)
}

fn rows_of<T: Pod>(table: Option<&Table>) -> &[T] {
    table.map_or(&[], Table::rows)
}
