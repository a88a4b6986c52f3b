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
            /// Whether earlier queries or pages have left sums to add to.
            accumulates: bool,
        }
        shared {
            table: StatisticsTable,
        }
    }
}

impl KeySums {
    /// `key_stats` is `[sequences, heads, keys, statistics]`, or has a batch of 1 for packed keys.
    pub fn new(pass: &Pass<'_>, normalisers: Operand, key_stats: Operand) -> Self {
        let (call, block) = (pass.call, pass.block);
        let of_heads = key_stats.heads(block.heads.clone());
        let key_stats = match call.starts {
            Some(starts) if starts.keys.is_some() => Output::of_heads(of_heads),
            Some(_) => Output::of_keys(of_heads.rows(pass.keys.clone())).in_every_batch(),
            None => Output::of_keys(of_heads.batch(block.batch.clone()).rows(pass.keys.clone())),
        };
        Self {
            normalisers: Input::of_rows(block.rows_of(normalisers)),
            key_stats,
            wanted: pass.call.problem.stats().per_key(),
            accumulates: block.queries.start > 0 || pass.pages.start > call.held_pages().start,
            table: StatisticsTable,
        }
    }
}
