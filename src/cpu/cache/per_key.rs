//! A step's per-key statistics, and which token each of their columns stands for.

use super::newcomers::Newcomers;
use super::tiles::Tiles;
use crate::cpu::attention::Normaliser;
use crate::cpu::attention::key_statistics::KeySums;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Grid, Region, splits_among};
use crate::spec::CacheConfig;
use std::ops::Range;

/// The `key_tokens` of a column that has no key.
const NO_KEY: i32 = -1;

/// The keys that have columns, in that order: those in fixed slots, and those from the start of
/// the first query's window.
fn listed_keys(config: &CacheConfig, own: &Newcomers<'_>) -> [Range<usize>; 2] {
    let fixed = config.fixed_slots().min(own.keys());
    [0..fixed, own.band(own.rows.start).start.max(fixed)..own.keys()]
}

/// Fills tables that have so many columns, from a step that is all one part.
pub fn compute(tiles: &Tiles<'_>, all_rows: &[Normaliser], columns: usize, tables: &mut [Table]) {
    let (call, problem) = (tiles.call, tiles.call.problem);
    // Each task rotates its queries again, so there are only as many as keep the threads busy.
    let splits = splits_among(tiles.all.len() * problem.kv_heads);
    let grid = Grid {
        batch: tiles.all.len(),
        heads: 0..problem.heads,
        heads_at_once: problem.group(),
        rows: 0..columns,
        rows_at_once: columns.div_ceil(splits).max(call.chunk_keys()),
        spans: None,
        work: call.work_over(columns),
    };
    grid.run(tables, |region, parts| {
        let own = &tiles.all[region.sequence];
        let [fixed, recent] = listed_keys(&tiles.cache.config, own);
        let used = region.rows.start..region.rows.end.min(fixed.len() + recent.len());
        if used.is_empty() {
            return;
        }
        let mut sums = KeySums::new(region.heads.clone(), used.len());
        let at_once = call.queries_at_once(problem.group());
        for first in own.rows.clone().step_by(at_once) {
            let rows = Region { rows: first..own.rows.end.min(first + at_once), ..region.clone() };
            let of_row = |(head, query)| {
                all_rows[(own.batch * problem.heads + head) * problem.queries + query]
            };
            let normalisers = Vec::from_iter(rows.each_row().map(of_row));
            for tile in tiles.over(&[rows], 0..own.keys()) {
                let is_fixed = tile.keys.held.start < fixed.end;
                let skipped = if is_fixed { 0 } else { recent.start - fixed.end };
                let key_at = |column: usize| column + skipped;
                for chunk in tile.chunks() {
                    let keys = chunk.start.max(key_at(used.start))..chunk.end.min(key_at(used.end));
                    if !keys.is_empty() {
                        sums.add(&tile, &normalisers, &keys, keys.start - key_at(used.start));
                    }
                }
            }
        }
        sums.write(parts);
    });
}

pub fn write_key_tokens(tiles: &Tiles<'_>, columns: usize, table: &mut Table) {
    let config = &tiles.cache.config;
    let all: &mut [i32] = bytemuck::cast_slice_mut(table.bytes_mut());
    all.fill(NO_KEY);
    for (index, to) in all.chunks_mut(columns.max(1)).enumerate() {
        let (own, head) = (&tiles.all[index / config.kv_heads], index % config.kv_heads);
        let runs = listed_keys(config, own).into_iter().filter(|keys| !keys.is_empty());
        let places = runs.flat_map(|keys| {
            let places = tiles.places(own, head, &keys);
            keys.map(move |key| places.of(key))
        });
        for (to, place) in to.iter_mut().zip(places) {
            *to = i32::try_from(place).unwrap_or(CacheConfig::ARGMAX_TOO_FAR);
        }
    }
}
