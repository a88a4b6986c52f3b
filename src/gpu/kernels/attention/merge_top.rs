//! Launches `shaders/attention/merge_top.wgsl`.

use crate::gpu::dispatch::{
    Block, Call, Dispatch, Grid, Input, Operand, Output, choices, interface,
};
use crate::gpu::kernels::common::{MergeLanes, PackedInputs, RowState, SoftmaxOptions};
use crate::gpu::shader::source;
use crate::spec::Stats;

const THREADS: usize = 64;

choices! {
    /// What it writes.
    pub enum Listing {
        /// The logits and then the tokens, as a record has them.
        Record,
        Keys,
        Weights,
    }
}

interface! {
    struct MergeTop {
        bindings {
            records: Input,
            listed: Output,
        }
        params {
            listing: Listing,
            /// How many records a row has, and the length of each.
            splits: usize,
            record_words: usize,
            lanes: usize,
        }
        shared {
            packed: PackedInputs,
            options: SoftmaxOptions,
            merging: MergeLanes,
            state: RowState,
        }
    }
}

/// Merges the top keys of the block's `records` into the call's results, or into the record `instead`.
/// There are none if the call lists no keys.
pub fn dispatches(
    call: &Call<'_>,
    block: &Block,
    records: Operand,
    instead: Option<Operand>,
) -> Vec<Dispatch> {
    let Some([keys, weights]) = call.top else { return Vec::new() };
    let record_words = call.record_words();
    let splits = records.shape[3] / record_words;
    // Enough that each reads about four records.
    let lanes = splits.div_ceil(4).next_power_of_two().min(THREADS);
    let dispatch = |listing, listed| {
        let kernel = MergeTop {
            records: Input::of_rows(records),
            listed: Output::of_rows(listed),
            listing,
            splits,
            record_words,
            lanes,
            packed: PackedInputs::new(call, block),
            options: SoftmaxOptions::new(call, block),
            merging: MergeLanes::WITHOUT_SUBGROUPS,
            state: RowState::tracking(Stats::empty(), call.top_keys()),
        };
        let grid = Grid { threads: THREADS, groups: block.rows().div_ceil(THREADS / lanes) as u64 };
        Dispatch::new(source!("attention/merge_top"), grid, &kernel)
    };
    match instead {
        Some(record) => {
            let own = record.columns(record_words - 2 * call.top_keys()..record_words);
            vec![dispatch(Listing::Record, own)]
        }
        None => vec![
            dispatch(Listing::Keys, block.rows_of(keys)),
            dispatch(Listing::Weights, block.rows_of(weights)),
        ],
    }
}
