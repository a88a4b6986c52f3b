//! A checked call on the CPU: its inputs, and how it is divided.

use super::grid::Grid;
use super::visibility::Visibility;
use crate::cpu::memory::{Buffer, View};
use crate::cpu::simd::Arithmetic;
use crate::spec::{Inputs, Problem, Request, Tensor};

/// Rows that share each packing of the keys. More would leave too few tasks for many cores.
const TILE_ROWS: usize = 256;
/// The floats of a chunk's keys and values, which stay in the second-level cache.
const CHUNK_FLOATS: usize = 32_768;
/// Given scores are read once, so long runs suit the prefetcher.
const CHUNK_SCORES: usize = 2048;
/// The scores of a tile, which the pass that writes their weights finds still cached.
const TILE_SCORES: usize = 65_536;
/// Keys are split until there are about this many tasks, whatever the number of threads.
const TASKS_TO_FILL: usize = 32;

pub struct Call<'a> {
    pub arithmetic: &'static dyn Arithmetic,
    pub problem: &'a Problem,
    pub inputs: &'a Inputs<Tensor<'a>>,
    pub visibility: Visibility<'a>,
    request: &'a Request<'a>,
}

impl<'a> Call<'a> {
    pub fn new(arithmetic: &'static dyn Arithmetic, request: &'a Request<'a>) -> Self {
        Self::of_problem(arithmetic, request, &request.problem)
    }

    fn of_problem(
        arithmetic: &'static dyn Arithmetic,
        request: &'a Request<'a>,
        problem: &'a Problem,
    ) -> Self {
        let visibility = Visibility::new(request, problem);
        Self { arithmetic, problem, inputs: &request.inputs, visibility, request }
    }

    /// The same tensors under other options.
    pub fn with_problem(&self, problem: &'a Problem) -> Self {
        Self::of_problem(self.arithmetic, self.request, problem)
    }

    /// The query heads of a KV head share tiles, and so their reads of its keys and values.
    pub fn tiles(&self) -> Grid {
        self.tiles_of(self.problem.group())
    }

    pub fn tiles_of(&self, heads_at_once: usize) -> Grid {
        let Problem { heads, queries, keys, head_dim, .. } = *self.problem;
        let rows =
            if head_dim == 0 { (TILE_SCORES / keys.max(1)).min(TILE_ROWS) } else { TILE_ROWS };
        let rows_at_once = (rows / heads_at_once).max(1);
        Grid {
            batch: self.problem.batch(),
            heads: 0..heads,
            heads_at_once,
            rows: 0..queries,
            rows_at_once,
        }
    }

    /// A task for each chunk of keys of each of `heads`.
    pub fn chunks_of(&self, heads: usize) -> Grid {
        let rows = 0..self.problem.keys;
        Grid {
            batch: self.problem.batch(),
            heads: 0..heads,
            heads_at_once: 1,
            rows,
            rows_at_once: self.chunk_keys(),
        }
    }

    /// How many keys the tile loop takes at a time.
    pub fn chunk_keys(&self) -> usize {
        match self.problem.head_dim + self.problem.value_dim {
            0 => CHUNK_SCORES,
            features => (CHUNK_FLOATS / features / 64 * 64).clamp(64, 512),
        }
    }

    /// The most ways that a tile's keys are split.
    pub fn splits(&self) -> usize {
        TASKS_TO_FILL.div_ceil(self.tiles().tasks().max(1))
    }

    /// The first `rows` of a buffer, as columns.
    pub fn transposed(&self, from: &Buffer, rows: usize) -> Buffer {
        let mut to = Buffer::staggered(from.stride, rows);
        let stride = to.stride;
        self.arithmetic.transpose(from.matrix(), rows, &mut to, stride);
        to
    }

    pub fn query_length(&self, batch: usize) -> usize {
        self.request.query_length(batch)
    }

    /// A sequence's part of a tensor that has heads, rows and columns.
    pub fn view(&self, tensor: &'a Option<Tensor<'a>>, batch: usize) -> Option<View<'a>> {
        Some(View::new(tensor.as_ref()?, &self.problem.batch_shape, batch))
    }

    /// A sequence's values, by head and query, of a tensor that broadcasts to `[B, H, Nq]`.
    pub fn per_row(
        &self,
        tensor: &'a Option<Tensor<'a>>,
        batch: usize,
        default: f32,
    ) -> impl Fn(usize, usize) -> f32 + use<'a> {
        let (last, outer) = self.problem.batch_shape.split_last().expect("a batch axis");
        let view = tensor.as_ref().map(|tensor| View::new(tensor, outer, batch / last));
        move |head, query| view.map_or(default, |view| view.at(batch % last, head, query))
    }

    /// The values of a tensor with one for each head.
    pub fn per_head(
        &self,
        tensor: &'a Option<Tensor<'a>>,
        default: f32,
    ) -> impl Fn(usize) -> f32 + use<'a> {
        let view = tensor.as_ref().map(|tensor| View::new(tensor, &[], 0));
        move |head| view.map_or(default, |view| view.at(0, 0, head))
    }

    pub fn sinks(&self) -> impl Fn(usize) -> f32 + use<'a> {
        self.per_head(&self.inputs.sink, self.problem.options.sink())
    }
}
