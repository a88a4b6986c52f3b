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
        params {
            columns: usize,
        }
        shared {
            block: BlockParams,
        }
    }
}

/// Both have the same shape, of which this copies the block's rows.
pub fn dispatch(block: &Block, tensor: Operand, packed: Operand) -> Dispatch {
    let kernel = Pack {
        tensor: Input::of_rows(block.rows_of(tensor)),
        packed: Output::of_rows(block.rows_of(packed)),
        columns: tensor.shape[3],
        block: BlockParams::new(block),
    };
    Dispatch::new(source!("inputs/pack"), Grid::of_items(block.rows() * kernel.columns), &kernel)
}
