//! Score and mask functions, dropout, top keys, and the gradients of `bias`, `alibi` and tables.
//! Most tests use the one pair of functions in `every_variant`, since each pair compiles its own shaders.

mod caches;
mod dropout;
mod errors;
mod hiding_scores;
mod mixed;
mod operations;
mod ready_made;
mod shared_gradients;
mod tiles;
mod top_keys;

use crate::support::Owned;
use crate::support::inputs::{Shape, every_option};
use crate::support::variants::{EVERY_GRADIENT, every_variant, with_tables};
use attnscope::{Attention, Stats};

/// Every option and variant, and the statistics of the fused pass.
fn everything() -> Attention {
    every_variant(every_option(), Stats::all().per_row()).gradients(EVERY_GRADIENT)
}

/// `main` with every tensor that [`everything`] can take.
fn all_tensors(shape: Shape, document: usize, main: Owned) -> Owned {
    with_tables(shape, document, shape.with_every_tensor(main))
}

/// The variants with no other option.
fn variants_alone() -> Attention {
    every_variant(Attention::new(), Stats::ENTROPY)
}
