//! Measures, which go through a tile's weights a chunk at a time.

use super::buffer::Buffer;
use super::call::Call;
use super::forward::{attend, each_weight};
use super::grid::{Grid, Place};
use super::results::write_weights;
use super::search;
use super::state::Ending;
use super::table::{Part, Table};
use super::tile::Tile;
use crate::Result;
use crate::spec::CheckedMeasure;
use std::collections::BTreeSet;
use std::ops::Range;

pub fn evaluate(call: &Call<'_>, measure: &CheckedMeasure) -> Result<Table> {
    let mut table = [Table::floats("the measure", &measure.shape(call.problem))?];
    let grid = match measure {
        CheckedMeasure::Weights { heads, queries } => {
            Grid { heads: heads.clone(), rows: queries.clone(), ..call.tiles_of(1) }
        }
        CheckedMeasure::Pooled([down, _]) => {
            let rows_at_once =
                (call.tiles_of(1).rows_at_once * down / call.problem.queries.max(1)).max(1);
            Grid { rows: 0..*down, rows_at_once, ..call.tiles_of(1) }
        }
        _ => call.tiles(),
    };
    grid.run(&mut table, |place, parts| match measure {
        CheckedMeasure::Weights { .. } => {
            let (tile, endings) = ended(call, place);
            write_weights(&tile, &endings, parts.only());
        }
        &CheckedMeasure::Pooled(cells) => pool(call, place, cells, parts.only()),
        CheckedMeasure::Variation(other) => {
            variation([call, &call.with_problem(other)], place, parts.only())
        }
        &CheckedMeasure::Temperatures(target) => search::solve(call, place, target, parts.only()),
    });
    let [table] = table;
    Ok(table)
}

fn ended<'a>(call: &'a Call<'a>, place: &Place) -> (Tile<'a>, Vec<Ending>) {
    let tile = Tile::new(call, place);
    let endings = attend(&tile, call.splits()).endings(&tile);
    (tile, endings)
}

/// One axis of a picture.
struct Cells {
    count: u64,
    tokens: u64,
}

impl Cells {
    fn tokens_of(&self, cells: Range<usize>) -> Range<usize> {
        let edge = |cell: usize| (cell as u64 * self.tokens / self.count) as usize;
        edge(cells.start)..edge(cells.end)
    }

    fn cell_of(&self, token: usize) -> usize {
        (((token as u64 + 1) * self.count - 1) / self.tokens) as usize
    }
}

/// The place's rows are those of the picture.
fn pool(call: &Call<'_>, place: &Place, [height, width]: [usize; 2], part: &mut Part<'_>) {
    let down = Cells { count: height as u64, tokens: call.problem.queries as u64 };
    let across = Cells { count: width as u64, tokens: call.problem.keys as u64 };
    let (queries, at_once) = (down.tokens_of(place.rows.clone()), call.tiles_of(1).rows_at_once);
    let mut sums = vec![0.0f64; place.rows.len() * width];
    for first in queries.clone().step_by(at_once) {
        let (tile, endings) =
            ended(call, &Place { rows: first..queries.end.min(first + at_once), ..place.clone() });
        let line = |row: usize| (down.cell_of(first + row) - place.rows.start) * width;
        for chunk in tile.chunks() {
            each_weight(&tile, &endings, &chunk, |row, mut key, mut weights| {
                for cell in across.cell_of(key)..=across.cell_of(key + weights.len() - 1) {
                    let own;
                    (own, weights) = weights
                        .split_at(weights.len().min(across.tokens_of(cell..cell + 1).end - key));
                    sums[line(row) + cell] += f64::from(own.iter().sum::<f32>());
                    key += own.len();
                }
            });
        }
        for row in (0..endings.len()).filter(|&row| endings[row].state.is_poisoned()) {
            sums[line(row)..][..width].fill(f64::NAN);
        }
    }
    for (line, (cell, sums)) in place.rows.clone().zip(sums.chunks(width)).enumerate() {
        let queries = down.tokens_of(cell..cell + 1).len() as f64;
        part.row_mut(line).iter_mut().zip(sums).for_each(|(to, sum)| *to = (sum / queries) as f32);
    }
}

fn variation(calls: [&Call<'_>; 2], place: &Place, part: &mut Part<'_>) {
    let (sides, keys, len) =
        (calls.map(|call| ended(call, place)), calls[0].problem.keys, calls[0].chunk_keys());
    let mut totals = vec![0.0f64; sides[0].1.len()];
    let seen =
        sides.iter().flat_map(|(tile, _)| tile.seen_by_any()).filter(|keys| !keys.is_empty());
    let chunks: BTreeSet<_> =
        seen.flat_map(|keys| keys.start / len..keys.end.div_ceil(len)).collect();
    for chunk in chunks.into_iter().map(|index| index * len..keys.min((index + 1) * len)) {
        let mut differences = Buffer::zeros(totals.len(), len);
        for ((tile, endings), sign) in sides.iter().zip([1.0, -1.0]) {
            each_weight(tile, endings, &chunk, |row, first, weights| {
                let own = &mut differences.row_mut(row)[first - chunk.start..];
                own.iter_mut().zip(weights).for_each(|(difference, p)| *difference += sign * p);
            });
        }
        for (row, total) in totals.iter_mut().enumerate() {
            *total += differences.row(row).iter().map(|x| f64::from(x.abs())).sum::<f64>();
        }
    }
    for (row, total) in totals.into_iter().enumerate() {
        let [a, b] =
            sides.each_ref().map(|(_, endings)| endings[row].state.l * endings[row].factor);
        part.write(row, &[((total + (a - b).abs()) / 2.0) as f32]);
    }
}
