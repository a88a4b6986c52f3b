//! Launches `shaders/measures/key_stats.wgsl`.

use crate::gpu::dispatch::{Arguments, Input, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::{Bf16Scaling, KeySums, Logits, QueriesAndKeys, unrolled};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;
use crate::spec::Problem;

const KEY_LANES: usize = 8;
/// Few enough for f32 sums to stay accurate, and for Mesa 22.3's loop limit.
pub const MOST_QUERIES: usize = 4096;

interface! {
    struct KeyStats {
        constants {
            /// A workgroup takes four keys for each.
            key_lanes: usize,
            keys_in_registers: bool,
        }
    }
}

interface! {
    /// Either given scores, or what makes them.
    struct Scores {
        bindings {
            scores: Option<Input>,
        }
        shared {
            operands: QueriesAndKeys,
            scaling: Bf16Scaling,
        }
    }
}

impl Launch<KeySums> for KeyStats {
    fn add_arguments(&self, pass: &Pass<'_>, sums: &KeySums, to: &mut Arguments) {
        let scores = Scores {
            scores: pass.call.scores.map(|scores| Input::of_pairs(pass.pairs_of(scores))),
            operands: QueriesAndKeys::new(pass),
            scaling: Bf16Scaling::new(pass.call, pass.block),
        };
        to.add(&[self, &scores, &Logits::new(pass), sums]);
    }
}

pub fn launcher(hardware: &Hardware, problem: &Problem) -> Launcher<KeySums> {
    // As in `rows`, a software driver is fastest where all its lanes read the same memory.
    let keys_in_registers = hardware.is_software
        && problem.head_dim > 0
        && unrolled::fits(hardware, &[problem.head_dim; 2]);
    let threads = if keys_in_registers { KEY_LANES } else { 16 * KEY_LANES };
    let (kernel, keys) = (KeyStats { key_lanes: KEY_LANES, keys_in_registers }, 4 * KEY_LANES);
    Launcher::new(
        kernel,
        source!("measures/key_stats"),
        threads,
        Division::KeysOfHead { keys },
        keys,
    )
}
