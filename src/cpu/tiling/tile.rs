//! The one tile loop: from a tile of rows and a chunk of keys to logits. Every pass is built on it.
//!
//! A chunk's keys are transposed once for all the tile's rows. The rows then go a strip at a time,
//! small enough for its logits to stay in the first-level cache until their user is done with them.

use super::call::Call;
use super::grid::Region;
use super::visibility::{Band, Visibility};
use crate::cpu::memory::{Buffer, View};
use crate::cpu::simd::{Accumulation, LANES, LogitOptions, Product, padded};
use std::f32::consts::LOG2_E;
use std::ops::Range;

pub const STRIP_ROWS: usize = 24;

#[derive(Clone, Copy)]
pub struct Row {
    pub head: usize,
    pub query: usize,
    pub band: Band,
    /// Where the query stands in its whole sequence, or in a cache's whole stream.
    pub position: i64,
    pub temperature: f32,
    pub sink: f32,
    slope: f32,
    /// The highest bias that hides a key.
    bias_cutoff: f32,
}

impl Row {
    pub fn sharpness(&self) -> f32 {
        LOG2_E / self.temperature
    }
}

/// Some keys and their values.
#[derive(Clone)]
pub struct Keys<'a> {
    /// None for given scores.
    pub k: Option<View<'a>>,
    pub v: Option<View<'a>>,
    pub head: usize,
    /// The indices of the views' rows.
    pub held: Range<usize>,
    /// How many tokens a cache has dropped before these.
    pub evicted: u64,
}

impl Keys<'_> {
    /// A chunk of `k` or `v`.
    pub fn read(&self, view: View<'_>, chunk: &Range<usize>, features: usize) -> Buffer {
        view.rows(self.head, chunk.start - self.held.start..chunk.end - self.held.start, features)
    }
}

/// Rows that share their keys.
pub struct Tile<'a> {
    pub call: &'a Call<'a>,
    pub batch: usize,
    pub rows: Vec<Row>,
    pub q: Buffer,
    pub keys: Keys<'a>,
    kept_keys: usize,
    lowest_score: f32,
    scores: Option<View<'a>>,
    mask: Option<View<'a>>,
    bias: Option<View<'a>>,
}

/// Some rows' logits. Hidden keys and padding are -inf.
pub struct Strip<'a> {
    /// In the tile.
    pub rows: Range<usize>,
    /// They start a whole number of vectors into the chunk.
    pub keys: Range<usize>,
    pub logits: &'a mut Buffer,
    /// The softcap's derivative, if there is one.
    pub slopes: Option<&'a Buffer>,
}

impl Strip<'_> {
    /// Each row's index in the tile, and its padded logits.
    pub fn each_row(&mut self) -> impl Iterator<Item = (usize, &mut [f32])> {
        let (width, stride) = (padded(self.keys.len()), self.logits.stride);
        self.rows.clone().zip(self.logits.chunks_mut(stride).map(move |row| &mut row[..width]))
    }
}

impl<'a> Tile<'a> {
    pub fn new(call: &'a Call<'a>, region: &Region) -> Self {
        let (Call { problem, inputs, .. }, batch) = (call, region.batch);
        let temperatures =
            call.per_row(&inputs.temperature, batch, problem.options.temperature.unwrap_or(1.0));
        let (bands, sinks, slopes) =
            (call.visibility.bands(batch), call.sinks(), call.per_head(&inputs.alibi, 0.0));
        let row = |(head, query)| {
            let (band, temperature) = (bands(query), temperatures(head, query));
            let bias_cutoff = call.visibility.bias_cutoff(batch, head, query);
            Row {
                head,
                query,
                band,
                position: band.position,
                temperature,
                sink: sinks(head),
                slope: slopes(head),
                bias_cutoff,
            }
        };
        let rows: Vec<_> = region.each_row().map(row).collect();

        Self {
            call,
            batch,
            q: gather(call.view(&inputs.q, batch), region, problem.head_dim),
            rows,
            keys: Keys {
                k: call.view(&inputs.k, batch),
                v: call.view(&inputs.v, batch),
                head: region.heads.start / problem.group(),
                held: problem.held_keys.clone(),
                evicted: 0,
            },
            kept_keys: call.visibility.kept_keys(batch),
            lowest_score: call.visibility.lowest_score(),
            scores: call.view(&inputs.scores, batch),
            mask: call.view(&inputs.mask, batch),
            bias: call.view(&inputs.bias, batch),
        }
    }

    /// The chunks that position does not hide from every row.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + Clone + Send + use<> {
        let (seen, len) = (self.seen_by_any(), self.call.chunk_keys());
        seen.into_iter().flat_map(move |keys| {
            keys.clone().step_by(len).map(move |first| first..keys.end.min(first + len))
        })
    }

    /// The kept keys and the window's that position lets any row see.
    pub fn seen_by_any(&self) -> [Range<usize>; 2] {
        self.seen(0..self.rows.len(), &self.keys.held)
    }

    /// Gives `visit` each strip that may see any key of the chunk.
    pub fn each_strip(&self, chunk: &Range<usize>, mut visit: impl FnMut(&mut Strip<'_>)) {
        let (call, height) = (self.call, STRIP_ROWS.min(self.rows.len()));
        let (has_softcap, has_bias) =
            (call.problem.options.softcap.is_some(), self.mask.or(self.bias).is_some());
        let [mut logits, mut slopes, mut bias] = [true, has_softcap, has_bias]
            .map(|is_used| Buffer::staggered(if is_used { height } else { 0 }, chunk.len()));
        let mut transposed = None;

        for first in (0..self.rows.len()).step_by(STRIP_ROWS) {
            let rows = first..self.rows.len().min(first + STRIP_ROWS);
            let seen = self.seen(rows.clone(), chunk).into_iter().filter(|keys| !keys.is_empty());
            let Some(hull) = seen.reduce(|kept, window| kept.start..window.end) else { continue };
            let keys = hull.start - (hull.start - chunk.start) % LANES..hull.end;
            if has_bias && !self.read_bias(&rows, &keys, &mut bias, &mut logits) {
                continue;
            }
            match self.keys.k {
                Some(k) => {
                    let k = transposed
                        .get_or_insert_with(|| self.transposed(k, chunk, call.problem.head_dim));
                    self.multiply(
                        &self.q,
                        k,
                        call.problem.head_dim,
                        call.problem.scale() as f32,
                        (&rows, &keys, chunk),
                        &mut logits,
                    );
                }
                None => self.read_pairs(self.scores, &rows, &keys, &mut logits),
            }
            let mut strip = Strip { rows, keys: keys.clone(), logits: &mut logits, slopes: None };
            for (index, logits) in strip.each_row() {
                let slopes = if has_softcap { slopes.row_mut(index - first) } else { &mut [] };
                self.scores_to_logits(
                    &self.rows[index],
                    &keys,
                    logits,
                    has_bias.then(|| bias.row(index - first)),
                    slopes,
                );
            }
            visit(&mut Strip { slopes: has_softcap.then_some(&slopes), ..strip });
        }
    }

    /// A chunk of `k` or `v`, with a row for each feature.
    pub fn transposed(&self, view: View<'_>, chunk: &Range<usize>, features: usize) -> Buffer {
        self.call.transposed(&self.keys.read(view, chunk, features), chunk.len())
    }

    /// The dot products of a strip's rows of `vectors` with its keys' columns of `transposed`.
    pub fn multiply(
        &self,
        vectors: &Buffer,
        transposed: &Buffer,
        depth: usize,
        scale: f32,
        (rows, keys, chunk): (&Range<usize>, &Range<usize>, &Range<usize>),
        to: &mut Buffer,
    ) {
        let product = Product {
            a: vectors.matrix().starting_at(rows.start, 0),
            b: transposed.matrix().starting_at(0, keys.start - chunk.start),
            rows: rows.len(),
            depth,
            columns: padded(keys.len()),
            accumulation: Accumulation::Scaled(scale),
        };
        let stride = to.stride;
        self.call.arithmetic.multiply(&product, to, stride);
    }

    /// A strip's part of a tensor that has an element for each query and key, or zeros.
    pub fn read_pairs(
        &self,
        view: Option<View<'_>>,
        rows: &Range<usize>,
        keys: &Range<usize>,
        to: &mut Buffer,
    ) {
        for (index, row) in self.rows[rows.clone()].iter().enumerate() {
            let to = &mut to.row_mut(index)[..keys.len()];
            match view {
                Some(view) => view.read(row.head, row.query, keys.start, to),
                None => to.fill(0.0),
            }
        }
    }

    fn seen(&self, rows: Range<usize>, keys: &Range<usize>) -> [Range<usize>; 2] {
        self.call.visibility.seen(self.batch, self.rows[rows].iter().map(|row| row.band), keys)
    }

    /// Joins the mask to the bias, and says whether they leave any key visible.
    fn read_bias(
        &self,
        rows: &Range<usize>,
        keys: &Range<usize>,
        bias: &mut Buffer,
        spare: &mut Buffer,
    ) -> bool {
        self.read_pairs(self.bias, rows, keys, bias);
        if self.mask.is_some() {
            self.read_pairs(self.mask, rows, keys, spare);
            Visibility::fold_mask_into_bias(spare, bias);
        }
        !self.rows[rows.clone()].iter().enumerate().all(|(index, row)| {
            bias.row(index)[..keys.len()].iter().all(|&bias| bias <= row.bias_cutoff)
        })
    }

    fn scores_to_logits(
        &self,
        row: &Row,
        keys: &Range<usize>,
        logits: &mut [f32],
        bias: Option<&[f32]>,
        slopes: &mut [f32],
    ) {
        let Call { arithmetic, problem, inputs, .. } = self.call;
        let options = LogitOptions {
            given_scale: self.scores.map(|_| problem.scale() as f32),
            softcap: problem.options.softcap,
            lowest_score: self.lowest_score,
            bias,
            bias_cutoff: row.bias_cutoff,
            alibi: inputs
                .alibi
                .as_ref()
                .map(|_| (row.slope, (row.band.position - keys.start as i64) as i32)),
        };
        if !matches!(
            options,
            LogitOptions { given_scale: None, softcap: None, bias: None, alibi: None, .. }
        ) {
            arithmetic.to_logits(&options, logits, slopes);
        }
        row.band.hide_the_rest(self.kept_keys, keys, logits);
    }
}

/// A region's rows of `q` or `d_out`, padded, in the order of the tile's.
pub fn gather(view: Option<View<'_>>, region: &Region, features: usize) -> Buffer {
    if let (Some(view), 1) = (view, region.heads.len()) {
        return view.rows(region.heads.start, region.rows.clone(), features);
    }
    let mut buffer = Buffer::zeros(region.heads.len() * region.rows.len(), padded(features));
    for (index, (head, row)) in region.each_row().enumerate() {
        view.iter()
            .for_each(|view| view.read(head, row, 0, &mut buffer.row_mut(index)[..features]));
    }
    buffer
}

/// For a pass that holds a chunk of keys: gives `visit` each tile of these heads that may see any of
/// `keys`, and that tile's share of `per_row`, which has an element for each row of the call.
pub fn each_tile_that_sees<T: Copy>(
    call: &Call<'_>,
    per_row: &[T],
    (batch, heads, keys): (usize, Range<usize>, &Range<usize>),
    mut visit: impl FnMut(&Tile<'_>, &Region, &[T]),
) {
    let (problem, queries) = (call.problem, call.visibility.queries_that_see(batch, keys));
    let at_once = call.tiles_of(heads.len().max(1)).rows_at_once;
    for first in queries.clone().step_by(at_once).filter(|_| !heads.is_empty()) {
        let region =
            Region { batch, heads: heads.clone(), rows: first..queries.end.min(first + at_once) };
        let of_row =
            |(head, query)| per_row[(batch * problem.heads + head) * problem.queries + query];
        visit(
            &Tile::new(call, &region),
            &region,
            &region.each_row().map(of_row).collect::<Vec<_>>(),
        );
    }
}
