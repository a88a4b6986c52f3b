//! What `shaders/common/pair_sums.wgsl` takes.

use crate::functions::{FloatRead, Leaf};
use crate::gpu::dispatch::{Block, Operand, Output, PackedView, interface};

/// They span every f32, and a thousand times the largest.
pub const SUM_DIGITS: usize = 9;

/// One way in which a shared tensor enters the logits.
#[derive(Clone, Copy, Debug)]
pub enum PairSource {
    /// With whether it has an element for each key.
    Bias(bool),
    Alibi,
    Read(FloatRead),
}

/// Where a pass adds the terms of one source.
#[derive(Clone, Copy, Debug)]
pub struct PairTarget {
    pub source: PairSource,
    pub sums: Operand,
    /// Not memory: it numbers the sums by batch, head, query and column, as the whole call is indexed.
    /// A column is a key or an element of a table, and counts from `first_column`.
    pub elements: Operand,
    pub first_column: usize,
}

impl PairTarget {
    pub fn leaf(target: Option<Self>) -> Option<Leaf> {
        match target.map(|target| target.source) {
            None => Some(Leaf::Score),
            Some(PairSource::Read(read)) => Some(Leaf::Read(read)),
            Some(_) => None,
        }
    }
}

interface! {
    /// With a target, a backward kernel writes none of its own gradients.
    pub struct PairSums {
        bindings {
            pair_sums: Option<Output>,
        }
        shared {
            terms: Option<Terms>,
        }
    }
}

interface! {
    pub struct Terms {
        params {
            elements: PackedView,
            first_column: usize,
            columns: usize,
            follows_keys: bool,
        }
        constants {
            sum_digits: usize,
            sums_alibi: bool,
            sums_table: bool,
        }
    }
}

impl PairSums {
    pub fn new(block: &Block, target: Option<PairTarget>) -> Self {
        let terms = target.map(|PairTarget { source, elements, first_column, .. }| Terms {
            elements: block.packed_rows(Some(elements)),
            first_column,
            columns: elements.shape[3],
            follows_keys: matches!(source, PairSource::Bias(true)),
            sum_digits: SUM_DIGITS,
            sums_alibi: matches!(source, PairSource::Alibi),
            sums_table: matches!(source, PairSource::Read(_)),
        });
        Self { pair_sums: target.map(|target| Output::of_heads(target.sums).atomic()), terms }
    }
}
