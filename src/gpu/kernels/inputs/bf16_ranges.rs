//! Launches `shaders/inputs/bf16_ranges.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::BlockParams;
use crate::gpu::shader::source;

const ROWS: usize = 256;

interface! {
    struct Bf16Ranges {
        bindings {
            tensor: Input,
            ranges: Output,
        }
        params {
            splits: usize,
            accumulates: bool,
        }
        constants {
            /// That each workgroup takes.
            rows: usize,
        }
        shared {
            block: BlockParams,
        }
    }
}

/// `ranges` has two words for each KV head. A block of no rows clears them.
pub fn dispatch(block: &Block, tensor: Operand, ranges: Operand) -> Dispatch {
    let splits = block.queries.len().div_ceil(ROWS).max(1);
    let kernel = Bf16Ranges {
        tensor: Input::of_rows(block.rows_of(tensor)).in_quads(),
        ranges: Output::of_rows(ranges.part(block.key_rows(0..1, 2))).atomic(),
        splits,
        accumulates: !block.queries.is_empty(),
        rows: ROWS,
        block: BlockParams::new(block),
    };
    let groups = (block.batch.len() * block.heads.len() * splits) as u64;
    Dispatch::new(source!("inputs/bf16_ranges"), Grid { threads: Grid::THREADS, groups }, &kernel)
}
