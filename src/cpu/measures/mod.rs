//! Measures, which go through a tile's weights a chunk at a time.

mod pooled;
pub mod row_entropy;
mod search;
mod variation;

use crate::cpu::attention::results::write_weights;
use crate::cpu::attention::{FinishedRow, attend};
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Grid, Region, Tile};
use crate::error::Result;
use crate::spec::CheckedMeasure;

pub fn evaluate(call: &Call<'_>, measure: &CheckedMeasure) -> Result<Table> {
    let mut table = [Table::floats("the measure", &measure.shape(call.problem))?];
    let grid = match measure {
        CheckedMeasure::Weights { heads, queries } => {
            Grid { heads: heads.clone(), rows: queries.clone(), ..call.tiles_of(1) }
        }
        CheckedMeasure::Pooled([down, _]) => {
            let rows_at_once =
                (call.queries_at_once(1) * down / call.problem.queries.max(1)).max(1);
            Grid { rows: 0..*down, rows_at_once, ..call.tiles_of(1) }
        }
        _ => call.tiles(),
    };
    grid.run(&mut table, |region, parts| match measure {
        CheckedMeasure::Weights { .. } => {
            let (tile, finished) = finished_tile(call, region);
            write_weights(&tile, &finished, parts.only());
        }
        &CheckedMeasure::Pooled(cells) => pooled::compute(call, region, cells, parts.only()),
        CheckedMeasure::Variation(other) => {
            variation::compute([call, &call.with_problem(other)], region, parts.only())
        }
        &CheckedMeasure::Temperatures(target) => search::solve(call, region, target, parts.only()),
    });
    let [table] = table;
    Ok(table)
}

fn finished_tile<'a>(call: &'a Call<'a>, region: &Region) -> (Tile<'a>, Vec<FinishedRow>) {
    let tile = Tile::new(call, region);
    let finished = attend(&tile, call.splits()).finish(&tile.rows);
    (tile, finished)
}
