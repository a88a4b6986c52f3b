//! Brings the table of a mask function's tiles to the packed inputs: the host's, or one made here.

use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, Call, Dispatch, Intermediate, Operand, Placed, Tiles, Work};
use crate::gpu::kernels::inputs::{find_mask_tiles, pack};

/// With fewer queries a table would cost more than it saves.
const FEWEST_QUERIES: usize = 64;

/// Sets `call.mask_tiles`, where a table helps. Without one the kernels evaluate the function on every
/// tile. The packed inputs must be in place, and a wave must end before it is read.
pub fn find(queue: &mut Queue<'_>, call: &mut Call<'_>, uploaded: Option<&Placed>) -> Result<()> {
    let (problem, on_host) = (call.problem, call.problem.mask_tiles.as_ref());
    let is_worth_making = problem.packing.is_none() && problem.queries >= FEWEST_QUERIES;
    let to_make = problem.tile_grid(problem.queries).filter(|_| is_worth_making);
    let Some(grid) = on_host.map(|tiles| tiles.grid()).or(to_make) else { return Ok(()) };
    let shape = grid.shape();
    let bytes = shape.iter().fold(4, |bytes: u64, &len| bytes.saturating_mul(len as u64));
    if call.k.is_none() || bytes > queue.hardware.binding_bytes() / 4 {
        return Ok(());
    }

    let (mut chain, packed) = (Vec::new(), queue.reserve_packed("mask_mod", shape)?);
    let words = match uploaded {
        Some(uploaded) => uploaded.operand(&[], shape),
        None => {
            let made = queue.reserve_intermediate(Intermediate::Findings, shape);
            let [clear, fill] = find_mask_tiles::dispatches(call, grid, made);
            let pairs = grid.lengths.iter().fold(grid.group as u64, |all, &len| all * len as u64);
            let total = pairs.saturating_mul(call.work_of_functions());
            let work = Work { total, heaviest: total / fill.groups };
            chain.extend([clear, Dispatch { work, ..fill }]);
            made
        }
    };
    chain.push(pack::dispatch(&Block::of_rows(shape), words, packed));
    queue.push(chain);

    let mut words =
        Operand { shape: [problem.sequences(), problem.kv_heads, shape[2], shape[3]], ..packed };
    (0..2).filter(|&axis| shape[axis] == 1).for_each(|axis| words.strides[axis] = 0);
    let most_keys = on_host.map_or(problem.keys, |tiles| tiles.most_keys());
    call.mask_tiles = Some(Tiles { words, grid, most_keys });
    Ok(())
}
