//! Launches `shaders/backward/backward_softmax.wgsl`.

use crate::gpu::dispatch::{Block, Call, Dispatch, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{Lanes, Logits, SavedRow};
use crate::gpu::shader::source;

/// It takes four keys a turn, and goes through the row twice.
pub const MOST_KEYS: u64 = 2 * Lanes::MOST_TERMS;

interface! {
    struct BackwardSoftmax {
        bindings {
            scores: Input,
            d_weights: Option<Input>,
            d_scores: Output,
        }
        shared {
            saved: SavedRow,
            logits: Logits,
            lanes: Lanes,
        }
    }
}

pub fn dispatch(
    call: &Call<'_>,
    block: &Block,
    saved: SavedRow,
    d_weights: Option<Operand>,
    d_scores: Operand,
) -> Dispatch {
    // A row's sum needs all its keys, so no tensor can be cut along them.
    let whole_rows = |tensor| Input::of_rows(block.rows_of(tensor));
    let mut logits = Logits::new(&call.pass(block, &(0..call.problem.keys), 1));
    logits.visibility.mask = call.mask.map(whole_rows);
    logits.visibility.bias = call.bias.map(whole_rows);
    let kernel = BackwardSoftmax {
        scores: whole_rows(call.scores.expect("a softmax is given scores")),
        d_weights: d_weights.map(whole_rows),
        d_scores: Output::of_rows(block.rows_of(d_scores)),
        saved,
        logits,
        lanes: Lanes::sharing(call.problem.keys),
    };
    Dispatch::new(source!("backward/backward_softmax"), kernel.lanes.grid(block.rows()), &kernel)
}
