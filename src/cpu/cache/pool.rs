//! The memory of a cache's pages. In a page, each head has its keys' rows and then its values'.

use crate::cpu::memory::{KeyMap, KeyStore, Run, prefer_huge_pages};
use crate::cpu::simd::{Encoding, RowForm, Scales, StoredRows, StoredRun};
use crate::error::{Error, Result};
use crate::paging::{PageCopy, RowFormat};
use crate::spec::{CacheConfig, CacheType};
use bytemuck::cast_slice;
use std::ops::Range;

pub struct Pool {
    pub format: RowFormat,
    heads: usize,
    page_size: usize,
    /// The pages that one change was the first to need lie together, and never move.
    slabs: Vec<Vec<u32>>,
    /// Each page's slab, and its first word there.
    pages: Vec<(usize, usize)>,
}

/// Where one token lies.
#[derive(Clone, Copy)]
pub struct Slot {
    pub page: usize,
    pub index: usize,
}

impl Pool {
    pub fn new(config: &CacheConfig) -> Self {
        let (format, heads, page_size) =
            (RowFormat::new(config), config.kv_heads, config.page_size);
        Self { format, heads, page_size, slabs: Vec::new(), pages: Vec::new() }
    }

    pub fn bytes(&self) -> u64 {
        self.slabs.iter().map(|slab| size_of_val(&slab[..]) as u64).sum()
    }

    /// Makes sure that it has so many pages.
    pub fn reserve(&mut self, pages: usize) -> Result<()> {
        let added @ 1.. = pages.saturating_sub(self.pages.len()) else { return Ok(()) };
        let page_words = self.head_words().saturating_mul(self.heads);
        let words = page_words.saturating_mul(added);
        let no_room = || Error::no_room_for("the cache", words);
        let mut slab = bytemuck::try_zeroed_vec(words).map_err(|()| no_room())?;
        self.pages.try_reserve(added).and(self.slabs.try_reserve(1)).map_err(|_| no_room())?;
        prefer_huge_pages(&mut slab);
        self.pages.extend((0..added).map(|page| (self.slabs.len(), page * page_words)));
        self.slabs.push(slab);
        Ok(())
    }

    /// That with this number, in a sequence that has these pages.
    pub fn slot(&self, pages: &[u32], number: usize) -> Slot {
        Slot { page: pages[number / self.page_size] as usize, index: number % self.page_size }
    }

    /// A token's key row and value row.
    pub fn rows(&self, head: usize, Slot { page, index }: Slot) -> [&[u32]; 2] {
        self.runs(head, &Run { page, slots: index..index + 1 })
    }

    pub fn rows_mut(&mut self, head: usize, Slot { page, index }: Slot) -> [&mut [u32]; 2] {
        let (slab, words) = self.words_of(head, &Run { page, slots: index..index + 1 });
        self.slabs[slab].get_disjoint_mut(words).expect("keys and values lie apart")
    }

    pub fn write(&mut self, head: usize, slot: Slot, rows: [&[u32]; 2]) {
        let places = self.rows_mut(head, slot).into_iter();
        places.zip(rows).for_each(|(to, from)| to.copy_from_slice(from));
    }

    pub fn copy_page(&mut self, copy: &PageCopy) {
        let [from, to] = [copy.from, copy.to].map(|page| Slot { page: page as usize, index: 0 });
        (0..self.heads).for_each(|head| self.copy(head, from, to, copy.slots));
    }

    /// Copies one head's rows of so many tokens.
    pub fn copy(&mut self, head: usize, from: Slot, to: Slot, tokens: usize) {
        let [(from_slab, from), (to_slab, to)] = [from, to].map(|Slot { page, index }| {
            self.words_of(head, &Run { page, slots: index..index + tokens })
        });
        for (from, to) in from.into_iter().zip(to) {
            match self.slabs.get_disjoint_mut([from_slab, to_slab]) {
                Ok([source, target]) => target[to].copy_from_slice(&source[from]),
                Err(_) => self.slabs[to_slab].copy_within(from, to.start),
            }
        }
    }

    /// Its keys and its values, for the tile loop.
    pub fn stores(&self) -> [Store<'_>; 2] {
        [0, 1].map(|side| Store { pool: self, side })
    }

    fn head_words(&self) -> usize {
        self.page_size * (self.format.words[0] + self.format.words[1])
    }

    fn runs(&self, head: usize, run: &Run) -> [&[u32]; 2] {
        let (slab, [keys, values]) = self.words_of(head, run);
        [&self.slabs[slab][keys], &self.slabs[slab][values]]
    }

    /// The slab, and in it the words of the keys and of the values.
    fn words_of(&self, head: usize, Run { page, slots }: &Run) -> (usize, [Range<usize>; 2]) {
        let ((slab, first), [key_words, value_words]) = (self.pages[*page], self.format.words);
        let keys = first + head * self.head_words();
        let rows = |first, words| first + slots.start * words..first + slots.end * words;
        (slab, [rows(keys, key_words), rows(keys + self.page_size * key_words, value_words)])
    }
}

pub struct Store<'a> {
    pool: &'a Pool,
    /// 0 for the keys and 1 for the values, as in the pairs of a [`RowFormat`].
    side: usize,
}

impl KeyStore for Store<'_> {
    fn find(
        &self,
        head: usize,
        map: &KeyMap<'_>,
        keys: &Range<usize>,
        visit: &mut dyn FnMut(&mut StoredRows<'_>),
    ) {
        let (format, side) = (&self.pool.format, self.side);
        let (encoding, halves_per_block) = match format.cache_type {
            CacheType::F32 => (Encoding::F32, 0),
            CacheType::F16 => (Encoding::F16, 0),
            CacheType::BF16 => (Encoding::BF16, 0),
            CacheType::Q8 => (Encoding::I8, 1),
            CacheType::Q4 => (Encoding::Nibble, 2),
        };
        let first_scale = 2 * format.number_words[0] + side * halves_per_block * format.blocks[0];
        let runs = Vec::from_iter(map.runs(keys).map(|run| {
            let rows = self.pool.runs(head, &run);
            StoredRun {
                numbers: cast_slice(rows[side]),
                scales: &cast_slice(rows[0])[first_scale..],
            }
        }));
        let form = RowForm {
            encoding,
            features: format.features[side],
            bytes: size_of::<u32>() * format.words[side],
            scales: Scales::InRuns { stride: 2 * format.words[0] },
        };
        visit(&mut StoredRows::new(form, &runs));
    }
}
