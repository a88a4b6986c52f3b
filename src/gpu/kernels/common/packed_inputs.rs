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
        let (rings, found) = (call.ring.map(|ring| ring.states), call.findings);
        let made = [rings, call.bf16_ranges, found.bias_cutoffs, found.keys_after_padding];
        let all = call.packed.iter().map(|(_, tensor)| *tensor).chain(made.into_iter().flatten());
        let bytes = all.map(|tensor| tensor.start + tensor.bytes()).max().unwrap_or(0);
        Operand::dense(BufferId::PackedInputs, 0, [1, 1, 1, bytes as usize / 4])
    }
}
