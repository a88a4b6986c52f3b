//! A checked call on the CPU: its inputs, and how it is divided.

use super::grid::{Grid, Region, Span};
use super::keys::{Keys, Places};
use super::sequence::Sequence;
use super::tile::STRIP_ROWS;
use super::visibility::Visibility;
use crate::cpu::memory::{Buffer, KeyMap, KeyStore, KeyTensor, Pages, View};
use crate::cpu::simd::{Arithmetic, LANES, Upcoming};
use crate::functions::lanes::Tables;
use crate::spec::{Dropout, Inputs, KeyPlaces, Problem, Request, Tensor};
use ndarray::Axis;
use std::sync::OnceLock;

/// Rows that share each packing of the keys. More would leave too few tasks for many cores.
pub const TILE_ROWS: usize = 256;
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
    /// Those that the score function reads.
    pub score_tables: Tables,
    pub dropout: Option<Dropout>,
    request: &'a Request<'a>,
    keys_and_values: [Option<KeyTensor<'a>>; 2],
    splits: OnceLock<usize>,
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
        let (inputs, visibility) = (&request.inputs, Visibility::new(request, problem));
        let keys_and_values = [(&inputs.k, &inputs.k_scale), (&inputs.v, &inputs.v_scale)]
            .map(|(numbers, scales)| Some(KeyTensor::new(numbers.as_ref()?, scales.as_ref())));
        let score = problem.options.score_function.as_ref();
        Self {
            arithmetic,
            problem,
            inputs,
            visibility,
            score_tables: score.map(|score| request.tables_of(&score.function)).unwrap_or_default(),
            dropout: request.dropout(),
            request,
            keys_and_values,
            splits: OnceLock::new(),
        }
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
        let span = |sequence| Span { sequence, batch: 0, rows: self.sequence(sequence).query_rows };
        Grid {
            batch: self.problem.batch(),
            heads: 0..self.problem.heads,
            heads_at_once,
            rows: 0..self.problem.queries,
            rows_at_once: self.queries_at_once(heads_at_once),
            spans: self.problem.packing.map(|packing| (0..=packing.sequences).map(span).collect()),
            work: self.work_over(self.problem.keys),
        }
    }

    /// A [grid's work](Grid::work), where no query sees more than so many keys.
    pub fn work_over(&self, keys: usize) -> f64 {
        let problem = self.problem;
        // Reading a key costs about as much as four rows do, and a weight as much as 32 features.
        let rows =
            problem.rows() as f64 + 4.0 * problem.sequences() as f64 * problem.kv_heads as f64;
        rows * (keys + LANES) as f64 * (problem.head_dim + problem.value_dim + 32) as f64
    }

    /// In a tile of so many heads.
    pub fn queries_at_once(&self, heads: usize) -> usize {
        let Problem { keys, head_dim, .. } = *self.problem;
        let rows =
            if head_dim == 0 { (TILE_SCORES / keys.max(1)).min(TILE_ROWS) } else { TILE_ROWS };
        (rows / heads).max(1)
    }

    /// A task for each chunk of keys of each of `heads`.
    pub fn chunks_of(&self, heads: usize) -> Grid {
        let sequences = self.problem.sequences();
        let grid = Grid {
            batch: sequences,
            heads: 0..heads,
            heads_at_once: 1,
            rows: 0..self.problem.keys,
            rows_at_once: self.chunk_keys(),
            spans: None,
            work: self.work_over(self.problem.keys),
        };
        let KeyPlaces::Packed { total, .. } = self.problem.key_places else { return grid };
        let span = |sequence| Span { sequence, batch: 0, rows: self.sequence(sequence).key_rows };
        Grid { batch: 1, rows: 0..total, spans: Some((0..sequences).map(span).collect()), ..grid }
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
        *self.splits.get_or_init(|| {
            let Some(packing) = self.problem.packing else {
                return splits_among(self.tiles().tasks());
            };
            let at_once = self.queries_at_once(self.problem.group());
            let down = (0..packing.sequences).map(|at| self.sequence(at).queries.div_ceil(at_once));
            splits_among(down.sum::<usize>() * self.problem.kv_heads)
        })
    }

    /// The first `rows` of a buffer, as columns.
    pub fn transposed(&self, from: &Buffer, rows: usize) -> Buffer {
        let mut to = Buffer::staggered(from.stride, rows);
        let stride = to.stride;
        self.arithmetic.transpose(from.matrix(), rows, &mut to, stride);
        to
    }

    pub fn sequence(&self, index: usize) -> Sequence {
        Sequence::new(self.request, index)
    }

    /// Those of a sequence's keys that `k` and `v` hold, for one KV head.
    pub fn keys(&self, index: usize, head: usize) -> Keys<'_> {
        let (Sequence { key_rows, keys, .. }, mut held) =
            (self.sequence(index), self.problem.held_keys.clone());
        let (pages, first_slot) = match self.problem.key_places {
            KeyPlaces::Paged { page_size, .. } if keys > 0 => {
                let table = self.inputs.page_table.as_ref().and_then(|all| all.as_array().ok());
                let row = table.expect("checked").index_axis_move(Axis(0), index);
                (Pages::Listed { pages: row.into_dimensionality().expect("checked"), page_size }, 0)
            }
            KeyPlaces::Packed { held: ref rows, .. } => {
                let key = |row: usize| row.clamp(key_rows.start, key_rows.end) - key_rows.start;
                held = key(rows.start)..key(rows.end);
                (Pages::One(0), key_rows.start.saturating_sub(rows.start))
            }
            _ => (Pages::One(index), 0),
        };
        let [k, v] =
            self.keys_and_values.each_ref().map(|all| Some(all.as_ref()? as &dyn KeyStore));
        let map = KeyMap { pages, first_key: held.start, first_slot };
        Keys { k, v, head, held, map, places: Places::After(0) }
    }

    /// Has the products of one tile fetch the next one's queries, and its first keys and values if they
    /// are others.
    pub fn look_ahead(&self, present: &Region, next: &Region) {
        // With so little to compute, there is no time to hide a wait in.
        if present.heads.len() * present.rows.len() <= STRIP_ROWS || self.inputs.k.is_none() {
            return;
        }
        Upcoming::with(|upcoming| {
            if (next.sequence, next.heads.start) != (present.sequence, present.heads.start) {
                let Keys { head, held, map, .. } =
                    self.keys(next.sequence, next.heads.start / self.problem.group());
                // Past a sequence's length, its page table may hold anything.
                let end = held.end.min(self.sequence(next.sequence).keys).max(held.start);
                let first = held.start..end.min(held.start + self.chunk_keys());
                for tensor in self.keys_and_values.iter().flatten().rev() {
                    let runs = map.runs(&first).filter_map(|run| tensor.footprint(head, run));
                    runs.for_each(|rows| upcoming.add(rows));
                }
            }
            let q = self.view(&self.inputs.q, next.sequence);
            let queries =
                next.heads.clone().filter_map(|head| q?.footprint(head, next.rows.clone()));
            queries.for_each(|rows| upcoming.add(rows));
        });
    }

    /// A sequence's part of a tensor that has heads, rows and columns. Packed ones share theirs.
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

/// The most ways that the keys of each of so many tiles are split.
pub fn splits_among(tiles: usize) -> usize {
    TASKS_TO_FILL.div_ceil(tiles.max(1))
}
