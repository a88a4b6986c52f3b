//! A kernel's shader and geometry for one problem.

use super::matrix::Matrices;
use crate::gpu::shader::{
    Constant::{Count, Flag},
    Constants, Source,
};

/// A kernel made ready for one problem.
#[derive(Clone, Debug)]
pub struct Launcher {
    pub source: Source,
    pub constants: Constants,
    pub division: Division,
    /// The most keys that one workgroup may take.
    pub most_keys: usize,
    pub matrices: Option<Matrices>,
    /// For bf16 on f16 matrices: takes the KV heads that would lose bits there.
    pub fallback: Option<Box<Self>>,
}

/// How a kernel's workgroups divide the rows.
#[derive(Clone, Copy, Debug)]
pub enum Division {
    /// As `shaders/common/tiles.wgsl` does.
    Tiles { rows: usize, keys: usize },
    /// A workgroup takes this many keys of one head, and all the queries.
    Columns { keys: usize },
    /// As `shaders/common/lanes.wgsl` does, each thread taking up to `held` keys.
    /// At least `neighbours` share a row that is long enough.
    Lanes { threads: usize, held: usize, neighbours: usize },
}

impl Launcher {
    pub fn new(source: Source, division: Division, most_keys: usize) -> Self {
        Self { source, constants: Vec::new(), division, most_keys, matrices: None, fallback: None }
    }

    pub fn has_f16_matrices(&self) -> bool {
        self.matrices.is_some_and(|matrices| matrices.element == crate::DType::F16)
    }

    /// The launchers that take all heads between them.
    pub fn with_fallback(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.fallback.as_deref())
    }

    pub fn tiled(
        source: Source,
        threads: usize,
        [rows, keys]: [usize; 2],
        most_keys: usize,
    ) -> Self {
        let launcher = Self::new(source, Division::Tiles { rows, keys }, most_keys);
        launcher.with([("THREADS", threads), ("TILE_ROWS", rows), ("TILE_KEYS", keys)])
    }

    pub fn with_flag(mut self, name: &'static str, value: bool) -> Self {
        self.constants.push((name, Flag(value)));
        self
    }

    pub fn with(mut self, counts: impl IntoIterator<Item = (&'static str, usize)>) -> Self {
        self.constants.extend(counts.into_iter().map(|(name, count)| (name, Count(count as u32))));
        self
    }
}
