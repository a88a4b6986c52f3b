//! The streaming cache. A chunk attends to what the cache holds and to itself, and is then appended.
//!
//! Each key is rotated once, by its place in the stream. The window's keys keep their distances to
//! a query, so that equals rotating by slot; for the kept keys the query is rotated by its slot.

use super::call::{Call, Sight};
use super::forward::{Sums, attend};
use super::grid::{Grid, Place};
use super::rotation::Rotation;
use super::slots::{self, Slots};
use super::table::Table;
use super::tile::{Keys, Tile};
use super::{SimdLevel, results};
use crate::backend::{Pending, Streaming, at_once};
use crate::spec::Request;
use crate::{CacheConfig, Output, Result};
use std::ops::Range;

pub struct Cache {
    level: SimdLevel,
    config: CacheConfig,
    rotation: Rotation,
    sequences: Vec<Slots>,
}

impl Cache {
    pub fn new(level: SimdLevel, config: &CacheConfig) -> Result<Self> {
        let mut sequences = crate::error::try_with_capacity("batch", config.batch)?;
        for _ in 0..config.batch {
            sequences.push(Slots::new(config)?);
        }
        Ok(Self { level, config: config.clone(), rotation: Rotation::new(config)?, sequences })
    }

    /// The chunk's keys and values as the cache stores them, so that results do not depend on
    /// where chunks end.
    fn stored(&self, call: &Call<'_>) -> Result<[Table; 2]> {
        let mut tables = slots::tables(&self.config, self.config.batch, call.problem.queries)?;
        let grid = Grid {
            rows_at_once: call.tiles_of(1).rows_at_once,
            ..call.chunks_of(self.config.kv_heads)
        };
        grid.run(&mut tables, |place, parts| {
            for (name, tensor) in [("k", &call.inputs.k), ("v", &call.inputs.v)] {
                let part = parts.get(name).expect("one of the tables");
                let mut features = vec![0.0; part.columns()];
                let view = call.view(tensor, place.batch).expect("checked");
                for (index, (head, row)) in place.each_row().enumerate() {
                    view.read(head, row, 0, &mut features);
                    if name == "k" {
                        let token = self.sequences[place.batch].tokens + row as u64;
                        self.rotation.rotate(&mut features, token, self.config.shrinking()[1]);
                    }
                    part.write(index, &features);
                }
            }
        });
        Ok(tables)
    }

    /// Keys are numbered in order from 0, without those that were evicted before the chunk.
    fn attend<'a>(
        &'a self,
        call: &'a Call<'a>,
        chunk: &'a [Table; 2],
        place: &Place,
    ) -> (Tile<'a>, Sums) {
        let (slots, kept) = (&self.sequences[place.batch], self.config.kept() as u64);
        let (before, arrivals) = (slots.tokens, call.query_length(place.batch) as u64);
        let evicted = slots.evicted(before);
        let keys = |tables: &'a [Table; 2], batch, tokens: Range<u64>, first: usize| {
            let (len, evicted) = (
                (tokens.end - tokens.start) as usize,
                if tokens.start < kept { 0 } else { evicted },
            );
            let [k, v] = tables.each_ref().map(|table| Some(table.view(batch, first..first + len)));
            let (head, start) =
                (place.heads.start / call.problem.group(), (tokens.start - evicted) as usize);
            Keys { k, v, head, held: start..start + len, evicted }
        };
        let cached =
            slots.held(0, before).map(|(tokens, slot)| keys(&slots.tables, 0, tokens, slot));
        let first_unkept = kept.clamp(before, before + arrivals);
        let own = [before..first_unkept, first_unkept..before + arrivals]
            .into_iter()
            .filter(|tokens| !tokens.is_empty());
        let own = own.map(|tokens| {
            keys(chunk, place.batch, tokens.clone(), (tokens.start - before) as usize)
        });
        let (first_keys, window): (Vec<_>, Vec<_>) =
            cached.chain(own).partition(|keys| keys.held.start < kept as usize);

        let mut sums = Sums::new(place.heads.len() * place.rows.len(), self.config.value_dim);
        let mut attend_to = |runs: Vec<Keys<'a>>, by_slot: bool| {
            let mut tile = Tile::new(call, place);
            for (index, row) in tile
                .rows
                .iter_mut()
                .enumerate()
                .filter(|(_, row)| row.sight.end > 0 && !runs.is_empty())
            {
                let token = before + row.query as u64;
                let (number, slot) = (token - evicted, token - slots.evicted(token + 1));
                // The cache's policy is the problem's mask, and this query is the last key so far.
                let band = call.problem.options.mask.band(0, [1, number as usize + 1]);
                let (position, angle) = if by_slot { (slot, slot) } else { (number, token) };
                row.sight =
                    Sight { window_start: band.start, end: band.end, position: position as i64 };
                self.rotation.rotate(tile.q.row_mut(index), angle, self.config.shrinking()[0]);
            }
            for keys in runs {
                tile.keys = keys;
                sums.merge(&attend(&tile, call.splits()), &tile);
            }
            tile
        };
        attend_to(first_keys, true);
        (attend_to(window, false), sums)
    }
}

impl Streaming for Cache {
    fn push(&mut self, request: &Request<'_>) -> Result<Pending<Output>> {
        let problem = self.config.for_shrunk(&request.problem);
        let call = Call::new(self.level.arithmetic(), request).with_problem(&problem);
        for (batch, slots) in self.sequences.iter_mut().enumerate() {
            slots.reserve(&self.config, call.query_length(batch))?;
        }
        let chunk = self.stored(&call)?;
        let mut tables = results::tables(call.problem, true, call.problem.stats())?;
        call.tiles().run(&mut tables, |place, parts| {
            let (tile, sums) = self.attend(&call, &chunk, place);
            results::write_rows(&sums, &sums.endings(&tile), parts);
        });
        for (batch, slots) in self.sequences.iter_mut().enumerate() {
            slots.append(&chunk, batch, call.query_length(batch));
        }
        at_once(self.level.output(tables))
    }

    fn reset(&mut self, sequence: usize) -> Result<()> {
        self.sequences[sequence].tokens = 0;
        Ok(())
    }
}

#[test]
fn an_argmax_past_i32_is_never_another_index() {
    crate::stream::tests::check_late_argmax(
        |config| Cache::new(super::Cpu::levels()[0], config).unwrap(),
        |cache, tokens| cache.sequences[0].tokens += tokens,
    );
}
