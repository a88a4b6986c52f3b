//! What `shaders/common/saved_row.wgsl` takes.

use super::RowState;
use crate::gpu::dispatch::{Block, Call, Input, Operand, Output, PackedView, interface};
use crate::spec::Stats;

/// A row contributes one word to the sink's gradient, and then two to the temperature's.
pub const CONTRIBUTIONS: usize = 3;

interface! {
    /// What the backward pass reads and writes for each row as a whole.
    pub struct SavedRow {
        bindings {
            saved: Input,
            contributions: Output,
        }
        params {
            d_entropy: PackedView,
            d_lse: PackedView,
        }
        shared {
            state: RowState,
        }
    }
}

impl SavedRow {
    pub fn new(call: &Call<'_>, block: &Block, saved: Operand, contributions: Operand) -> Self {
        Self {
            saved: Input::of_rows(block.rows_of(saved)),
            contributions: Output::of_rows(block.rows_of(contributions)),
            d_entropy: block.packed_rows(call.packed.d_entropy),
            d_lse: block.packed_rows(call.packed.d_lse),
            state: RowState::tracking(Stats::empty(), 0),
        }
    }
}
