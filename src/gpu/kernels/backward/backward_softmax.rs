//! Launches `shaders/backward/backward_softmax.wgsl`.

use crate::gpu::dispatch::{Block, Call, Dispatch, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{Lanes, Logits, PairSums, PairTarget, SavedRow};
use crate::gpu::shader::source;

/// It takes four keys a turn, and goes through the row twice.
pub const MOST_KEYS: u64 = 2 * Lanes::MOST_TERMS;
/// Adding a term to an exact sum takes several turns.
pub const MOST_KEYS_WITH_TARGET: u64 = Lanes::MOST_TERMS / 8;

interface! {
    struct BackwardSoftmax {
        bindings {
            scores: Input,
            d_weights: Option<Input>,
            d_scores: Option<Output>,
        }
        shared {
            saved: SavedRow,
            logits: Logits,
            lanes: Lanes,
            pairs: PairSums,
        }
    }
}

/// It writes `d_scores`, unless it has a target to add to.
pub fn dispatch(
    call: &Call<'_>,
    block: &Block,
    saved: SavedRow,
    d_weights: Option<Operand>,
    d_scores: Operand,
    target: Option<PairTarget>,
) -> Dispatch {
    // A row's sum needs all its keys, so no tensor can be cut along them.
    let whole_rows = |tensor| Input::of_rows(block.rows_of(tensor));
    let pass = call.pass(block, &(0..call.problem.keys), 1);
    let mut logits = Logits::with_slopes(&pass, PairTarget::leaf(target));
    logits.visibility.mask = call.mask.map(whole_rows);
    logits.visibility.bias = call.bias.map(whole_rows);
    let kernel = BackwardSoftmax {
        scores: whole_rows(call.scores.expect("a softmax is given scores")),
        d_weights: d_weights.map(whole_rows),
        d_scores: target.is_none().then(|| Output::of_rows(block.rows_of(d_scores))),
        pairs: PairSums::new(block, target),
        saved,
        logits,
        lanes: Lanes::sharing(call.problem.keys),
    };
    Dispatch::new(source!("backward/backward_softmax"), kernel.lanes.grid(block.rows()), &kernel)
}
