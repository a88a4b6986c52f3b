//! The one tile loop: from a tile of rows and a chunk of keys to logits. Every pass is built on it.
//!
//! A chunk's keys are transposed once for all the tile's rows. The rows then go a strip at a time,
//! small enough for its logits to stay in the first-level cache until their user is done with them.

use super::buffer::Buffer;
use super::call::{Call, Sight};
use super::grid::Place;
use super::simd::{Joining, LANES, Product, Shaping, padded};
use super::view::View;
use crate::spec::hiding_value;
use std::f32::consts::LOG2_E;
use std::ops::Range;

pub const STRIP_ROWS: usize = 24;
const HIDDEN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy)]
pub struct Row {
    pub head: usize,
    pub query: usize,
    pub sight: Sight,
    pub temperature: f32,
    pub sink: f32,
    slope: f32,
    /// The highest bias that hides a key.
    floor: f32,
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
    pub fn new(call: &'a Call<'a>, place: &Place) -> Self {
        let (Call { problem, inputs, .. }, batch) = (call, place.batch);
        let temperatures =
            call.per_row(&inputs.temperature, batch, problem.options.temperature.unwrap_or(1.0));
        let (sights, sinks, slopes) =
            (call.sights(batch), call.sinks(), call.per_head(&inputs.alibi, 0.0));
        let row = |(head, query)| {
            let (sight, temperature) = (sights(query), temperatures(head, query));
            let floor = call.hiding.floor(batch, head, query);
            Row { head, query, sight, temperature, sink: sinks(head), slope: slopes(head), floor }
        };
        let rows: Vec<_> = place.each_row().map(row).collect();

        Self {
            call,
            batch,
            q: gather(call.view(&inputs.q, batch), place, problem.head_dim),
            rows,
            keys: Keys {
                k: call.view(&inputs.k, batch),
                v: call.view(&inputs.v, batch),
                head: place.heads.start / problem.group(),
                held: problem.held_keys.clone(),
                evicted: 0,
            },
            kept_keys: call.kept_keys(batch),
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
    pub fn sweep(&self, chunk: &Range<usize>, mut visit: impl FnMut(&mut Strip<'_>)) {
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
                self.shape(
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
            joining: Joining::Scaled(scale),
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
        self.call.seen(self.batch, self.rows[rows].iter().map(|row| row.sight), keys)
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
            for (bias, &mask) in bias.iter_mut().zip(spare.iter()) {
                *bias = if mask == 0.0 { HIDDEN } else { *bias };
            }
        }
        !self.rows[rows.clone()]
            .iter()
            .enumerate()
            .all(|(index, row)| bias.row(index)[..keys.len()].iter().all(|&bias| bias <= row.floor))
    }

    fn shape(
        &self,
        row: &Row,
        keys: &Range<usize>,
        logits: &mut [f32],
        bias: Option<&[f32]>,
        slopes: &mut [f32],
    ) {
        let Call { arithmetic, problem, inputs, .. } = self.call;
        let shaping = Shaping {
            given_scale: self.scores.map(|_| problem.scale() as f32),
            softcap: problem.options.softcap,
            lowest_score: hiding_value(problem.dtype),
            bias,
            floor: row.floor,
            alibi: inputs
                .alibi
                .as_ref()
                .map(|_| (row.slope, (row.sight.position - keys.start as i64) as i32)),
        };
        if !matches!(
            shaping,
            Shaping { given_scale: None, softcap: None, bias: None, alibi: None, .. }
        ) {
            arithmetic.shape(&shaping, logits, slopes);
        }
        let column = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
        let window_start = column(row.sight.window_start);
        let [behind, ahead] = [
            column(self.kept_keys).min(window_start)..window_start,
            column(row.sight.end)..logits.len(),
        ];
        logits[behind].fill(HIDDEN);
        logits[ahead].fill(HIDDEN);
    }
}

/// A box's rows of `q` or `d_out`, padded, in the order of the tile's.
pub fn gather(view: Option<View<'_>>, place: &Place, features: usize) -> Buffer {
    if let (Some(view), 1) = (view, place.heads.len()) {
        return view.rows(place.heads.start, place.rows.clone(), features);
    }
    let mut buffer = Buffer::zeros(place.heads.len() * place.rows.len(), padded(features));
    for (index, (head, row)) in place.each_row().enumerate() {
        view.iter()
            .for_each(|view| view.read(head, row, 0, &mut buffer.row_mut(index)[..features]));
    }
    buffer
}
