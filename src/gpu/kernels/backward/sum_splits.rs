//! Launches `shaders/backward/sum_splits.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::BlockParams;
use crate::gpu::shader::source;

interface! {
    struct SumSplits {
        bindings {
            sums: Input,
            gradient: Output,
        }
        params {
            splits: usize,
            split_words: usize,
        }
        shared {
            block: BlockParams,
        }
    }
}

/// Both tensors have the same rows. The splits of each lie `split_words` apart in `sums`.
pub fn dispatch(sums: Operand, splits: usize, split_words: usize, gradient: Operand) -> Dispatch {
    let block = Block::of_rows(gradient.shape);
    let kernel = SumSplits {
        sums: Input::of_rows(sums).wide(),
        gradient: Output::of_rows(gradient).in_quads(),
        splits,
        split_words,
        block: BlockParams::new(&block),
    };
    let grid = Grid::of_items(block.rows() * gradient.shape[3].div_ceil(4));
    Dispatch::new(source!("backward/sum_splits"), grid, &kernel)
}
