//! What `shaders/common/sequence.wgsl` takes.

use super::PackedInputs;
use crate::gpu::dispatch::{PackedList, PackedView, Pass, interface};

interface! {
    /// A segment's keys, and the lengths of the whole sequences.
    pub struct Sequence {
        params {
            keys: usize,
            first_key: usize,
            total_queries: usize,
            total_keys: usize,
            query_lengths: PackedList,
            key_lengths: PackedList,
            keys_after_padding: PackedView,
            /// Whether a query's position is its index plus `key_length - query_length`.
            bottom_right: bool,
            query_offset: i32,
        }
        constants {
            has_left_padding: bool,
        }
        shared {
            packed: PackedInputs,
        }
    }
}

impl Sequence {
    pub fn new(&Pass { call, block, ref keys, .. }: &Pass<'_>) -> Self {
        let (problem, padding) = (call.problem, call.findings.keys_after_padding);
        let query_offset = problem.options.mask.query_offset;
        Self {
            keys: keys.len(),
            first_key: keys.start,
            total_queries: problem.queries,
            total_keys: problem.keys,
            query_lengths: PackedList(call.packed.query_lengths),
            key_lengths: PackedList(call.packed.key_lengths),
            keys_after_padding: block.packed_rows(padding),
            bottom_right: query_offset.is_none(),
            query_offset: query_offset.unwrap_or(0) as i32,
            has_left_padding: padding.is_some(),
            packed: PackedInputs::new(call, block),
        }
    }

    /// A count of first keys, small enough for a shader to add the left padding to.
    pub fn first_keys(count: usize) -> usize {
        count.min(3 << 30)
    }
}
