//! Launches `shaders/backward/unbroadcast.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{BlockParams, Lanes};
use crate::gpu::shader::source;

interface! {
    struct Unbroadcast {
        bindings {
            contributions: Input,
            gradient: Output,
        }
        params {
            /// Of each row's contributions.
            columns: usize,
            /// The gradient's shape.
            own_batch: usize,
            own_heads: usize,
            own_queries: usize,
            /// Whether an earlier dispatch has left sums to add to.
            accumulates: bool,
        }
        shared {
            block: BlockParams,
            lanes: Lanes,
        }
    }
}

/// The gradient must have an element.
pub fn dispatch(contributions: Operand, gradient: Operand, accumulates: bool) -> Dispatch {
    let ([own_batch, own_heads, own_queries, _], block) =
        (gradient.shape, Block::of_rows(contributions.shape));
    let elements = own_batch * own_heads * own_queries;
    let kernel = Unbroadcast {
        contributions: Input::of_rows(contributions),
        gradient: Output::of_rows(gradient),
        columns: contributions.shape[3],
        own_batch,
        own_heads,
        own_queries,
        accumulates,
        block: BlockParams::new(&block),
        lanes: Lanes::sharing(block.rows() / elements),
    };
    Dispatch::new(source!("backward/unbroadcast"), kernel.lanes.grid(elements), &kernel)
}
