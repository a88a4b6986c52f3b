//! What `shaders/common/packed_inputs.wgsl` takes.

use super::BlockParams;
use crate::gpu::dispatch::{Block, BufferId, Call, Input, Operand, interface};

interface! {
    /// The buffer of small tensors, with the rows that they are read for.
    pub struct PackedInputs {
        bindings {
            packed_inputs: Input,
        }
        shared {
            block: BlockParams,
        }
    }
}

impl PackedInputs {
    pub fn new(call: &Call<'_>, block: &Block) -> Self {
        Self { packed_inputs: Input::of_rows(Self::buffer(call)), block: BlockParams::new(block) }
    }

    /// As far as the call uses it. Offsets count from the buffer's start, so it is bound from there.
    pub fn buffer(call: &Call<'_>) -> Operand {
        let (found, starts, cache) = (call.findings, call.starts, call.cache);
        let made = [
            call.bf16_ranges,
            call.mask_tiles.map(|tiles| tiles.words),
            found.bias_cutoffs,
            found.keys_after_padding,
            starts.map(|starts| starts.queries),
            starts.and_then(|starts| starts.keys),
            call.pool.as_ref().and_then(|pool| pool.table),
            cache.map(|slots| slots.steps),
            cache.and_then(|slots| slots.heavy_keys),
            call.scales.k.filter(|scale| scale.buffer == BufferId::PackedInputs),
            call.scales.v.filter(|scale| scale.buffer == BufferId::PackedInputs),
        ];
        let all = call.packed.iter().map(|(_, tensor)| *tensor).chain(made.into_iter().flatten());
        let bytes = all.map(|tensor| tensor.start + tensor.bytes()).max().unwrap_or(0);
        Operand::dense(BufferId::PackedInputs, 0, [1, 1, 1, bytes as usize / 4])
    }
}
