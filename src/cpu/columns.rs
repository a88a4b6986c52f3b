//! Passes that hold a chunk of keys and walk the rows that see it.

use super::call::Call;
use super::grid::Place;
use super::results;
use super::table::Table;
use super::terms::Terms;
use super::tile::Tile;
use crate::Result;
use std::ops::Range;

/// Gives `visit` each tile of these heads that may see any of `keys`, and its rows' terms.
pub fn each_tile(
    call: &Call<'_>,
    all_terms: &[Terms],
    (batch, heads, keys): (usize, Range<usize>, &Range<usize>),
    mut visit: impl FnMut(&Tile<'_>, &Place, &[Terms]),
) {
    let (problem, queries) = (call.problem, call.viewers(batch, keys));
    let at_once = call.tiles_of(heads.len().max(1)).rows_at_once;
    for first in queries.clone().step_by(at_once).filter(|_| !heads.is_empty()) {
        let place =
            Place { batch, heads: heads.clone(), rows: first..queries.end.min(first + at_once) };
        let of_row =
            |(head, query)| all_terms[(batch * problem.heads + head) * problem.queries + query];
        visit(&Tile::new(call, &place), &place, &place.each_row().map(of_row).collect::<Vec<_>>());
    }
}

/// `key_mass` and `visible_queries`, if they were asked for.
pub fn key_statistics(call: &Call<'_>, all_terms: &[Terms]) -> Result<Vec<Table>> {
    let mut tables = results::tables(call.problem, false, call.problem.stats().per_key())?;
    call.chunks_of(call.problem.heads).run(&mut tables, |chunk, parts| {
        let (keys, len) = (&chunk.rows, chunk.rows.len());
        let (mut masses, mut viewers, mut visible) =
            (vec![0.0f64; len], vec![0u32; len], Vec::new());
        each_tile(call, all_terms, (chunk.batch, chunk.heads.clone(), keys), |tile, _, terms| {
            tile.sweep(keys, |strip| {
                let own = strip.keys.start - keys.start..strip.keys.end - keys.start;
                for (row, logits) in strip.each_row() {
                    visible.clear();
                    visible.extend(logits.iter().map(|&z| z != f32::NEG_INFINITY));
                    call.arithmetic.weigh(terms[row].weighing(&tile.rows[row]), logits);
                    let sums = masses[own.clone()].iter_mut().zip(&mut viewers[own.clone()]);
                    for ((mass, viewers), (&p, &is_visible)) in
                        sums.zip(logits.iter().zip(&visible))
                    {
                        *mass += f64::from(if is_visible { p } else { 0.0 });
                        *viewers += u32::from(is_visible);
                    }
                }
            });
        });
        for key in 0..len {
            for (name, value) in
                [("key_mass", masses[key] as f32), ("visible_queries", viewers[key] as f32)]
            {
                parts.get(name).into_iter().for_each(|part| part.write(key, &[value]));
            }
        }
    });
    Ok(tables)
}
