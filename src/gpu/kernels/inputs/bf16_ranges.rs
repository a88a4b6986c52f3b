//! Launches `shaders/inputs/bf16_ranges.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, Pass, interface};
use crate::gpu::kernels::common::BlockParams;
use crate::gpu::shader::source;

const ROWS: usize = 256;

interface! {
    struct Bf16Ranges {
        bindings {
            tensor: Input,
            page_table: Option<Input>,
            key_lengths: Option<Input>,
            ranges: Output,
        }
        params {
            splits: usize,
            accumulates: bool,
            /// These four are those of a pool.
            first_key: usize,
            page_size: usize,
            first_page: usize,
            bound_pages: usize,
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

impl Bf16Ranges {
    fn new(block: &Block, tensor: Input, ranges: Operand) -> Self {
        Self {
            tensor: tensor.in_quads(),
            page_table: None,
            key_lengths: None,
            ranges: Output::of_rows(ranges.part(block.key_rows(0..1, 2))).atomic(),
            splits: block.queries.len().div_ceil(ROWS).max(1),
            accumulates: !block.queries.is_empty(),
            first_key: 0,
            page_size: 0,
            first_page: 0,
            bound_pages: 0,
            rows: ROWS,
            block: BlockParams::new(block),
        }
    }

    fn dispatch(&self, block: &Block) -> Dispatch {
        let groups = (block.batch.len() * block.heads.len() * self.splits) as u64;
        Dispatch::new(source!("inputs/bf16_ranges"), Grid { threads: Grid::THREADS, groups }, self)
    }
}

/// `ranges` has two words for each KV head. A block of no rows clears them.
pub fn dispatch(block: &Block, tensor: Operand, ranges: Operand) -> Dispatch {
    Bf16Ranges::new(block, Input::of_rows(block.rows_of(tensor)), ranges).dispatch(block)
}

/// The pass's block has sequences, KV heads and all their keys.
pub fn dispatch_on_pages(pass: &Pass<'_>, pages: Operand, ranges: Operand) -> Dispatch {
    let (block, pool) = (pass.block, pass.call.pool.as_ref().expect("a call on pages"));
    let own = |list: Operand| Input::of_heads(list.batch(block.batch.clone()));
    let lengths =
        |first: Operand| Operand::dense(first.buffer, first.start, [block.batch.end, 1, 1, 1]);
    let kernel = Bf16Ranges {
        page_table: pool.table.map(own),
        key_lengths: pass.call.packed.key_lengths.map(lengths).map(own),
        first_key: pool.first_key,
        page_size: pool.page_size,
        first_page: pass.pages.start,
        bound_pages: pass.pages.len(),
        ..Bf16Ranges::new(block, pass.key_input(pages), ranges)
    };
    kernel.dispatch(block)
}
