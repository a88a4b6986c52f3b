//! Where a call's sequences and keys lie, when they are not simply along the batch axis.

use super::Operand;
use std::ops::Range;

/// The lists of packed sequences' starts, in the packed inputs, as `shaders/common/packing.wgsl`
/// describes them.
#[derive(Clone, Copy)]
pub struct Starts {
    pub queries: Operand,
    pub keys: Option<Operand>,
}

impl Starts {
    /// Of one list.
    pub fn shape(sequences: usize) -> [usize; 4] {
        [1, 1, 1, sequences + 3]
    }
}

/// `k`, `v` and their scales have pages along their first axis, and a page's slots along their
/// third. Packed keys are pages of one slot.
#[derive(Clone)]
pub struct Pool {
    /// In the packed inputs: each sequence's pages, and then whether it is faulty.
    pub table: Option<Operand>,
    /// The key that a row of the table starts at.
    pub first_key: usize,
    pub page_size: usize,
    /// How many pages there are, and which of them the tensors have.
    pub pages: usize,
    pub held_pages: Range<usize>,
}

impl Pool {
    /// It has a spare row, for the padding after packed sequences.
    pub fn table_shape(sequences: usize, width: usize) -> [usize; 4] {
        [sequences + 1, 1, 1, width + 1]
    }

    pub fn faults(&self) -> Option<Operand> {
        self.table.map(|table| table.columns(table.shape[3] - 1..table.shape[3]))
    }
}

/// What multiplies quantised keys and values. Each has a column for every 32 features.
#[derive(Clone, Copy, Default)]
pub struct Scales {
    pub k: Option<Operand>,
    pub v: Option<Operand>,
    /// Whether each byte holds two numbers, and each scale a least value too.
    pub are_of_nibbles: bool,
}

/// What tells the kernels of a cache's step which token each key is.
#[derive(Clone, Copy)]
pub struct CacheSlots {
    /// A `CacheStep` for each sequence, in the packed inputs.
    pub steps: Operand,
    /// There too, under `keep_heavy`: two words for each heavy key of each KV head.
    pub heavy_keys: Option<Operand>,
    pub kept: usize,
    pub fixed: usize,
    /// The slot of a query once the window is full.
    pub last: usize,
    pub has_only_queries: bool,
}

impl CacheSlots {
    pub const STEP_WORDS: usize = 8;
}
