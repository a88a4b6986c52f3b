//! What `shaders/common/results.wgsl` takes.

use super::{RowState, ValueSize};
use crate::gpu::dispatch::{Block, Call, Operand, Output, choices, interface};
use crate::spec::{DType, Operation, Stats};

choices! {
    /// What a kernel leaves in `row_results`.
    pub enum Mode {
        /// The statistics. The values go to `out`.
        Final,
        /// A record for each row and split, with the values in it.
        Record,
        /// A record with no values, for a row that has one split. Its values go to `out`.
        Finished,
        /// Nothing: the softmax reads each row's merged record there, and writes the weights.
        Weights,
        /// Each row's largest logit, and the weight of that key.
        Normaliser,
    }
}

/// A mode other than the final one, and the block's rows of the tensor that it uses.
pub type Destination = (Mode, Operand);

interface! {
    /// Where a forward kernel's results go.
    pub struct RowResults {
        bindings {
            out: Option<Output>,
            row_results: Output,
        }
        params {
            mode: Mode,
            wanted: Stats,
            /// These two are for given weights. See `Problem::weight_sum_slack`.
            weight_sum_slack: f32,
            row_length: usize,
        }
        constants {
            given_weights: bool,
            /// The per-row statistics that are not weighted sums.
            other_statistics: Stats,
        }
        shared {
            state: RowState,
            values: ValueSize,
        }
    }
}

impl RowResults {
    /// The call's own results, unless `instead` names another destination.
    pub fn new(call: &Call<'_>, block: &Block, instead: Option<Destination>) -> Self {
        let problem = call.problem;
        // Both are bound even when they are not written, so that one pipeline serves every mode.
        let rows_of = |tensor: Option<Operand>, dtype, columns| {
            tensor.map_or(Operand::absent(dtype, columns), |tensor| block.rows_of(tensor))
        };
        let out = || Output::of_rows(rows_of(call.out, problem.dtype, call.value_dim)).in_quads();
        let (mode, results) = instead.unwrap_or((Mode::Final, rows_of(call.stats, DType::F32, 0)));

        let given_weights = problem.operation == Operation::RowEntropy;
        let mut state = RowState::tracking(call.wanted, call.top_keys());
        // `entropy.wgsl` has a use of its own for it.
        state.tracks_argmax |= given_weights;
        Self {
            out: (call.value_dim > 0).then(out),
            row_results: Output::of_rows(results),
            mode,
            wanted: call.wanted,
            weight_sum_slack: problem.weight_sum_slack(),
            row_length: problem.keys,
            given_weights,
            other_statistics: Stats::all().per_row() - Stats::all().weighted_sums(),
            state,
            values: ValueSize::new(call.value_dim),
        }
    }
}
