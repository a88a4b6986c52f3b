//! Launches `shaders/cache/relocate.wgsl`.

use crate::gpu::dispatch::{Block, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::shader::source;

interface! {
    struct Relocate {
        bindings {
            is_due: Input,
            smaller: Input,
            larger: Output,
        }
        params {
            rows: usize,
            row_words: usize,
        }
    }
}

/// Each of the block's heads of `smaller` is one run of words, and goes to the start of that head of
/// `larger`. Nothing is copied if the word `is_due` is 0.
pub fn dispatch(block: &Block, is_due: Operand, smaller: Operand, larger: Operand) -> Dispatch {
    let [smaller, larger] = [smaller, larger].map(|words| words.heads(block.heads.clone()));
    let kernel = Relocate {
        is_due: Input::of_rows(is_due),
        smaller: Input::of_heads(smaller),
        larger: Output::of_heads(larger),
        rows: block.heads.len(),
        row_words: smaller.shape[2] * smaller.shape[3],
    };
    Dispatch::new(
        source!("cache/relocate"),
        Grid::of_items(kernel.rows * kernel.row_words),
        &kernel,
    )
}
