//! Launches `shaders/softmax/scores.wgsl`.

use crate::gpu::dispatch::{Arguments, Output, Pass, interface};
use crate::gpu::kernels::common::{QueriesAndKeys, TileSize, Visibility};
use crate::gpu::kernels::launcher::{Division, Launch, Launcher};
use crate::gpu::shader::source;

const THREADS: usize = 64;
const TILE: usize = 32;

interface! {
    struct Scores {
        bindings {
            scores: Output,
        }
        params {
            /// Tiles of keys.
            splits: usize,
        }
        shared {
            operands: QueriesAndKeys,
            visibility: Visibility,
            size: TileSize,
        }
    }
}

/// Writes the scores to the call's `weights`.
#[derive(Debug)]
struct InPlaceOfWeights;

impl Launch<()> for InPlaceOfWeights {
    fn add_arguments(&self, pass: &Pass<'_>, (): &(), to: &mut Arguments) {
        let weights = pass.call.weights.expect("the scores go where the weights will");
        to.add(&[&Scores {
            scores: Output::of_pairs(pass.pairs_of(weights)),
            splits: pass.splits,
            operands: QueriesAndKeys::new(pass),
            // It skips tiles by position alone.
            visibility: Visibility { mask: None, bias: None, ..Visibility::new(pass) },
            size: TileSize { tile_rows: TILE, tile_keys: TILE },
        }]);
    }
}

pub fn launcher() -> Launcher<()> {
    let division = Division::RowTiles { rows: TILE, keys: TILE };
    Launcher::new(InPlaceOfWeights, source!("softmax/scores"), THREADS, division, TILE)
}
