//! Launches `shaders/inputs/pack.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::BlockParams;
use crate::gpu::shader::source;

interface! {
    struct Pack {
        bindings {
            tensor: Input,
            packed: Output,
        }
        shared {
            block: BlockParams,
        }
    }
}

/// Both have the same shape, with one column.
pub fn dispatch(tensor: Operand, packed: Operand) -> Dispatch {
    let block = Block::of_rows(tensor.shape);
    let kernel = Pack {
        tensor: Input::of_rows(tensor),
        packed: Output::of_rows(packed),
        block: BlockParams::new(&block),
    };
    Dispatch::new(source!("inputs/pack"), Grid::of_items(block.rows()), &kernel)
}
