//! Launches `shaders/softmax/entropy.wgsl`.

use super::softmax::STANDARD;
use crate::gpu::dispatch::{Arguments, Input, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{MergeLanes, PackedInputs, RowResults, SoftmaxOptions};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;

const THREADS: usize = STANDARD.0;
const HELD: usize = STANDARD.1;
const DIVISION: Division = Division::Lanes { threads: THREADS, held: HELD, neighbours: 32 };

interface! {
    struct Entropy {
        constants {
            held_quads: usize,
            /// The quads that a thread loads together.
            passes: usize,
        }
        shared {
            merging: MergeLanes,
        }
    }
}

interface! {
    struct Rows {
        bindings {
            weights: Input,
        }
        params {
            keys: usize,
            splits: usize,
            lanes: usize,
        }
        shared {
            packed: PackedInputs,
            options: SoftmaxOptions,
        }
    }
}

impl Launch for Entropy {
    fn add_arguments(&self, pass: &Pass<'_>, results: &RowResults, to: &mut Arguments) {
        let weights = pass.call.given_weights.expect("row entropy is given weights");
        let rows = Rows {
            weights: Input::of_pairs(pass.pairs_of(weights)),
            keys: pass.keys.len(),
            splits: pass.splits,
            lanes: DIVISION.lanes(pass.keys.len()),
            packed: PackedInputs::new(pass.call, pass.block),
            options: SoftmaxOptions::new(pass.call, pass.block),
        };
        to.add(&[self, &rows, results]);
    }
}

pub fn launcher(hardware: &Hardware) -> Launcher {
    // A software driver does not wait for loads, and would only waste passes on short rows.
    let passes = if hardware.is_software { 1 } else { 4 };
    let kernel =
        Entropy { held_quads: HELD / 4, passes, merging: MergeLanes::new(hardware, THREADS) };
    Launcher::new(kernel, source!("softmax/entropy"), THREADS, DIVISION, THREADS * HELD)
}
