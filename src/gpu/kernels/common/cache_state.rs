//! What `shaders/common/cache_state.wgsl` takes, and where the parts of a cache's state lie.

use crate::gpu::dispatch::{Block, Operand, Output, interface};
use crate::paging::Extent;
use crate::spec::CacheConfig;
use std::ops::Range;

/// Those of `Held`.
const SEQUENCE_WORDS: usize = 6;
/// The allocator's two counts.
const HEADER_WORDS: usize = 2;

/// The state is one list of words. All zeros but for the frequencies is an empty cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateLayout {
    /// Of rotated features. Each has a frequency of two words.
    pub pairs: usize,
    pub batch: usize,
    pub pool_pages: usize,
    pub table_width: usize,
}

impl StateLayout {
    pub const FREQUENCIES_AT: usize = HEADER_WORDS;

    /// The words of these sequences.
    pub fn sequences(&self, sequences: Range<usize>) -> Range<usize> {
        let at = |sequence| Self::FREQUENCIES_AT + 2 * self.pairs + SEQUENCE_WORDS * sequence;
        at(sequences.start)..at(sequences.end)
    }

    /// Where a step leaves each sequence's query length, for the host to read.
    pub fn lengths_at(&self) -> usize {
        self.sequences(0..self.batch).end
    }

    /// Where each page has its count of owners.
    pub fn owners_at(&self) -> usize {
        self.lengths_at() + self.batch
    }

    /// Where the stack of free pages starts.
    pub fn free_at(&self) -> usize {
        self.owners_at() + self.pool_pages
    }

    pub fn tables_at(&self) -> usize {
        self.free_at() + self.pool_pages
    }

    pub fn words(&self) -> usize {
        self.tables_at().saturating_add(self.batch.saturating_mul(self.table_width))
    }

    /// From a sequence's words, its extent, or None if it is faulty.
    pub fn extent(words: &[u32]) -> Option<Extent> {
        let held: [u32; SEQUENCE_WORDS] = words.try_into().ok()?;
        let [slots, evicted_slots, low, high, _, is_faulty] = held.map(u64::from);
        let dropped = low | high << 32;
        let [tokens, evicted] = [slots, evicted_slots].map(|count| dropped.saturating_add(count));
        (is_faulty == 0 && evicted <= tokens).then_some(Extent { tokens, evicted })
    }
}

/// A cache's memory, as words.
#[derive(Clone, Copy)]
pub struct CacheMemory<'a> {
    pub config: &'a CacheConfig,
    pub layout: StateLayout,
    pub state: Operand,
    /// The rows of keys and of values: `[1, kv_heads, slots, words]`.
    pub pools: [Operand; 2],
}

impl CacheMemory<'_> {
    /// The pools of the block's KV heads.
    pub fn pools_of(&self, block: &Block) -> [Output; 2] {
        self.pools.map(|pool| Output::of_whole_pool(pool.heads(block.kv_heads())))
    }
}

interface! {
    /// The sizes of a cache's books. A kernel binds them itself, as `state`.
    pub struct CacheState {
        params {
            state_words: usize,
            frequencies_at: usize,
            sequences_at: usize,
            lengths_at: usize,
            owners_at: usize,
            free_at: usize,
            tables_at: usize,
            pool_pages: usize,
            table_width: usize,
            page_size: usize,
            kept_slots: usize,
            fixed_slots: usize,
            fixed_pages: usize,
        }
        constants {
            sequence_words: usize,
            /// Whether it is bound as atomics.
            changes_state: bool,
        }
    }
}

impl CacheState {
    pub fn new(CacheMemory { config, layout, .. }: &CacheMemory<'_>, changes_state: bool) -> Self {
        Self {
            state_words: layout.words(),
            frequencies_at: StateLayout::FREQUENCIES_AT,
            sequences_at: layout.sequences(0..0).start,
            lengths_at: layout.lengths_at(),
            owners_at: layout.owners_at(),
            free_at: layout.free_at(),
            tables_at: layout.tables_at(),
            pool_pages: layout.pool_pages,
            table_width: layout.table_width,
            page_size: config.page_size,
            kept_slots: config.kept(),
            fixed_slots: config.fixed_slots(),
            fixed_pages: config.fixed_pages(),
            sequence_words: SEQUENCE_WORDS,
            changes_state,
        }
    }
}
