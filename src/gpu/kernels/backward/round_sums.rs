//! Launches `shaders/backward/round_sums.wgsl`.

use crate::gpu::dispatch::{Dispatch, Grid, Operand, Output, interface};
use crate::gpu::kernels::common::SUM_DIGITS;
use crate::gpu::shader::source;

interface! {
    struct RoundSums {
        bindings {
            sums: Output,
            gradient: Output,
        }
        params {
            count: usize,
            first: usize,
            /// The gradient's last three axes.
            heads: usize,
            rows: usize,
            columns: usize,
            clears: bool,
            /// Whether an earlier dispatch has left a gradient to add to.
            accumulates: bool,
        }
        constants {
            sum_digits: usize,
        }
    }
}

/// The dispatch that clears the sums, and the one that rounds them. They stand for the elements of
/// `gradient` from `first` on.
pub fn dispatches(
    sums: Operand,
    gradient: Operand,
    first: usize,
    accumulates: bool,
) -> [Dispatch; 2] {
    let (count, [_, heads, rows, columns]) = (sums.shape[3] / (SUM_DIGITS + 1), gradient.shape);
    [true, false].map(|clears| {
        let kernel = RoundSums {
            sums: Output::of_heads(sums),
            gradient: Output::of_pairs(gradient),
            count,
            first,
            heads,
            rows,
            columns,
            clears,
            accumulates,
            sum_digits: SUM_DIGITS,
        };
        Dispatch::new(source!("backward/round_sums"), Grid::of_items(count), &kernel)
    })
}
