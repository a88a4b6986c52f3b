//! What `shaders/common/tile_softmax.wgsl` takes.

use super::TileSize;
use crate::gpu::dispatch::interface;
use crate::gpu::hardware::Hardware;

interface! {
    /// The softmax of a tile of scores in workgroup memory.
    pub struct TileSoftmax {
        constants {
            /// The quads of keys that each thread weighs.
            lane_quads: usize,
        }
        shared {
            size: TileSize,
        }
    }
}

impl TileSoftmax {
    /// None if its workgroup memory and the kernel's `own_bytes` do not fit together.
    pub fn new(
        hardware: &Hardware,
        threads: usize,
        [tile_rows, tile_keys]: [usize; 2],
        own_bytes: usize,
    ) -> Option<Self> {
        let bytes = own_bytes + 2 * (4 * tile_rows).next_multiple_of(16) + 20 * threads + 16;
        let lane_quads = (tile_keys / 4).div_ceil(threads / tile_rows);
        (bytes <= hardware.workgroup_bytes())
            .then_some(Self { lane_quads, size: TileSize { tile_rows, tile_keys } })
    }
}
