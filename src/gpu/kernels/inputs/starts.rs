//! Launches `shaders/inputs/starts.wgsl`.

use crate::gpu::dispatch::{Dispatch, Grid, Input, Operand, Output, interface};
use crate::gpu::shader::source;

interface! {
    struct CheckStarts {
        bindings {
            starts: Input,
            checked: Output,
        }
        params {
            sequences: usize,
            /// How many the token axis has, and the most that a sequence may.
            tokens: usize,
            longest: usize,
        }
    }
}

/// `starts` lie along the batch axis.
pub fn dispatch(starts: Operand, checked: Operand, tokens: usize, longest: usize) -> Dispatch {
    let kernel = CheckStarts {
        starts: Input::of_rows(starts),
        checked: Output::of_rows(checked),
        sequences: starts.shape[0] - 1,
        tokens,
        longest,
    };
    Dispatch::new(source!("inputs/starts"), Grid::ONE_WORKGROUP, &kernel)
}
