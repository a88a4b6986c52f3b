//! The table that says of each tile of pairs whether a mask function hides all, some or none.

use super::bounds::decide;
use super::graph::{Arguments, Function};
use super::lanes::{Evaluator, KeyIndices, PlainCurves, Run, Tables};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::Arc;

pub const SMALLEST_TILE: usize = 64;
/// Tiles grow until the table has no more entries than this, or one tile a head.
const MOST_ENTRIES: usize = 1 << 21;
/// The most queries that one workgroup of a kernel takes.
const WORKGROUP_QUERIES: usize = 256;

bitflags::bitflags! {
    /// What some pairs include. With both it is mixed.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Cover: u32 {
        const VISIBLE = 1;
        const HIDDEN = 2;
    }
}

/// Which tiles of 64 queries by 64 keys a mask function leaves empty, full or mixed, like
/// FlexAttention's `BlockMask`. Kernels skip the empty ones, and evaluate the function only on the
/// mixed ones. Where that would make over 2 million tiles, they are larger.
///
/// [`Attention::find_mask_tiles`](crate::Attention::find_mask_tiles) makes one. Cloning is cheap.
#[derive(Clone, PartialEq)]
pub struct MaskTiles(Arc<Contents>);

#[derive(PartialEq)]
struct Contents {
    function: Arc<Function>,
    tables: Tables,
    grid: TileGrid,
    /// For each sequence and KV head, a row of covers for each tile of queries. Two more columns
    /// have the first and the end of the tiles in each row that are not empty, and two more rows have
    /// the same for each column.
    words: Vec<u32>,
    most_keys: usize,
}

/// How a call's pairs are divided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TileGrid {
    /// Sequences, KV heads, queries and keys, with 1 for the first two if the function ignores them.
    pub lengths: [usize; 4],
    /// Query heads that share each entry.
    pub group: usize,
    /// The queries and the keys of a tile. It is a power of two.
    pub side: usize,
}

impl TileGrid {
    pub fn new(function: &Function, mut lengths: [usize; 4], mut group: usize) -> Self {
        if !function.depends_on(Arguments::BATCH) {
            lengths[0] = 1;
        }
        if !function.depends_on(Arguments::HEAD) {
            (lengths[1], group) = (1, 1);
        }
        let mut grid = Self { lengths, group, side: SMALLEST_TILE };
        let entries = |grid: Self| grid.shape().into_iter().fold(1, usize::saturating_mul);
        while entries(grid) > MOST_ENTRIES && grid.side < lengths[2].max(lengths[3]) {
            grid.side *= 2;
        }
        grid
    }

    /// Along the queries, and along the keys.
    pub fn tiles(&self) -> [usize; 2] {
        [2, 3].map(|axis| self.lengths[axis].div_ceil(self.side))
    }

    /// Of the table's words.
    pub fn shape(&self) -> [usize; 4] {
        let [rows, columns] = self.tiles();
        [self.lengths[0], self.lengths[1], rows + 2, columns + 2]
    }

    fn overlapping(&self, tokens: &Range<usize>) -> Range<usize> {
        let shift = self.side.ilog2();
        tokens.start >> shift..(tokens.end + self.side - 1) >> shift
    }
}

impl MaskTiles {
    /// `first_sequence` is the `b` of the first.
    pub(crate) fn new(
        function: &Arc<Function>,
        tables: Tables,
        grid: TileGrid,
        first_sequence: usize,
    ) -> Self {
        let [_, kv_heads, rows, stride] = grid.shape();
        let mut words = vec![0; grid.shape().iter().product()];
        let of_head = |(index, words): (usize, &mut [u32])| {
            let (b, h) = (first_sequence + index / kv_heads, index % kv_heads * grid.group);
            let survey = Survey { function, tables: &tables, grid, b, heads: h..h + grid.group };
            survey.fill(&mut words[..(rows - 2) * stride]);
            add_extents(grid, words)
        };
        let most_keys = words.par_chunks_mut(rows * stride).enumerate().map(of_head).max();
        let most_keys = most_keys.unwrap_or(0);
        Self(Arc::new(Contents { function: function.clone(), tables, grid, words, most_keys }))
    }

    /// How many tiles are empty, mixed and full.
    pub fn counts(&self) -> [usize; 3] {
        let [.., rows, stride] = self.grid().shape();
        let heads = self.0.words.chunks(rows * stride);
        let covers = heads.flat_map(|head| head.chunks(stride).take(rows - 2));
        let covers = covers.flat_map(|row| &row[..stride - 2]);
        [Cover::HIDDEN, Cover::all(), Cover::VISIBLE]
            .map(|cover| covers.clone().filter(|&&bits| bits == cover.bits()).count())
    }

    pub(crate) fn is_of(&self, function: &Function, grid: TileGrid) -> bool {
        *self.0.function == *function && self.0.grid == grid
    }

    pub(crate) fn tables(&self) -> &Tables {
        &self.0.tables
    }

    pub(crate) fn grid(&self) -> TileGrid {
        self.0.grid
    }

    pub(crate) fn words(&self) -> &[u32] {
        &self.0.words
    }

    /// The most keys from the first to the last that one workgroup's queries may see.
    pub(crate) fn most_keys(&self) -> usize {
        self.0.most_keys
    }

    /// The part of one sequence and KV head.
    pub(crate) fn of_head(&self, sequence: usize, kv_head: usize) -> HeadTiles<'_> {
        let (grid, [sequences, heads, rows, stride]) = (self.grid(), self.grid().shape());
        let first = (sequence % sequences * heads + kv_head % heads) * rows * stride;
        HeadTiles { grid, stride, words: &self.0.words[first..][..rows * stride] }
    }
}

impl std::fmt::Debug for MaskTiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ([empty, mixed, full], side) = (self.counts(), self.grid().side);
        write!(f, "MaskTiles({empty} empty, {mixed} mixed and {full} full, of {side} by {side})")
    }
}

#[derive(Clone, Copy)]
pub struct HeadTiles<'a> {
    pub grid: TileGrid,
    stride: usize,
    words: &'a [u32],
}

impl HeadTiles<'_> {
    pub fn cover(&self, queries: &Range<usize>, keys: &Range<usize>) -> Cover {
        let of_row = |row| &self.words[row * self.stride..][self.grid.overlapping(keys)];
        let words = self.grid.overlapping(queries).flat_map(of_row);
        Cover::from_bits_retain(words.fold(0, |all, bits| all | bits))
    }

    /// It has every key that any of the queries may see.
    pub fn keys_of(&self, queries: &Range<usize>) -> Range<usize> {
        hull(self.grid.overlapping(queries).map(|row| self.keys_of_query(row * self.grid.side)))
    }

    #[inline]
    pub fn keys_of_query(&self, query: usize) -> Range<usize> {
        let end = ((query >> self.grid.side.ilog2()) + 1) * self.stride;
        self.extent([end - 2, end - 1])
    }

    /// It has every query that may see any of the keys.
    pub fn queries_of(&self, keys: &Range<usize>) -> Range<usize> {
        let first = self.words.len() - 2 * self.stride;
        let of_column = |column| self.extent([first + column, first + self.stride + column]);
        hull(self.grid.overlapping(keys).map(of_column))
    }

    fn extent(&self, places: [usize; 2]) -> Range<usize> {
        let [start, end] = places.map(|at| self.words[at] as usize * self.grid.side);
        start..end
    }
}

/// The shortest range that has them all.
pub fn hull(ranges: impl IntoIterator<Item = Range<usize>>) -> Range<usize> {
    let joined = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
    ranges.into_iter().filter(|range| !range.is_empty()).reduce(joined).unwrap_or(0..0)
}

/// Fills one head's last two rows and columns, and returns its [`MaskTiles::most_keys`].
fn add_extents(grid: TileGrid, words: &mut [u32]) -> usize {
    let ([rows, columns], stride) = (grid.tiles(), grid.shape()[3]);
    let (mut of_rows, mut of_columns) = (vec![0..0; rows], vec![0..0; columns]);
    for (row, extent) in of_rows.iter_mut().enumerate() {
        let covers = words[row * stride..][..columns].iter().enumerate();
        for (column, _) in covers.filter(|&(_, &bits)| bits != Cover::HIDDEN.bits()) {
            *extent = hull([extent.clone(), column..column + 1]);
            of_columns[column] = hull([of_columns[column].clone(), row..row + 1]);
        }
        words[row * stride + columns] = extent.start as u32;
        words[row * stride + columns + 1] = extent.end as u32;
    }
    for (column, extent) in of_columns.iter().enumerate() {
        words[rows * stride + column] = extent.start as u32;
        words[(rows + 1) * stride + column] = extent.end as u32;
    }
    let together = (WORKGROUP_QUERIES.div_ceil(grid.side) + 1).min(rows).max(1);
    let widths = of_rows.windows(together).map(|extents| hull(extents.iter().cloned()).len());
    widths.max().unwrap_or(0) * grid.side
}

/// Finds one head's covers. It halves a box of pairs until bounds decide it, and evaluates the
/// function only on the smallest tiles that they do not. So a banded mask takes linear time.
struct Survey<'a> {
    function: &'a Function,
    tables: &'a Tables,
    grid: TileGrid,
    b: usize,
    heads: Range<usize>,
}

impl Survey<'_> {
    fn fill(&self, words: &mut [u32]) {
        const ROWS_IN_A_TASK: usize = 32;
        let (Function { graph, result, .. }, [_, _, queries, keys]) =
            (self.function, self.grid.lengths);
        let tasks = words.par_chunks_mut(ROWS_IN_A_TASK * self.grid.shape()[3]).enumerate();
        tasks.filter(|_| keys > 0).for_each(|(task, words)| {
            let first = task * ROWS_IN_A_TASK * self.grid.side;
            let own = first..queries.min(first + ROWS_IN_A_TASK * self.grid.side);
            let mut evaluator = Evaluator::new(graph, &[*result], self.tables, SMALLEST_TILE);
            self.visit([own, 0..keys], &mut evaluator, (first / self.grid.side, words));
        });
    }

    fn visit(
        &self,
        pairs: [Range<usize>; 2],
        evaluator: &mut Evaluator<'_>,
        (first_row, words): (usize, &mut [u32]),
    ) {
        let [queries, keys] = pairs.clone();
        let indices = [self.b..self.b + 1, self.heads.clone(), queries, keys];
        let longer = usize::from(pairs[1].len() > pairs[0].len());
        let cover = match decide(self.function, self.tables, &indices) {
            Some(true) => Cover::VISIBLE,
            Some(false) => Cover::HIDDEN,
            None if pairs[longer].len() <= SMALLEST_TILE => self.evaluate(&pairs, evaluator),
            None => {
                let Range { start, end } = pairs[longer];
                let middle = start + (end - start).next_power_of_two() / 2;
                for half in [start..middle, middle..end] {
                    let mut part = pairs.clone();
                    part[longer] = half;
                    self.visit(part, evaluator, (first_row, words));
                }
                return;
            }
        };
        for row in self.grid.overlapping(&pairs[0]) {
            let row = &mut words[(row - first_row) * self.grid.shape()[3]..];
            row[self.grid.overlapping(&pairs[1])].iter_mut().for_each(|bits| *bits |= cover.bits());
        }
    }

    fn evaluate(
        &self,
        [queries, keys]: &[Range<usize>; 2],
        evaluator: &mut Evaluator<'_>,
    ) -> Cover {
        let mut cover = Cover::empty();
        for (i, h) in queries.clone().flat_map(|i| self.heads.clone().map(move |h| (i, h))) {
            let (row, first) = ([self.b, h, i].map(|index| index as i32), keys.start as u64);
            let run = Run { row, keys: KeyIndices::From(first), len: keys.len(), scores: &[] };
            evaluator.evaluate(PlainCurves, &run);
            let visible = &evaluator.words(self.function.result)[..keys.len()];
            let (any, all) = visible.iter().fold((0, !0), |(any, all), x| (any | x, all & x));
            cover |= Cover::from_bits_retain((any & 1) | (!all & 2));
            if cover.is_all() {
                break;
            }
        }
        cover
    }
}
