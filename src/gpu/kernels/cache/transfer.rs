//! Launches `shaders/cache/transfer.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, choices, interface};
use crate::gpu::kernels::common::{CacheMemory, CacheState};
use crate::gpu::shader::source;

choices! {
    pub enum Direction {
        Save,
        Resume,
        /// From the pages of the source, which has the same extent.
        Copy,
    }
}

/// What is copied.
#[derive(Clone, Copy)]
pub struct Rows {
    pub direction: Direction,
    pub sequence: usize,
    pub source: usize,
    /// No fewer than the sequence holds.
    pub count: usize,
}

interface! {
    struct Transfer {
        bindings {
            state: Input,
            pool: Output,
            saved: Output,
        }
        params {
            direction: Direction,
            sequence: usize,
            source: usize,
            kv_heads: usize,
            rows: usize,
            row_words: usize,
        }
        shared {
            books: CacheState,
        }
    }
}

/// Of one pool, and of the block's heads. `saved` is `[1, kv_heads, rows, words]`.
pub fn dispatch(
    memory: &CacheMemory<'_>,
    block: &Block,
    Rows { direction, sequence, source, count }: Rows,
    pool: Operand,
    saved: Option<Operand>,
) -> Dispatch {
    let kernel = Transfer {
        state: Input::of_rows(memory.state),
        pool: Output::of_heads(pool.heads(block.heads.clone())),
        saved: Output::of_heads(
            saved.map_or(Operand::absent(pool.dtype, 0), |saved| saved.heads(block.heads.clone())),
        ),
        direction,
        sequence,
        source,
        kv_heads: block.heads.len(),
        rows: count,
        row_words: pool.shape[3],
        books: CacheState::new(memory, false),
    };
    let grid = Grid::of_items(kernel.kv_heads * kernel.rows * kernel.row_words);
    Dispatch::new(source!("cache/transfer"), grid, &kernel)
}
