//! Launches the pass for the per-key statistics, which is `shaders/columns.wgsl` without matrices.

use super::{Division, Hardware, Launcher, rows};
use crate::gpu::shader::source;
use crate::spec::Problem;

const KEY_LANES: usize = 8;
/// Few enough for f32 sums to stay accurate, and for Mesa 22.3's loop limit.
pub const MOST_QUERIES: usize = 4096;

/// The kernel that gets the same logits as `forward`.
pub fn launcher(hardware: &Hardware, problem: &Problem, forward: &Launcher) -> Launcher {
    match forward.matrices {
        Some(matrices) => matrices.columns(hardware, problem).expect("checked with `forward`"),
        None => portable(hardware, problem),
    }
}

pub fn portable(hardware: &Hardware, problem: &Problem) -> Launcher {
    // As in `rows`, a software driver is fastest where all its lanes read the same memory.
    let holds_keys = hardware.is_software
        && problem.head_dim > 0
        && rows::can_unroll(hardware, &[problem.head_dim; 2]);
    let threads = if holds_keys { KEY_LANES } else { 16 * KEY_LANES };
    let division = Division::Columns { keys: 4 * KEY_LANES };
    let launcher = Launcher::new(source!("columns"), division, 4 * KEY_LANES);
    launcher.with([
        ("THREADS", threads),
        ("KEY_LANES", KEY_LANES),
        ("HOLDS_KEYS", holds_keys.into()),
    ])
}
