//! A kernel whose tile depends on the device and the problem, made ready for one of each.

use super::common::{Matrices, RowResults};
use crate::gpu::dispatch::{Arguments, Block, Dispatch, Grid, Interface, Pass};
use crate::gpu::shader::Source;
use crate::spec::{DType, KeyPlaces, Problem};
use std::fmt::Debug;
use std::sync::Arc;

/// A kernel with its constants chosen. `Results` says where its results go.
pub trait Launch<Results = RowResults>: Debug + Send + Sync {
    /// Adds all that the shader takes for this pass.
    fn add_arguments(&self, pass: &Pass<'_>, results: &Results, to: &mut Arguments);
}

/// What the scheduler needs to know of such a kernel, to cut a call for it.
#[derive(Clone, Debug)]
pub struct Launcher<Results = RowResults> {
    kernel: Arc<dyn Launch<Results>>,
    source: Source,
    threads: usize,
    pub division: Division,
    /// Workgroups that share each tile.
    pub parts: usize,
    /// The most keys that one workgroup may take, or in a dK/dV pass the most rows.
    pub most_keys: usize,
    pub products: Products,
    /// For bf16 on f16 matrices: takes the KV heads that would lose bits there.
    pub fallback: Option<Box<Self>>,
}

/// How a kernel makes its dot products. A later pass needs the same logits, and so the same way.
#[derive(Clone, Copy, Debug)]
pub enum Products {
    InTiles,
    /// Each thread on its own, as suits a software driver.
    Unrolled,
    OnMatrices(Matrices),
}

/// How a kernel's workgroups divide the rows and keys.
#[derive(Clone, Copy, Debug)]
pub enum Division {
    /// A workgroup takes `rows` rows of one KV head, as `shaders/common/tiles.wgsl` does.
    RowTiles { rows: usize, keys: usize },
    /// A workgroup takes `keys` keys of one KV head, and its heads' queries `rows` at a time.
    KeyTiles { keys: usize, rows: usize },
    /// A workgroup takes this many keys of one head, and all its queries.
    KeysOfHead { keys: usize },
    /// Neighbouring threads share a row, each taking up to `held` keys. At least `neighbours` share
    /// one that is long enough.
    Lanes { threads: usize, held: usize, neighbours: usize },
}

impl<Results> Launcher<Results> {
    pub fn new(
        kernel: impl Launch<Results> + 'static,
        source: Source,
        threads: usize,
        division: Division,
        most_keys: usize,
    ) -> Self {
        let (kernel, products) = (Arc::new(kernel), Products::InTiles);
        Self { kernel, source, threads, division, parts: 1, most_keys, products, fallback: None }
    }

    pub fn with_products(self, products: Products) -> Self {
        Self { products, ..self }
    }

    pub fn in_parts(self, parts: usize) -> Self {
        Self { parts, ..self }
    }

    pub fn has_f16_matrices(&self) -> bool {
        matches!(self.products, Products::OnMatrices(matrices) if matrices.element == DType::F16)
    }

    /// The launchers that take all heads between them.
    pub fn with_fallback(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.fallback.as_deref())
    }

    /// Workgroups for one split. For a dK/dV pass, `keys` counts those of all packed sequences.
    pub fn groups(&self, problem: &Problem, block: &Block, keys: usize) -> u64 {
        let packed = self.division.groups_of_packed(problem, block, keys);
        packed.unwrap_or_else(|| self.division.groups(block, keys)) * self.parts as u64
    }

    pub fn dispatch(&self, pass: &Pass<'_>, results: &Results) -> Dispatch {
        let keys = match self.division {
            Division::KeyTiles { .. } if pass.call.pool.is_some() => &pass.pages,
            _ => &pass.keys,
        };
        let groups = self.groups(pass.call.problem, pass.block, keys.len()) * pass.splits as u64;
        let kernel = Launched { kernel: &*self.kernel, pass, results };
        Dispatch::new(self.source, Grid { threads: self.threads, groups }, &kernel)
    }
}

struct Launched<'a, Results> {
    kernel: &'a dyn Launch<Results>,
    pass: &'a Pass<'a>,
    results: &'a Results,
}

impl<Results> Interface for Launched<'_, Results> {
    fn add_to(&self, arguments: &mut Arguments) {
        self.kernel.add_arguments(self.pass, self.results, arguments);
    }
}

impl Division {
    /// How many rows or keys a workgroup takes, and how many of the others it loops over at a time.
    pub fn tile(self) -> Option<[usize; 2]> {
        match self {
            Self::RowTiles { rows, keys } => Some([rows, keys]),
            Self::KeyTiles { keys, rows } => Some([keys, rows]),
            Self::KeysOfHead { .. } | Self::Lanes { .. } => None,
        }
    }

    /// Threads that share a row.
    pub fn lanes(self, keys: usize) -> usize {
        let Self::Lanes { threads, held, neighbours } = self else { return 1 };
        keys.div_ceil(held).max(neighbours.min(keys / 4)).next_power_of_two().min(threads)
    }

    /// Workgroups for one split of packed sequences, as `shaders/common/packing.wgsl` counts them.
    fn groups_of_packed(self, problem: &Problem, block: &Block, keys: usize) -> Option<u64> {
        let sequences = problem.packing?.sequences;
        let tiles = |tokens: usize, rows_a_token: usize, tile: usize| {
            let spare = tile - (1 << (rows_a_token | tile).trailing_zeros());
            (tokens * rows_a_token + (sequences + 1) * spare) / tile
        };
        let (heads, tiles) = match (self, &problem.key_places) {
            (Self::RowTiles { rows, .. }, _) => {
                let group = block.heads.len().min(block.group);
                (block.kv_heads().len(), tiles(block.queries.len(), group, rows))
            }
            (Self::KeysOfHead { keys: tile }, &KeyPlaces::Packed { total, .. }) => {
                (block.heads.len(), tiles(total, 1, tile))
            }
            (Self::KeysOfHead { keys: tile }, _) => {
                (block.heads.len(), sequences * keys.div_ceil(tile))
            }
            (Self::KeyTiles { keys: tile, .. }, _) => {
                (block.kv_heads().len(), tiles(keys, 1, tile))
            }
            (Self::Lanes { .. }, _) => return None,
        };
        Some(heads as u64 * tiles as u64)
    }

    /// Workgroups for one split.
    pub fn groups(self, block: &Block, keys: usize) -> u64 {
        let (heads, tiles) = match self {
            Self::RowTiles { rows, .. } => {
                (block.kv_heads(), block.rows_per_kv_head().div_ceil(rows))
            }
            Self::KeyTiles { keys: tile, .. } => (block.kv_heads(), keys.div_ceil(tile)),
            Self::KeysOfHead { keys: tile } => (block.heads.clone(), keys.div_ceil(tile)),
            Self::Lanes { threads, .. } => {
                return block.rows().div_ceil(threads / self.lanes(keys)) as u64;
            }
        };
        (block.batch.len() * heads.len()) as u64 * tiles as u64
    }
}
