//! Launches `shaders/cache/rotate.wgsl`.

use crate::gpu::dispatch::{Block, Call, Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::kernels::common::{KeyStorage, Sequence};
use crate::gpu::shader::source;

interface! {
    /// How one tensor is rotated.
    pub struct Rotation {
        constants {
            /// Of features that turn together; 0 for a plain copy.
            pairs: usize,
            adjacent: bool,
            are_queries: bool,
            halves: bool,
        }
    }
}

interface! {
    struct Rotate {
        bindings {
            tokens: Input,
            frequencies: Input,
            copies: Output,
        }
        shared {
            rotation: Rotation,
            sequence: Sequence,
            storage: KeyStorage,
        }
    }
}

/// `copies` is the cache's slots, or has two rows for each query.
pub fn dispatch(
    call: &Call<'_>,
    block: &Block,
    rotation: &Rotation,
    [tokens, frequencies, copies]: [Operand; 3],
) -> Dispatch {
    let pass = call.pass(block, &call.problem.held_keys, 1);
    let [.., rows, features] = copies.shape;
    let own = copies.part([block.batch.clone(), block.heads.clone(), 0..rows, 0..features]);
    let kernel = Rotate {
        tokens: Input::of_rows(block.rows_of(tokens)),
        frequencies: Input::of_rows(frequencies),
        copies: Output::of_heads(own).in_quads(),
        rotation: rotation.clone(),
        sequence: Sequence::new(&pass),
        storage: KeyStorage::new(&pass),
    };
    let grid = Grid::of_items(block.rows() * features.div_ceil(4));
    Dispatch::new(source!("cache/rotate"), grid, &kernel)
}
