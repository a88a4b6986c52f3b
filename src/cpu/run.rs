//! One call: a pass over tiles of rows, and then those over chunks of keys that it needs.

use crate::cpu::attention::{attend, key_statistics, normalisers, results, summary};
use crate::cpu::backward::{
    self, BackwardTile, RowGradient, broadcasts, dkdv, dq, pair_sums, sweep,
};
use crate::cpu::measures::row_entropy;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Tile};
use crate::error::Result;
use crate::spec::{Operation, Stats};

/// The table in which the pass over tiles leaves what the later backward passes need of each row.
const ROW_GRADIENTS: &str = "row_gradients";

/// The results, in the order that every backend gives them.
pub fn run(call: &Call<'_>) -> Result<Vec<Table>> {
    let (problem, wanted) = (call.problem, call.problem.stats());
    let out = results::out_layout(problem).map(|layout| Table::unfilled("out", layout));
    let mut tables = Vec::with_capacity(4);
    tables.extend(out.transpose()?);
    tables.extend(results::tables(problem, false, wanted & (wanted.per_row() | Stats::WEIGHTS))?);
    if problem.operation == Operation::RowEntropy {
        row_entropy::of_given_weights(call, &mut tables);
        return Ok(tables);
    }
    let results = tables.len();
    tables.extend(results::tables(problem, false, wanted & Stats::TOP)?);
    let sweeps = sweep::suits(call);
    if !sweeps {
        tables.extend(backward::tables(problem, &["d_q", "d_scores"])?);
    }
    if !wanted.per_key().is_empty() {
        tables.push(normalisers::table(problem)?);
    }
    if problem.backward.is_some() {
        tables.push(Table::of_each_row::<RowGradient>(ROW_GRADIENTS, problem)?);
    }

    call.tiles().run_looking_ahead(&mut tables, |region, next, parts| {
        let is_padding = region.rows.start >= call.sequence(region.sequence).real_rows().end;
        if is_padding && problem.backward.is_none() {
            return results::write_padding(call, region, parts);
        }
        next.iter().for_each(|next| call.look_ahead(region, next));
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
            let backward = BackwardTile::new(&tile, region);
            let mut rows = backward.row_gradients(&tile_state, &finished);
            if !sweeps {
                dq::of_tile(&backward, &mut rows, parts);
            }
            parts.get(ROW_GRADIENTS).expect("made above").write_each(rows);
        }
    });

    let mut row_gradients = tables.pop_if(|table| table.name == ROW_GRADIENTS);
    let row_gradients = row_gradients.as_mut().map_or(&mut [][..], Table::rows_mut);
    let normalisers = normalisers::take(&mut tables);
    let later = tables.split_off(results);
    tables.extend(key_statistics::compute(call, normalisers.as_ref().map_or(&[], Table::rows))?);
    let mut summaries = summary::tables(problem)?;
    summary::summarise(call, &tables, &mut summaries);
    tables.extend(summaries.into_iter().chain(later));
    tables.extend(match sweeps {
        true => sweep::compute(call, row_gradients)?,
        false => dkdv::compute(call, row_gradients)?,
    });
    tables.extend(broadcasts::compute(problem, row_gradients)?);
    tables.extend(pair_sums::compute(call, row_gradients)?);
    Ok(tables)
}
