//! Launches `shaders/attention/merge.wgsl`.

use crate::gpu::dispatch::{Block, Call, Dispatch, Grid, Input, Operand, interface};
use crate::gpu::kernels::common::{
    Destination, MergeLanes, Mode, PackedInputs, RowResults, SoftmaxOptions,
};
use crate::gpu::shader::source;

const THREADS: usize = 64;

interface! {
    struct Merge {
        bindings {
            records: Input,
        }
        params {
            /// How many records a row has, and the length of each.
            splits: usize,
            record_words: usize,
            lanes: usize,
        }
        shared {
            packed: PackedInputs,
            options: SoftmaxOptions,
            merging: MergeLanes,
            results: RowResults,
        }
    }
}

/// Merges the block's `records` into the call's results, or into what `instead` names.
pub fn dispatch(
    call: &Call<'_>,
    block: &Block,
    records: Operand,
    instead: Option<Destination>,
) -> Dispatch {
    // A normaliser needs none of the values, so the shader is the one that has none.
    let is_normaliser = matches!(instead, Some((Mode::Normaliser, _)));
    let words = call.record_words();
    of_records(
        &if is_normaliser { call.without_results() } else { call.clone() },
        block,
        (records, words),
        instead,
    )
}

/// Turns the block's [finished](Mode::Finished) records into the call's statistics.
pub fn statistics(call: &Call<'_>, block: &Block, records: Operand) -> Dispatch {
    let without_values = Call { out: None, value_dim: 0, ..call.clone() };
    of_records(&without_values, block, (records, call.record_words()), None)
}

fn of_records(
    call: &Call<'_>,
    block: &Block,
    (records, record_words): (Operand, usize),
    instead: Option<Destination>,
) -> Dispatch {
    let splits = records.shape[3] / record_words;
    // Enough that each reads about four records.
    let lanes = splits.div_ceil(4).next_power_of_two().min(THREADS);
    let kernel = Merge {
        records: Input::of_rows(records),
        splits,
        record_words,
        lanes,
        packed: PackedInputs::new(call, block),
        options: SoftmaxOptions::new(call, block),
        merging: MergeLanes::WITHOUT_SUBGROUPS,
        // `merge_top` has the top keys.
        results: RowResults::new(&Call { top: None, ..call.clone() }, block, instead),
    };
    let quads = block.rows() * call.value_dim.div_ceil(4).max(1);
    let grid = Grid { threads: THREADS, groups: quads.div_ceil(THREADS / lanes) as u64 };
    Dispatch::new(source!("attention/merge"), grid, &kernel)
}
