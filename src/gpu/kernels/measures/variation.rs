//! Launches `shaders/measures/variation.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{BlockParams, Lanes};
use crate::gpu::shader::source;

interface! {
    struct Variation {
        bindings {
            first: Input,
            second: Input,
            distances: Output,
        }
        params {
            keys: usize,
        }
        shared {
            block: BlockParams,
            lanes: Lanes,
        }
    }
}

/// The two strips of weights have the block's rows, and `distances` has the whole call's.
pub fn dispatch(block: &Block, [first, second]: [Operand; 2], distances: Operand) -> Dispatch {
    let keys = first.shape[3];
    let kernel = Variation {
        first: Input::of_rows(first),
        second: Input::of_rows(second),
        distances: Output::of_rows(block.rows_of(distances)),
        keys,
        block: BlockParams::new(block),
        lanes: Lanes::sharing(keys),
    };
    Dispatch::new(source!("measures/variation"), kernel.lanes.grid(block.rows()), &kernel)
}
