//! Launches `shaders/measures/pool.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{BlockParams, Lanes};
use crate::gpu::shader::source;
use crate::spec::Problem;
use std::ops::Range;

interface! {
    struct Pool {
        bindings {
            strip: Input,
            picture: Output,
        }
        params {
            total_queries: usize,
            total_keys: usize,
            /// The strip's columns: some first keys, and then `keys` from `first_key` on.
            kept_keys: usize,
            first_key: usize,
            keys: usize,
            /// The size of the whole picture.
            cells_down: usize,
            cells_across: usize,
            /// The segment's part of it.
            first_cell_down: usize,
            first_cell_across: usize,
            own_cells_down: usize,
            own_cells_across: usize,
        }
        shared {
            block: BlockParams,
            lanes: Lanes,
        }
    }
}

/// A dispatch for each run of cells across, so that those with no weights get few threads. The strip
/// has the block's weights for the first `kept` keys, and then for those of `band`.
pub fn dispatches(
    problem: &Problem,
    block: &Block,
    strip: Operand,
    (kept, band): (usize, &Range<usize>),
    picture: Operand,
) -> Vec<Dispatch> {
    let [.., cells_down, cells_across] = picture.shape;
    let down = cells_of(&block.queries, cells_down, problem.queries);
    let of_band = cells_of(band, cells_across, problem.keys);
    let of_kept = match kept {
        0 => 0,
        kept => cells_of(&(0..kept), cells_across, problem.keys).end.min(of_band.start),
    };
    let rows_in_a_cell = problem.queries.div_ceil(cells_down).min(block.queries.len());
    let keys_in_a_cell = problem.keys.div_ceil(cells_across);
    let runs = [
        (0..of_kept, keys_in_a_cell.min(kept)),
        (of_kept..of_band.start, 1),
        (of_band.clone(), keys_in_a_cell.min(strip.shape[3])),
        (of_band.end..cells_across, 1),
    ];
    let dispatch = |(across, keys_in_a_cell): (Range<usize>, usize)| {
        let cells =
            picture.part([block.batch.clone(), block.heads.clone(), down.clone(), across.clone()]);
        let kernel = Pool {
            strip: Input::of_rows(strip),
            picture: Output::of_rows(cells),
            total_queries: problem.queries,
            total_keys: problem.keys,
            kept_keys: kept,
            first_key: band.start,
            keys: band.len(),
            cells_down,
            cells_across,
            first_cell_down: down.start,
            first_cell_across: across.start,
            own_cells_down: down.len(),
            own_cells_across: across.len(),
            block: BlockParams::new(block),
            lanes: Lanes::sharing(rows_in_a_cell * keys_in_a_cell),
        };
        let grid = kernel.lanes.grid(cells.shape.iter().product());
        Dispatch::new(source!("measures/pool"), grid, &kernel)
    };
    runs.into_iter().filter(|(run, _)| !run.is_empty()).map(dispatch).collect()
}

/// The cells that some of `len` tokens fall in.
fn cells_of(tokens: &Range<usize>, cells: usize, len: usize) -> Range<usize> {
    let cell_of = |token: usize| (((token as u64 + 1) * cells as u64 - 1) / len as u64) as usize;
    cell_of(tokens.start)..cell_of(tokens.end - 1) + 1
}
