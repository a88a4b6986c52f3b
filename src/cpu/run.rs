//! One call: a pass over tiles of rows, and then those over chunks of keys that it needs.

use crate::cpu::attention::{FinishedRow, Normaliser, attend, key_statistics, results, summary};
use crate::cpu::backward::{self, RowGradient, broadcasts, dkdv, dq};
use crate::cpu::measures::row_entropy;
use crate::cpu::memory::{Part, Table};
use crate::cpu::tiling::{Call, Tile};
use crate::error::Result;
use crate::spec::{Operation, Problem, Stats};
use bytemuck::Pod;

// The tables in which the pass over tiles leaves what later passes need of each row.
const NORMALISERS: &str = "normalisers";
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
    tables.extend(backward::tables(problem, ["d_q", "d_scores"])?);
    if !wanted.per_key().is_empty() {
        tables.push(table_of::<Normaliser>(NORMALISERS, problem)?);
    }
    if problem.backward.is_some() {
        tables.push(table_of::<RowGradient>(ROW_GRADIENTS, problem)?);
    }

    call.tiles().run(&mut tables, |region, parts| {
        let tile = Tile::new(call, region);
        let tile_state = attend(&tile, call.splits());
        let finished = tile_state.finish(&tile);
        results::write_rows(&tile_state, &finished, parts);
        if let Some(weights) = parts.get(Stats::WEIGHTS.name()) {
            results::write_weights(&tile, &finished, weights);
        }
        if let Some(part) = parts.get(NORMALISERS) {
            write_each(finished.iter().map(FinishedRow::normaliser), part);
        }
        if problem.backward.is_some() {
            let rows = dq::of_tile(&tile, region, &tile_state, &finished, parts);
            write_each(rows, parts.get(ROW_GRADIENTS).expect("made above"));
        }
    });

    let row_gradients = tables.pop_if(|table| table.name == ROW_GRADIENTS);
    let normalisers = tables.pop_if(|table| table.name == NORMALISERS);
    let of_dq_pass = tables.split_off(results);
    tables.extend(key_statistics::compute(call, rows_of(normalisers.as_ref()))?);
    let summaries = summary::summarise(call, &tables)?;
    tables.extend(summaries.into_iter().chain(of_dq_pass));
    tables.extend(dkdv::compute(call, rows_of(row_gradients.as_ref()))?);
    tables.extend(broadcasts::compute(problem, rows_of(row_gradients.as_ref()))?);
    Ok(tables)
}

/// With room for a `T`, which is made of f32, in each row.
fn table_of<T: Pod>(name: &'static str, problem: &Problem) -> Result<Table> {
    Table::floats(name, &problem.result_shape(size_of::<T>() / size_of::<f32>()))
}

fn write_each<T: Pod>(rows: impl IntoIterator<Item = T>, part: &mut Part<'_>) {
    for (index, row) in rows.into_iter().enumerate() {
        part.write(index, bytemuck::cast_slice(&[row]));
    }
}

fn rows_of<T: Pod>(table: Option<&Table>) -> &[T] {
    table.map_or(&[], |table| bytemuck::cast_slice(table.as_floats()))
}
