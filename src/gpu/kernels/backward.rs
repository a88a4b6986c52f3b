//! Launches `shaders/backward_rows.wgsl` and `shaders/backward_tiles.wgsl`, or else the matrices'.

use super::{Hardware, Launcher, rows};
use crate::gpu::shader::source;

const WALKED: usize = 64;
const CHUNK_QUADS: usize = 8;
/// More than 64 sums a thread would spill.
const MOST_PART_CHUNKS: usize = 4;

/// What one of the two passes sums. `shaders/common/sides.wgsl` describes them.
#[derive(Clone, Copy)]
pub struct Side {
    pub by_key: bool,
    pub head_dim: usize,
    /// 0 without `d_out`.
    pub value_dim: usize,
    pub has_temperature: bool,
}

/// A pass made ready. Its launcher's rows are the items held, and its keys those walked.
pub struct Pass {
    pub launcher: Launcher,
    /// Workgroups that share each tile's sums.
    pub parts: usize,
}

impl Side {
    /// The words of an item's sums, in each split.
    pub fn words(self) -> usize {
        let rest = if self.by_key { self.value_dim } else { self.has_temperature.into() };
        self.head_dim.next_multiple_of(4) + rest.next_multiple_of(4)
    }

    /// The kernels that get the same logits as `forward`, and make all the sums between them.
    pub fn passes(self, hardware: &Hardware, forward: &Launcher) -> Vec<Pass> {
        let whole = |launcher| Pass { launcher, parts: 1 };
        let of_one = |forward: &Launcher| match forward.matrices {
            Some(matrices) => {
                let launchers = matrices.backward(hardware, self).expect("checked with `forward`");
                launchers.into_iter().map(whole).collect()
            }
            None if forward.source == rows::SOURCE => {
                let (source, tile) = (source!("backward_rows"), [4 * rows::THREADS, 4]);
                let launcher = Launcher::tiled(source, rows::THREADS, tile, rows::MOST_KEYS);
                vec![whole(self.portable(launcher))]
            }
            None => {
                let Pass { launcher, parts } = self.in_tiles(hardware);
                vec![Pass { launcher: self.portable(launcher), parts }]
            }
        };
        forward.with_fallback().flat_map(of_one).collect()
    }

    /// Adds what `store_sums` in `shaders/common/sides.wgsl` needs.
    pub fn with_sums(self, launcher: Launcher) -> Launcher {
        (launcher.with([("SUM_QUADS", self.words() / 4)]))
            .with_flag("SUMS_TEMPERATURE", !self.by_key && self.has_temperature)
    }

    fn portable(self, launcher: Launcher) -> Launcher {
        self.with_sums(launcher).with([
            ("BY_KEY", self.by_key.into()),
            ("SECOND_QUADS", self.value_dim.div_ceil(4)),
            ("SUMS_SECOND", (self.by_key && self.value_dim > 0).into()),
        ])
    }

    fn in_tiles(self, hardware: &Hardware) -> Pass {
        let shared_quads = |(held, chunk_items): (usize, usize)| {
            (CHUNK_QUADS * (held + WALKED + 1)).max(held * (WALKED / 4 + 2) + chunk_items * 16)
        };
        let room = hardware.limits.max_compute_workgroup_storage_size as usize;
        let shape = Some((64, 32))
            .filter(|&tall| 16 * (shared_quads(tall) + 1) <= room)
            .unwrap_or((32, 16));
        let ((held, chunk_items), threads) = (shape, 4 * shape.0);

        let second_chunks = if self.by_key { self.value_dim.div_ceil(64) } else { 0 };
        let chunks = self.head_dim.div_ceil(64) + second_chunks;
        let parts = chunks.div_ceil(MOST_PART_CHUNKS);
        // Mesa 22.3 allows each thread 65,535 turns of all its loops.
        let launcher = Launcher::tiled(source!("backward_tiles"), threads, [held, WALKED], 4096)
            .with([
                ("SHARED_QUADS", shared_quads(shape)),
                ("CHUNK_QUADS", CHUNK_QUADS),
                ("CHUNK_ITEMS", chunk_items),
                ("CHUNKS", chunks),
                ("PARTS", parts),
                ("PART_CHUNKS", chunks.div_ceil(parts)),
                ("HELD_PASSES", held * CHUNK_QUADS / threads),
                ("WALKED_PASSES", WALKED * CHUNK_QUADS / threads),
                ("VECTOR_PASSES", chunk_items * 16 / threads),
            ]);
        Pass { launcher, parts }
    }
}
