//! The pass that measures bf16 tensors, so that each KV head goes to the kernel that keeps its bits.

use super::fit::{Piece, fitted, unbindable};
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, Call, Dispatch, Operand};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::common::RANGE_WORDS;
use crate::gpu::kernels::inputs::bf16_ranges;

/// Sets `call.bf16_ranges` if the launcher needs them. Any page table must be in place, and a wave
/// must end before they are read. Packed sequences share their ranges.
pub fn measure(queue: &mut Queue<'_>, call: &mut Call<'_>, launcher: &Launcher) -> Result<()> {
    if launcher.fallback.is_none() || call.block.batch.is_empty() || call.block.heads.is_empty() {
        return Ok(());
    }
    let (batch, kv_heads) = (call.block.batch.len(), call.block.kv_heads().len());
    let ranges = queue.reserve_packed("k", [batch, kv_heads, 1, RANGE_WORDS])?;
    let no_rows = Block::of_rows([batch, kv_heads, 0, 1]);
    for (index, tensor) in [call.q, call.k, call.v].into_iter().enumerate() {
        let own = ranges.columns(2 * index..2 * index + 2);
        let any = tensor.or(call.k).expect("attention has keys");
        let mut chain = vec![bf16_ranges::dispatch(&no_rows, any, own)];
        let of_rows = |tensor, block: &Block| {
            fitted(queue.hardware, block, |block| bf16_ranges::dispatch(block, tensor, own))
        };
        chain.extend(match (tensor, &call.pool) {
            (None, _) => Vec::new(),
            (Some(q), _) if index == 0 => of_rows(q, &call.block)?,
            (Some(keys), None) => of_rows(keys, &Block::of_rows(keys.shape))?,
            (Some(keys), Some(pool)) if pool.table.is_none() => {
                let keys = keys.swapped(0, 2);
                of_rows(keys, &Block::of_rows(keys.shape))?
            }
            (Some(pages), Some(_)) => of_pages(queue.hardware, call, pages, own)?,
        });
        queue.push(chain);
    }
    call.bf16_ranges = Some(ranges);
    Ok(())
}

fn of_pages(
    hardware: &Hardware,
    call: &Call<'_>,
    pages: Operand,
    ranges: Operand,
) -> Result<Vec<Dispatch>> {
    let (problem, whole) = (call.problem, Piece::whole(call));
    let block = Block::of_rows([problem.sequences(), problem.kv_heads, problem.held_keys.len(), 1]);
    if block.rows() == 0 {
        return Ok(Vec::new());
    }
    let dispatch = |pass| bf16_ranges::dispatch_on_pages(&pass, pages, ranges);
    let pieces = Piece { block, ..whole }.fit(hardware, |piece| {
        unbindable(
            &bf16_ranges::dispatch_on_pages(&piece.first_pass(call), pages, ranges),
            hardware,
        )
    })?;
    Ok(pieces.iter().flat_map(|piece| piece.passes(call)).map(dispatch).collect())
}
