//! Partial results: making their records, joining them and finishing them.

use super::call::Call;
use super::forward::{Sums, attend};
use super::grid::{Grid, Parts};
use super::results;
use super::state::State;
use super::table::Table;
use super::tile::Tile;
use crate::spec::record;
use crate::{Partial, Result};
use std::f32::consts::LOG2_E;

const ROWS_AT_ONCE: usize = 256;

pub fn records(call: &Call<'_>) -> Result<Table> {
    let mut table = [Table::zeros("partial", call.problem.record_layout())?];
    call.tiles().run(&mut table, |place, parts| {
        let tile = Tile::new(call, place);
        write_records(
            &attend(&tile, call.splits()),
            tile.rows.iter().map(|row| row.temperature),
            parts,
        );
    });
    let [table] = table;
    Ok(table)
}

pub fn merge(partials: &[Partial]) -> Result<Table> {
    let mut table = [Table::zeros("partial", partials[0].problem.record_layout())?];
    each_merged(partials, &mut table, |sums, temperatures, _, parts| {
        write_records(sums, temperatures.iter().copied(), parts);
    });
    let [table] = table;
    Ok(table)
}

pub fn finish(partials: &[Partial]) -> Result<Vec<Table>> {
    let Partial { problem, sink, .. } = &partials[0];
    let mut tables = results::tables(problem, true, problem.stats())?;
    each_merged(partials, &mut tables, |sums, temperatures, head, parts| {
        let sink = sink.as_ref().map_or(problem.options.sink(), |sink| sink[head]);
        let rows = sums.states.iter().zip(temperatures);
        let endings: Vec<_> =
            rows.map(|(state, &temperature)| state.end(temperature, sink)).collect();
        results::write_rows(sums, &endings, parts);
    });
    Ok(tables)
}

fn write_records(sums: &Sums, temperatures: impl Iterator<Item = f32>, parts: &mut Parts<'_>) {
    for (row, temperature) in temperatures.enumerate() {
        sums.states[row].write_record(temperature, sums.values.row(row), parts.only().row_mut(row));
    }
}

/// Gives `visit` some merged rows of one head, their temperatures, and that head.
fn each_merged(
    partials: &[Partial],
    tables: &mut [Table],
    visit: impl Fn(&Sums, &[f32], usize, &mut Parts<'_>) + Sync,
) {
    let problem = &partials[0].problem;
    let (heads, queries, words) =
        (problem.heads, problem.queries, record::WORDS + problem.value_dim);
    let grid = Grid {
        batch: problem.batch(),
        heads: 0..heads,
        together: 1,
        rows: 0..queries,
        rows_at_once: ROWS_AT_ONCE,
    };
    grid.run(tables, |place, parts| {
        let first = (place.batch * heads + place.heads.start) * queries + place.rows.start;
        let mut sums = Sums::new(place.rows.len(), problem.value_dim);
        let mut temperatures = vec![0.0; place.rows.len()];
        for partial in partials {
            for (row, temperature) in temperatures.iter_mut().enumerate() {
                let words = &partial.records[(first + row) * words..][..words];
                *temperature = words[record::TEMPERATURE];
                sums.merge_row(
                    row,
                    State::from_record(words),
                    &words[record::WORDS..],
                    LOG2_E / *temperature,
                );
            }
        }
        visit(&sums, &temperatures, place.heads.start, parts);
    });
}
