//! What `shaders/common/sequence.wgsl` takes.

use super::PackedInputs;
use crate::gpu::dispatch::{PackedList, PackedView, Pass, interface};
use crate::spec::KeyPlaces;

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
            sequences: usize,
            query_starts: PackedList,
            key_starts: PackedList,
            /// The length of the token axis that `key_starts` divide.
            packed_keys: usize,
            /// Whether each sequence's pages are invalid.
            faults: PackedView,
            /// Whether a cache's step has no keys of its own.
            has_only_queries: bool,
        }
        constants {
            has_left_padding: bool,
            is_packed: bool,
            has_packed_keys: bool,
            is_paged: bool,
            is_cache: bool,
            has_heavy_keys: bool,
        }
        shared {
            packed: PackedInputs,
        }
    }
}

impl Sequence {
    pub fn new(pass @ &Pass { call, block, ref keys, .. }: &Pass<'_>) -> Self {
        let (problem, padding) = (call.problem, call.findings.keys_after_padding);
        let query_offset = problem.options.mask.query_offset;
        let key_starts = call.starts.and_then(|starts| starts.keys);
        let faults = call.pool.as_ref().and_then(|pool| pool.faults());
        Self {
            // A shard may have none of the packed keys.
            keys: if pass.pages.is_empty() { 0 } else { keys.len() },
            first_key: keys.start,
            total_queries: problem.queries,
            total_keys: problem.keys,
            query_lengths: PackedList(call.packed.query_lengths),
            key_lengths: PackedList(call.packed.key_lengths),
            keys_after_padding: block.packed_rows(padding),
            bottom_right: query_offset.is_none(),
            query_offset: query_offset.unwrap_or(0) as i32,
            sequences: problem.sequences(),
            query_starts: PackedList(call.starts.map(|starts| starts.queries)),
            key_starts: PackedList(key_starts),
            packed_keys: match problem.key_places {
                KeyPlaces::Packed { total, .. } => total,
                _ => 0,
            },
            faults: pass.of_sequences(faults),
            has_only_queries: call.cache.is_some_and(|slots| slots.has_only_queries),
            has_left_padding: padding.is_some(),
            is_packed: call.starts.is_some(),
            has_packed_keys: key_starts.is_some(),
            is_paged: faults.is_some(),
            is_cache: call.cache.is_some(),
            has_heavy_keys: call.cache.is_some_and(|slots| slots.heavy_keys.is_some()),
            packed: PackedInputs::new(call, block),
        }
    }

    /// A count of first keys, small enough for a shader to add the left padding to.
    pub fn first_keys(count: usize) -> usize {
        count.min(3 << 30)
    }
}
