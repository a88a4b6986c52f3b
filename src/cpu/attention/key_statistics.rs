//! The per-key statistics, from a second pass that holds a chunk of keys and walks the rows.

use super::results;
use super::row_state::Normaliser;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, Parts, Tile, each_tile_that_sees};
use crate::error::Result;
use crate::spec::Stats;
use std::ops::Range;

/// `key_mass` and `visible_queries`, if they were asked for.
pub fn compute(call: &Call<'_>, all_rows: &[Normaliser]) -> Result<Vec<Table>> {
    let mut tables = results::tables(call.problem, false, call.problem.stats().per_key())?;
    call.chunks_of(call.problem.heads).run(&mut tables, |chunk, parts| {
        let sequence = call.sequence(chunk.sequence);
        // Past the sequence's length, its row of a page table may hold anything.
        let key = |row: usize| (row - sequence.key_rows.start).min(sequence.keys);
        let keys = key(chunk.rows.start)..key(chunk.rows.end);
        if keys.is_empty() {
            return;
        }
        let mut sums = KeySums::new(chunk.heads.clone(), keys.len());
        each_tile_that_sees(
            call,
            all_rows,
            (chunk.sequence, chunk.heads.clone(), &keys),
            |tile, _, normalisers| sums.add(tile, normalisers, &keys, 0),
        );
        sums.write(parts);
    });
    Ok(tables)
}

/// The statistics so far of some columns of some heads.
pub struct KeySums {
    heads: Range<usize>,
    columns: usize,
    masses: Vec<f64>,
    queries: Vec<u32>,
}

impl KeySums {
    pub fn new(heads: Range<usize>, columns: usize) -> Self {
        let len = heads.len() * columns;
        Self { heads, columns, masses: vec![0.0; len], queries: vec![0; len] }
    }

    /// Adds what a tile's rows give to a chunk of keys, whose columns start at `first_column`.
    pub fn add(
        &mut self,
        tile: &Tile<'_>,
        normalisers: &[Normaliser],
        chunk: &Range<usize>,
        first_column: usize,
    ) {
        let mut visible = Vec::new();
        tile.each_strip(chunk, |strip| {
            let (column, len) = (first_column + (strip.keys.start - chunk.start), strip.keys.len());
            for (index, logits) in strip.each_row() {
                let row = &tile.rows[index];
                visible.clear();
                visible.extend(logits.iter().map(|&z| z != f32::NEG_INFINITY));
                tile.call.arithmetic.weigh(normalisers[index].weighing(row.sharpness()), logits);
                let first = (row.head - self.heads.start) * self.columns + column;
                let sums = self.masses[first..][..len].iter_mut().zip(&mut self.queries[first..]);
                for ((mass, queries), (&p, &is_visible)) in sums.zip(logits.iter().zip(&visible)) {
                    *mass += f64::from(if is_visible { p } else { 0.0 });
                    *queries += u32::from(is_visible);
                }
            }
        });
    }

    /// To the first rows of a region that has these heads.
    pub fn write(&self, parts: &mut Parts<'_>) {
        let (heads, columns) = (self.heads.len(), self.columns);
        let each = || (0..heads * columns).map(|row| (row, row % heads * columns + row / heads));
        if let Some(part) = parts.get(Stats::KEY_MASS.name()) {
            each().for_each(|(row, at)| part.write(row, &[self.masses[at] as f32]));
        }
        if let Some(part) = parts.get(Stats::VISIBLE_QUERIES.name()) {
            each().for_each(|(row, at)| part.write(row, &[self.queries[at] as f32]));
        }
    }
}
