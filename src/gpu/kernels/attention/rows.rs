//! Launches `shaders/attention/rows.wgsl`.

use crate::gpu::dispatch::{Arguments, Pass, interface};
use crate::gpu::hardware::Hardware;
use crate::gpu::kernels::common::unrolled::{self, MOST_KEYS, THREADS};
use crate::gpu::kernels::common::{ForwardPass, RowResults, TileSize};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher, Products};
use crate::gpu::shader::source;
use crate::spec::Problem;

/// Up to this many rows of a KV head, each gets a thread of its own.
pub const FEW_ROWS: usize = 2 * THREADS;

interface! {
    struct Rows {
        constants {
            /// That each thread takes.
            rows: usize,
        }
        shared {
            size: TileSize,
        }
    }
}

impl Launch for Rows {
    fn add_arguments(&self, pass: &Pass<'_>, results: &RowResults, to: &mut Arguments) {
        to.add(&[self, &ForwardPass::new(pass), results]);
    }
}

/// With four rows a thread where there are enough, unless `rows` names a number.
pub fn launcher(hardware: &Hardware, problem: &Problem, rows: Option<usize>) -> Option<Launcher> {
    let rows = rows.unwrap_or(if problem.rows_per_kv_head() <= FEW_ROWS { 1 } else { 4 });
    if !unrolled::fits(hardware, &[problem.head_dim, problem.value_dim]) || !(1..=8).contains(&rows)
    {
        return None;
    }
    let (tile_rows, tile_keys) = (THREADS * rows, 4);
    let kernel = Rows { rows, size: TileSize { tile_rows, tile_keys } };
    let division = Division::RowTiles { rows: tile_rows, keys: tile_keys };
    let launcher = Launcher::new(kernel, source!("attention/rows"), THREADS, division, MOST_KEYS);
    Some(launcher.with_products(Products::Unrolled))
}
