//! The pass that measures bf16 tensors, so that each KV head goes to the kernel that keeps its bits.

use super::block::Block;
use super::call::Call;
use super::fit::{Piece, unbindable};
use super::operand::Operand;
use super::queue::Queue;
use super::step::{Dispatch, Slot};
use crate::gpu::kernels::Launcher;
use crate::gpu::segment::Segment;
use crate::gpu::shader::{Constant::Count, Role, source};
use crate::{DType, Result};

const THREADS: u32 = 256;
const ROWS_A_WORKGROUP: usize = 256;

/// Sets `call.ranges` if the launcher needs them. A wave must end before they are read.
pub fn measure(queue: &mut Queue<'_>, call: &mut Call<'_>, launcher: &Launcher) -> Result<()> {
    if launcher.fallback.is_none() || call.block.batch.is_empty() || call.block.heads.is_empty() {
        return Ok(());
    }
    let (hardware, block) = (queue.hardware, &call.block);
    let ranges = queue.reserve_small("k", [block.batch.len(), block.kv_heads().len(), 1, 6])?;
    let of_keys = Block {
        heads: block.kv_heads(),
        queries: 0..call.problem.held_keys.len(),
        group: 1,
        ..block.clone()
    };
    let tensors = [(call.first, block), (call.k, &of_keys), (call.v, &of_keys)];
    for (index, (tensor, block)) in tensors.into_iter().enumerate() {
        let to = Operand { dtype: DType::I32, ..ranges.columns(2 * index..2 * index + 2) };
        let no_rows = Block { queries: 0..0, ..block.clone() };
        let mut chain =
            vec![dispatch(&no_rows, tensor.or(call.k).expect("attention has keys"), to)];
        if let Some(tensor) = tensor.filter(|_| block.rows() > 0) {
            let pieces = Piece { block: block.clone(), round_keys: 1 }.fit(hardware, |piece| {
                unbindable(dispatch(&piece.block, tensor, to).operands, hardware)
            })?;
            chain.extend(pieces.iter().map(|piece| dispatch(&piece.block, tensor, to)));
        }
        queue.push(chain);
    }
    call.ranges = Some(ranges);
    Ok(())
}

/// For a block of no rows, it clears the ranges.
fn dispatch(block: &Block, tensor: Operand, to: Operand) -> Dispatch {
    let splits = block.queries.len().div_ceil(ROWS_A_WORKGROUP).max(1);
    let operands = vec![
        Slot::of_rows(Role::Q, block.rows_of(tensor)).in_fours(),
        Slot::of_rows(Role::Out, to.part(block.key_rows(0..1, 2))),
    ];
    let segment = Segment {
        batch: block.batch.len() as u32,
        kv_heads: block.kv_heads().len() as u32,
        group: block.heads.len().min(block.group) as u32,
        queries: block.queries.len() as u32,
        splits: splits as u32,
        accumulates: (!block.queries.is_empty()).into(),
        ..Segment::default()
    };
    Dispatch {
        source: source!("ranges"),
        constants: vec![("THREADS", Count(THREADS)), ("ROWS", Count(ROWS_A_WORKGROUP as u32))],
        operands,
        segment,
        groups: (block.batch.len() * block.heads.len() * splits) as u64,
        work: Default::default(),
    }
}
