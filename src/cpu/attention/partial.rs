//! Partial results: making their records, joining them and finishing them.

use super::forward::{TileState, attend};
use super::results;
use super::row_state::RowState;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Grid, Parts, Tile};
use crate::error::Result;
use crate::spec::{Partial, record};
use std::f32::consts::LOG2_E;

const ROWS_AT_ONCE: usize = 256;

pub fn records(call: &Call<'_>) -> Result<Table> {
    let mut table = [Table::zeros("partial", call.problem.record_layout())?];
    call.tiles().run(&mut table, |region, parts| {
        let tile = Tile::new(call, region);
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
    each_merged(partials, &mut table, |tile_state, temperatures, _, parts| {
        write_records(tile_state, temperatures.iter().copied(), parts);
    });
    let [table] = table;
    Ok(table)
}

pub fn finish(partials: &[Partial]) -> Result<Vec<Table>> {
    let Partial { problem, sink, .. } = &partials[0];
    let mut tables = results::tables(problem, true, problem.stats())?;
    each_merged(partials, &mut tables, |tile_state, temperatures, head, parts| {
        let sink = sink.as_ref().map_or(problem.options.sink(), |sink| sink[head]);
        let rows = tile_state.states.iter().zip(temperatures);
        let finished: Vec<_> =
            rows.map(|(state, &temperature)| state.finish(temperature, sink)).collect();
        results::write_rows(tile_state, &finished, parts);
    });
    Ok(tables)
}

fn write_records(
    tile_state: &TileState,
    temperatures: impl Iterator<Item = f32>,
    parts: &mut Parts<'_>,
) {
    for (row, temperature) in temperatures.enumerate() {
        tile_state.states[row].write_record(
            temperature,
            tile_state.values.row(row),
            parts.only().row_mut(row),
        );
    }
}

/// Gives `visit` some merged rows of one head, their temperatures, and that head.
fn each_merged(
    partials: &[Partial],
    tables: &mut [Table],
    visit: impl Fn(&TileState, &[f32], usize, &mut Parts<'_>) + Sync,
) {
    let problem = &partials[0].problem;
    let (heads, queries, words) =
        (problem.heads, problem.queries, record::WORDS + problem.value_dim);
    let grid = Grid {
        batch: problem.batch(),
        heads: 0..heads,
        heads_at_once: 1,
        rows: 0..queries,
        rows_at_once: ROWS_AT_ONCE,
        spans: None,
        // Merging a word takes as long as many multiply-adds in a product do.
        work: 16.0 * partials.len() as f64 * partials[0].records.len() as f64,
    };
    grid.run(tables, |region, parts| {
        let first = (region.sequence * heads + region.heads.start) * queries + region.rows.start;
        let mut tile_state = TileState::new(region.rows.len(), problem);
        let mut temperatures = vec![0.0; region.rows.len()];
        for partial in partials {
            for (row, temperature) in temperatures.iter_mut().enumerate() {
                let words = &partial.records[(first + row) * words..][..words];
                *temperature = words[record::TEMPERATURE];
                tile_state.merge_row(
                    row,
                    RowState::from_record(words),
                    &words[record::WORDS..],
                    LOG2_E / *temperature,
                );
            }
        }
        visit(&tile_state, &temperatures, region.heads.start, parts);
    });
}
