//! Launches `shaders/rows.wgsl`.

use super::{Division, Launcher};
use crate::gpu::shader::{Constant::Count, source};
use crate::spec::Problem;

pub fn launcher(problem: &Problem) -> Launcher {
    let env = |n: &str, d: u32| std::env::var(n).map_or(d, |v| v.parse().unwrap());
    let (threads, rows, keys) = (
        env("T", 8),
        env("R", 1),
        env("K", if problem.head_dim + problem.value_dim > 256 { 4 } else { 8 }),
    );
    Launcher {
        source: source!("rows"),
        constants: vec![
            ("THREADS", Count(threads)),
            ("ROWS", Count(rows)),
            ("TILE_ROWS", Count(threads * rows)),
            ("TILE_KEYS", Count(keys)),
            ("TILE_QUADS", Count(keys / 4)),
        ],
        division: Division::Tiles { rows: (threads * rows) as usize, keys: keys as usize },
        most_keys: 8192,
    }
}
