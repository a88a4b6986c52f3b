//! Launches `shaders/inputs/find_mask_tiles.wgsl`.

use crate::functions::{SMALLEST_TILE, TileGrid};
use crate::gpu::dispatch::{Block, Call, Dispatch, Grid, Operand, Output, interface};
use crate::gpu::kernels::common::{Functions, PackedInputs};
use crate::gpu::shader::source;

const THREADS: usize = 64;
/// Enough that finding a query's terms costs little beside them.
const RUN_KEYS: usize = 16 * SMALLEST_TILE;

interface! {
    struct FindMaskTiles {
        bindings {
            covers: Output,
        }
        params {
            clears: bool,
            words: usize,
            keys: usize,
            /// Of tiles, whose side is 2 to the power `shift`.
            rows: usize,
            columns: usize,
            shift: u32,
        }
        constants {
            run_keys: usize,
            smallest_tile: usize,
        }
        shared {
            functions: Functions,
            packed: PackedInputs,
        }
    }
}

/// The dispatch that clears `covers`, which is dense, and the one that fills it.
pub fn dispatches(call: &Call<'_>, grid: TileGrid, covers: Operand) -> [Dispatch; 2] {
    let ([sequences, kv_heads, queries, keys], [rows, columns]) = (grid.lengths, grid.tiles());
    let rows_of_call = Block::of_rows([sequences, kv_heads * grid.group, queries, 1]);
    let (block, words) = (Block { group: grid.group, ..rows_of_call }, covers.bytes() as usize / 4);
    [true, false].map(|clears| {
        let kernel = FindMaskTiles {
            covers: Output::of_heads(covers).atomic(),
            clears,
            words,
            keys,
            rows,
            columns,
            shift: grid.side.ilog2(),
            run_keys: RUN_KEYS,
            smallest_tile: SMALLEST_TILE,
            functions: Functions::new(call),
            packed: PackedInputs::new(call, &block),
        };
        let groups = match clears {
            true => words.div_ceil(THREADS) as u64,
            false => block.rows().div_ceil(THREADS) as u64 * keys.div_ceil(RUN_KEYS) as u64,
        };
        Dispatch::new(source!("inputs/find_mask_tiles"), Grid { threads: THREADS, groups }, &kernel)
    })
}
