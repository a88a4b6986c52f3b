//! The pass that measures bf16 tensors, so that each KV head goes to the kernel that keeps its bits.

use super::fit::fitted;
use super::queue::Queue;
use crate::error::Result;
use crate::gpu::dispatch::{Block, Call};
use crate::gpu::kernels::Launcher;
use crate::gpu::kernels::common::RANGE_WORDS;
use crate::gpu::kernels::inputs::bf16_ranges;

/// Sets `call.bf16_ranges` if the launcher needs them. A wave must end before they are read.
pub fn measure(queue: &mut Queue<'_>, call: &mut Call<'_>, launcher: &Launcher) -> Result<()> {
    if launcher.fallback.is_none() || call.block.batch.is_empty() || call.block.heads.is_empty() {
        return Ok(());
    }
    let (batch, kv_heads) = (call.block.batch.len(), call.block.kv_heads().len());
    let ranges = queue.reserve_packed("k", [batch, kv_heads, 1, RANGE_WORDS])?;
    let of_keys = Block::of_rows([batch, kv_heads, call.problem.held_keys.len(), 1]);
    let tensors = [(call.q, &call.block), (call.k, &of_keys), (call.v, &of_keys)];
    for (index, (tensor, block)) in tensors.into_iter().enumerate() {
        let own = ranges.columns(2 * index..2 * index + 2);
        let no_rows = Block { queries: 0..0, ..block.clone() };
        let any = tensor.or(call.k).expect("attention has keys");
        let mut chain = vec![bf16_ranges::dispatch(&no_rows, any, own)];
        if let Some(tensor) = tensor {
            let measure = |block: &Block| bf16_ranges::dispatch(block, tensor, own);
            chain.extend(fitted(queue.hardware, block, measure)?);
        }
        queue.push(chain);
    }
    call.bf16_ranges = Some(ranges);
    Ok(())
}
