//! Launches `shaders/inputs/page_table.wgsl`.

use crate::gpu::dispatch::{Dispatch, Grid, Input, Operand, Output, Pool, interface};
use crate::gpu::shader::source;

interface! {
    struct PageTable {
        bindings {
            page_table: Input,
            key_lengths: Input,
            packed: Output,
        }
        params {
            table_width: usize,
            first_key: usize,
            page_size: usize,
            pool_pages: usize,
        }
    }
}

/// Fills the pool's table from the caller's, `[sequences, 1, 1, width]`.
pub fn dispatch(pool: &Pool, page_table: Operand, key_lengths: Operand) -> Dispatch {
    let kernel = PageTable {
        page_table: Input::of_rows(page_table),
        key_lengths: Input::of_rows(key_lengths),
        packed: Output::of_rows(pool.table.expect("reserved for it")),
        table_width: page_table.shape[3],
        first_key: pool.first_key,
        page_size: pool.page_size,
        pool_pages: pool.pages,
    };
    let grid = Grid { groups: page_table.shape[0] as u64, ..Grid::ONE_WORKGROUP };
    Dispatch::new(source!("inputs/page_table"), grid, &kernel)
}
