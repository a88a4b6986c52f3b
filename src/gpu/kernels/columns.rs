//! Launches `shaders/columns.wgsl`.

use super::{Division, Hardware, Launcher, rows};
use crate::gpu::shader::source;
use crate::spec::Problem;

const KEY_LANES: usize = 8;
/// Few enough for f32 sums to stay accurate, and for Mesa 22.3's loop limit.
pub const MOST_QUERIES: usize = 4096;

pub fn launcher(hardware: &Hardware, problem: &Problem) -> Launcher {
    // As in `rows`, a software driver is fastest where all its lanes read the same memory.
    let holds_keys =
        hardware.is_software && problem.head_dim > 0 && rows::can_unroll(&[problem.head_dim; 2]);
    let threads = if holds_keys { KEY_LANES } else { 16 * KEY_LANES };
    let division = Division::Columns { keys: 4 * KEY_LANES };
    let launcher = Launcher {
        source: source!("columns"),
        constants: Vec::new(),
        division,
        most_keys: 4 * KEY_LANES,
    };
    launcher.with([
        ("THREADS", threads),
        ("KEY_LANES", KEY_LANES),
        ("HOLDS_KEYS", holds_keys.into()),
    ])
}
