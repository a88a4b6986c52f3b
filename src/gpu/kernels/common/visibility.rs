//! What `shaders/common/visibility.wgsl` takes.

use super::functions::MaskTiles;
use super::{Functions, KeyStorage, KeyTokens, Sequence};
use crate::gpu::dispatch::{Input, PackedView, Pass, interface};

interface! {
    /// The rules that hide keys.
    pub struct Visibility {
        bindings {
            mask: Option<Input>,
            bias: Option<Input>,
        }
        params {
            /// From a query's aligned index to the start of its window.
            behind: i32,
            /// From there to the end of its keys.
            ahead: i32,
            keep_first: usize,
            bias_cutoffs: PackedView,
            /// In a cache, how many of the last tokens each has a column for.
            mask_columns: usize,
            bias_columns: usize,
        }
        constants {
            has_mask_tiles: bool,
            /// Whether anything but position may hide a whole tile.
            may_hide_tiles: bool,
        }
        shared {
            functions: Functions,
            tiles: Option<MaskTiles>,
            sequence: Sequence,
            storage: KeyStorage,
            tokens: Option<KeyTokens>,
        }
    }
}

impl Visibility {
    pub fn new(pass: &Pass<'_>) -> Self {
        let (call, rule) = (pass.call, &pass.call.problem.options.mask);
        // Any further is the same, and could overflow a shader's `i32`.
        let (queries, keys) = (call.problem.queries as i128, call.problem.keys as i128);
        let (lowest, highest) =
            if rule.query_offset.is_some() { (-queries, keys) } else { (-keys, queries) };
        let offset = i128::from(rule.query_offset.unwrap_or(0));
        let limited = |distance: i128| (offset + distance).clamp(lowest, highest) as i32;

        let of_pairs = |tensor| match call.cache {
            Some(_) => Input::of_rows(pass.block.rows_of(tensor)),
            None => Input::of_pairs(pass.pairs_of(tensor)),
        };
        let (functions, storage) = (Functions::new(call), KeyStorage::new(pass));
        Self {
            mask: call.mask.map(of_pairs),
            bias: call.bias.map(of_pairs),
            behind: limited(rule.reach().start),
            ahead: limited(rule.reach().end),
            keep_first: Sequence::first_keys(rule.keep_first),
            bias_cutoffs: pass.block.packed_rows(call.findings.bias_cutoffs),
            mask_columns: call.mask.map_or(0, |mask| mask.shape[3]),
            bias_columns: call.bias.map_or(0, |bias| bias.shape[3]),
            sequence: Sequence::new(pass),
            has_mask_tiles: call.mask_tiles.is_some(),
            may_hide_tiles: call.mask.or(call.bias).is_some()
                || functions.has_mask_function
                || storage.pool_in_parts,
            functions,
            tiles: MaskTiles::new(pass),
            storage,
            tokens: KeyTokens::new(pass),
        }
    }
}
