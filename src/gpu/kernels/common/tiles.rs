//! What the kernels that use `shaders/common/tiles.wgsl` take.

use super::{KeyStorage, OnlineSoftmax};
use crate::gpu::dispatch::{Input, Pass, interface};
use crate::spec::Problem;

/// Whether a KV head has so few that reading K and V is most of the cost, and low tiles suit it.
pub fn has_few_rows(problem: &Problem) -> bool {
    problem.rows_per_kv_head() <= 32
}

interface! {
    /// In a kernel that loops over queries, `tile_rows` counts keys and `tile_keys` queries.
    pub struct TileSize {
        constants {
            tile_rows: usize,
            tile_keys: usize,
        }
    }
}

interface! {
    /// The two operands of the scores.
    pub struct QueriesAndKeys {
        bindings {
            q: Option<Input>,
            k: Option<Input>,
        }
        params {
            /// A compiler cannot unroll a loop that counts to this.
            dynamic_head_dim: usize,
        }
        constants {
            key_quads: usize,
        }
    }
}

impl QueriesAndKeys {
    pub fn new(pass: &Pass<'_>) -> Self {
        let head_dim = pass.call.problem.head_dim;
        Self {
            q: pass.call.q.map(|q| Input::of_rows(pass.block.rows_of(q)).in_quads()),
            k: KeyStorage::plain(pass, pass.call.k),
            dynamic_head_dim: head_dim,
            key_quads: head_dim.div_ceil(4),
        }
    }
}

interface! {
    /// The features of `v` and `out`: 0 where no values are summed.
    pub struct ValueSize {
        params {
            /// A compiler cannot unroll a loop that counts to this.
            dynamic_value_dim: usize,
        }
        constants {
            value_dim: usize,
            value_quads: usize,
        }
    }
}

impl ValueSize {
    pub fn new(value_dim: usize) -> Self {
        Self { dynamic_value_dim: value_dim, value_dim, value_quads: value_dim.div_ceil(4) }
    }
}

interface! {
    /// What every forward attention kernel reads.
    pub struct ForwardPass {
        bindings {
            v: Option<Input>,
        }
        shared {
            operands: QueriesAndKeys,
            softmax: OnlineSoftmax,
        }
    }
}

impl ForwardPass {
    pub fn new(pass: &Pass<'_>) -> Self {
        Self {
            v: KeyStorage::plain(pass, pass.call.v),
            operands: QueriesAndKeys::new(pass),
            softmax: OnlineSoftmax::new(pass),
        }
    }
}
