//! The per-key statistics, from a second pass that holds a chunk of keys and walks the rows.

use super::results;
use super::row_state::Normaliser;
use crate::cpu::memory::Table;
use crate::cpu::tiling::{Call, each_tile_that_sees};
use crate::error::Result;
use crate::spec::Stats;

/// `key_mass` and `visible_queries`, if they were asked for.
pub fn compute(call: &Call<'_>, all_rows: &[Normaliser]) -> Result<Vec<Table>> {
    let mut tables = results::tables(call.problem, false, call.problem.stats().per_key())?;
    call.chunks_of(call.problem.heads).run(&mut tables, |chunk, parts| {
        let (keys, len) = (&chunk.rows, chunk.rows.len());
        let (mut masses, mut queries, mut visible) =
            (vec![0.0f64; len], vec![0u32; len], Vec::new());
        each_tile_that_sees(
            call,
            all_rows,
            (chunk.batch, chunk.heads.clone(), keys),
            |tile, _, normalisers| {
                tile.each_strip(keys, |strip| {
                    let own = strip.keys.start - keys.start..strip.keys.end - keys.start;
                    for (row, logits) in strip.each_row() {
                        visible.clear();
                        visible.extend(logits.iter().map(|&z| z != f32::NEG_INFINITY));
                        call.arithmetic
                            .weigh(normalisers[row].weighing(tile.rows[row].sharpness()), logits);
                        let sums = masses[own.clone()].iter_mut().zip(&mut queries[own.clone()]);
                        for ((mass, queries), (&p, &is_visible)) in
                            sums.zip(logits.iter().zip(&visible))
                        {
                            *mass += f64::from(if is_visible { p } else { 0.0 });
                            *queries += u32::from(is_visible);
                        }
                    }
                });
            },
        );
        for key in 0..len {
            for (statistic, value) in [
                (Stats::KEY_MASS, masses[key] as f32),
                (Stats::VISIBLE_QUERIES, queries[key] as f32),
            ] {
                parts.get(statistic.name()).into_iter().for_each(|part| part.write(key, &[value]));
            }
        }
    });
    Ok(tables)
}
