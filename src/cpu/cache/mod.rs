//! The streaming cache. A chunk attends to what the cache holds and to itself, and is then appended.
//!
//! Each key is rotated once, by its place in the stream. The window's keys keep their distances to
//! a query, so that equals rotating by slot; for the kept keys the query is rotated by its slot.

mod rotation;
mod slots;

use crate::backend::{Pending, Streaming, at_once};
use crate::cpu::attention::{TileState, attend, results};
use crate::cpu::memory::Table;
use crate::cpu::simd::SimdLevel;
use crate::cpu::tiling::{Band, Call, Grid, Keys, Region, Tile};
use crate::error::{Result, try_with_capacity};
use crate::spec::{CacheConfig, Output, Request};
use rotation::Rotation;
use slots::Slots;
use std::ops::Range;

pub struct Cache {
    level: SimdLevel,
    config: CacheConfig,
    rotation: Rotation,
    sequences: Vec<Slots>,
}

impl Cache {
    pub fn new(level: SimdLevel, config: &CacheConfig) -> Result<Self> {
        let mut sequences = try_with_capacity("batch", config.batch)?;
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
        grid.run(&mut tables, |region, parts| {
            for (name, tensor) in [("k", &call.inputs.k), ("v", &call.inputs.v)] {
                let part = parts.get(name).expect("one of the tables");
                let mut features = vec![0.0; part.columns()];
                let view = call.view(tensor, region.batch).expect("checked");
                for (index, (head, row)) in region.each_row().enumerate() {
                    view.read(head, row, 0, &mut features);
                    if name == "k" {
                        let token = self.sequences[region.batch].tokens + row as u64;
                        self.rotation.rotate(&mut features, token, self.config.key_shrinking());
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
        region: &Region,
    ) -> (Tile<'a>, TileState) {
        let (slots, kept) = (&self.sequences[region.batch], self.config.kept() as u64);
        let (before, arrivals) = (slots.tokens, call.query_length(region.batch) as u64);
        let evicted = slots.evicted(before);
        let keys = |tables: &'a [Table; 2], batch, tokens: Range<u64>, first: usize| {
            let (len, evicted) = (
                (tokens.end - tokens.start) as usize,
                if tokens.start < kept { 0 } else { evicted },
            );
            let [k, v] = tables.each_ref().map(|table| Some(table.view(batch, first..first + len)));
            let (head, start) =
                (region.heads.start / call.problem.group(), (tokens.start - evicted) as usize);
            Keys { k, v, head, held: start..start + len, evicted }
        };
        let cached =
            slots.held(0, before).map(|(tokens, slot)| keys(&slots.tables, 0, tokens, slot));
        let first_unkept = kept.clamp(before, before + arrivals);
        let own = [before..first_unkept, first_unkept..before + arrivals]
            .into_iter()
            .filter(|tokens| !tokens.is_empty());
        let own = own.map(|tokens| {
            keys(chunk, region.batch, tokens.clone(), (tokens.start - before) as usize)
        });
        let (first_keys, window): (Vec<_>, Vec<_>) =
            cached.chain(own).partition(|keys| keys.held.start < kept as usize);

        let mut tile_state =
            TileState::new(region.heads.len() * region.rows.len(), self.config.value_dim);
        let mut attend_to = |runs: Vec<Keys<'a>>, by_slot: bool| {
            let mut tile = Tile::new(call, region);
            for (index, row) in tile
                .rows
                .iter_mut()
                .enumerate()
                .filter(|(_, row)| row.band.end > 0 && !runs.is_empty())
            {
                let token = before + row.query as u64;
                let (number, slot) = (token - evicted, token - slots.evicted(token + 1));
                // The cache's policy is the problem's mask, and this query is the last key so far.
                let band = call.problem.options.mask.band(0, [1, number as usize + 1]);
                let (position, angle) = if by_slot { (slot, slot) } else { (number, token) };
                (row.band, row.position) = (Band::new(band, position as i64), token as i64);
                self.rotation.rotate(
                    tile.q.row_mut(index),
                    angle,
                    self.config.query_shrinking(call.problem.dtype),
                );
            }
            for keys in runs {
                tile.keys = keys;
                tile_state.merge(&attend(&tile, call.splits()), &tile);
            }
            tile
        };
        attend_to(first_keys, true);
        (attend_to(window, false), tile_state)
    }
}

impl Streaming for Cache {
    fn push(&mut self, request: &Request<'_>, _: &crate::spec::Step) -> Result<Pending<Output>> {
        let problem = self.config.for_stored(&request.problem);
        let call = Call::new(self.level.arithmetic(), request).with_problem(&problem);
        for (batch, slots) in self.sequences.iter_mut().enumerate() {
            slots.reserve(&self.config, call.query_length(batch))?;
        }
        let chunk = self.stored(&call)?;
        let mut tables = results::tables(call.problem, true, call.problem.stats())?;
        call.tiles().run(&mut tables, |region, parts| {
            let (tile, tile_state) = self.attend(&call, &chunk, region);
            results::write_rows(&tile_state, &tile_state.finish(&tile), parts);
        });
        for (batch, slots) in self.sequences.iter_mut().enumerate() {
            slots.append(&chunk, batch, call.query_length(batch));
        }
        at_once(results::output(self.level, tables))
    }

    fn fork(&mut self, _: usize, _: usize) -> Result<()> {
        todo!()
    }
    fn truncate(&mut self, _: usize, _: u64) -> Result<()> {
        todo!()
    }
    fn save(&mut self, _: usize) -> Result<Pending<crate::SavedSequence>> {
        todo!()
    }
    fn resume(&mut self, _: usize, _: &crate::SavedSequence) -> Result<()> {
        todo!()
    }
    fn bytes(&self) -> u64 {
        todo!()
    }
}
