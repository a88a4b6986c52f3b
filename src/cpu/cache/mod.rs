//! The cache: a pool of pages, and a table of which ones each sequence has.

mod append;
mod heavy;
mod newcomers;
mod per_key;
mod pool;
mod rotation;
mod sharing;
mod step;
mod tiles;

use crate::backend::{Pending, Streaming, at_once};
use crate::cpu::attention::results;
use crate::cpu::simd::SimdLevel;
use crate::error::{Result, try_with_capacity};
use crate::paging::{Change, PageTable, SavedSequence};
use crate::spec::{CacheConfig, Output, Request, Step};
use ndarray::{Array3, s};
use pool::{Pool, Slot};
use rotation::Rotation;

pub struct Cache {
    level: SimdLevel,
    config: CacheConfig,
    rotation: Rotation,
    table: PageTable,
    pool: Pool,
}

impl Cache {
    pub fn new(level: SimdLevel, config: &CacheConfig) -> Result<Self> {
        let (rotation, table) = (Rotation::new(config)?, PageTable::new(config)?);
        Ok(Self { level, config: config.clone(), rotation, table, pool: Pool::new(config) })
    }

    /// The table numbers its pages from 0, and takes a new one only when none is free.
    fn reserve_for(&mut self, change: &Change) -> Result<()> {
        self.pool.reserve(self.table.peak(change))
    }

    /// Keys count through those that the sequence holds, and on through a part's.
    fn slot_of(&self, sequence: usize, key: usize) -> Slot {
        let number = self.table.extent(sequence).slot_of_held(&self.config, key);
        self.pool.slot(self.table.pages_of(sequence), number)
    }

    /// `side` is 0 for the keys and 1 for the values.
    fn saved_rows(&self, sequence: usize, side: usize) -> Result<Array3<u32>> {
        let (heads, held) = (self.config.kv_heads, self.table.extent(sequence).held());
        let words = self.pool.format.words[side];
        let mut rows = try_with_capacity("the saved sequence", heads * held * words)?;
        for head in 0..heads {
            for key in 0..held {
                rows.extend_from_slice(self.pool.rows(head, self.slot_of(sequence, key))[side]);
            }
        }
        Ok(Array3::from_shape_vec((heads, held, words), rows).expect("sized from the shape"))
    }
}

impl Streaming for Cache {
    fn push(&mut self, request: &Request<'_>, step: &Step) -> Result<Pending<Output>> {
        at_once(results::output(self.level, self.step(request, step)?))
    }

    fn fork(&mut self, from: usize, to: usize) -> Result<()> {
        self.reserve_for(&Change::Fork { from, to })?;
        self.table.fork(from, to).iter().for_each(|copy| self.pool.copy_page(copy));
        Ok(())
    }

    fn truncate(&mut self, sequence: usize, tokens: u64) -> Result<()> {
        self.table.apply(&Change::Truncate { sequence, tokens });
        Ok(())
    }

    fn save(&mut self, sequence: usize) -> Result<Pending<SavedSequence>> {
        let rows = [self.saved_rows(sequence, 0)?, self.saved_rows(sequence, 1)?];
        let (config, extent) = (self.config.clone(), self.table.extent(sequence));
        at_once(SavedSequence { config, extent, rows })
    }

    fn resume(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()> {
        let change = Change::Resume { sequence, extent: saved.extent };
        self.reserve_for(&change)?;
        self.table.apply(&change);
        for head in 0..self.config.kv_heads {
            for key in 0..saved.extent.held() {
                let rows = self.pool.rows_mut(head, self.slot_of(sequence, key));
                for (to, from) in rows.into_iter().zip(&saved.rows) {
                    from.slice(s![head, key, ..]).assign_to(to);
                }
            }
        }
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.pool.bytes()
    }
}
