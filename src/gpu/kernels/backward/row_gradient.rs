//! Launches `shaders/backward/row_gradient.wgsl`.

use crate::gpu::dispatch::{Block, Call, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{
    Bf16Scaling, PackedInputs, ROW_GRADIENT_WORDS, SavedRow, SoftmaxOptions, ValueSize,
};
use crate::gpu::kernels::launcher::Launcher;
use crate::gpu::shader::source;

interface! {
    struct RowGradient {
        bindings {
            d_out: Option<Input>,
            row_gradients: Output,
        }
        constants {
            row_gradient_words: usize,
            /// Whether the passes that follow run on f16 matrices, and with bf16 scaled to fit.
            halves: bool,
            scaled: bool,
        }
        shared {
            saved: SavedRow,
            values: ValueSize,
            packed: PackedInputs,
            options: SoftmaxOptions,
            scaling: Bf16Scaling,
        }
    }
}

/// The words that it writes for each row.
pub fn words(d_out: Option<Operand>) -> usize {
    ROW_GRADIENT_WORDS + d_out.map_or(0, |d_out| d_out.shape[3].next_multiple_of(4))
}

pub fn dispatch(
    call: &Call<'_>,
    block: &Block,
    forward: &Launcher,
    saved: SavedRow,
    d_out: Option<Operand>,
    row_gradients: Operand,
) -> Dispatch {
    let kernel = RowGradient {
        d_out: d_out.map(|d_out| Input::of_rows(block.rows_of(d_out)).in_quads()),
        row_gradients: Output::of_rows(block.rows_of(row_gradients)).wide(),
        row_gradient_words: ROW_GRADIENT_WORDS,
        halves: forward.has_f16_matrices(),
        scaled: forward.fallback.is_some(),
        saved,
        values: ValueSize::new(d_out.map_or(0, |d_out| d_out.shape[3])),
        packed: PackedInputs::new(call, block),
        options: SoftmaxOptions::new(call, block),
        scaling: Bf16Scaling::new(call, block),
    };
    Dispatch::new(source!("backward/row_gradient"), Grid::of_items(block.rows()), &kernel)
}
