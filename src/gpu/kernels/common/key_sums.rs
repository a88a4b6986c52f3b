//! What `shaders/common/key_sums.wgsl` takes.

use super::StatisticsTable;
use crate::gpu::dispatch::{Input, Operand, Output, Pass, interface};
use crate::spec::Stats;

interface! {
    /// Where the per-key statistics go, and what the forward pass left for them.
    pub struct KeySums {
        bindings {
            normalisers: Input,
            key_stats: Output,
        }
        params {
            wanted: Stats,
            /// Whether earlier queries have left sums to add to.
            accumulates: bool,
        }
        shared {
            table: StatisticsTable,
        }
    }
}

impl KeySums {
    /// `key_stats` is `[batch, heads, keys, statistics]`.
    pub fn new(pass: &Pass<'_>, normalisers: Operand, key_stats: Operand) -> Self {
        let (block, columns) = (pass.block, 0..key_stats.shape[3]);
        let own = [block.batch.clone(), block.heads.clone(), pass.keys.clone(), columns];
        Self {
            normalisers: Input::of_rows(block.rows_of(normalisers)),
            key_stats: Output::of_keys(key_stats.part(own)),
            wanted: pass.call.problem.stats().per_key(),
            accumulates: block.queries.start > 0,
            table: StatisticsTable,
        }
    }
}
