//! The one tile loop: from a tile of rows and a chunk of keys to logits. Every pass is built on it.
//!
//! A chunk's keys are transposed once for all the tile's rows. The rows then go a strip at a time,
//! small enough for its logits to stay in the first-level cache until their user is done with them.

use super::call::Call;
use super::grid::Region;
use super::keys::{Columns, Keys, Places};
use super::visibility::{Band, Visibility};
use crate::cpu::memory::{Buffer, KeyStore, View};
use crate::cpu::simd::{Accumulation, LANES, LogitOptions, Product, padded};
use std::f32::consts::LOG2_E;
use std::ops::Range;

pub const STRIP_ROWS: usize = 24;

#[derive(Clone, Copy)]
pub struct Row {
    pub head: usize,
    /// Along the token axis.
    pub query: usize,
    pub band: Band,
    /// Where the query stands in its whole sequence, or in a cache's whole stream.
    pub position: i64,
    pub temperature: f32,
    pub sink: f32,
    pub slope: f32,
    /// The highest bias that hides a key.
    pub bias_cutoff: f32,
}

impl Row {
    /// Those of a region, in the order of a tile's.
    pub fn each_of(
        call: &Call<'_>,
        region: &Region,
        bands: impl Fn(usize) -> Band,
    ) -> impl Iterator<Item = Self> {
        let (Call { problem, inputs, .. }, sequence) = (call, region.sequence);
        let temperatures =
            call.per_row(&inputs.temperature, sequence, problem.options.temperature.unwrap_or(1.0));
        let (sinks, slopes) = (call.sinks(), call.per_head(&inputs.alibi, 0.0));
        region.each_row().map(move |(head, query)| {
            let band = bands(query);
            Self {
                head,
                query,
                band,
                position: band.position,
                temperature: temperatures(head, query),
                sink: sinks(head),
                slope: slopes(head),
                bias_cutoff: call.visibility.bias_cutoff(sequence, head, query),
            }
        })
    }

    pub fn sharpness(&self) -> f32 {
        LOG2_E / self.temperature
    }
}

/// Rows that share their keys.
pub struct Tile<'a> {
    pub call: &'a Call<'a>,
    pub sequence: usize,
    pub rows: Vec<Row>,
    pub q: Buffer,
    pub keys: Keys<'a>,
    pub mask: Option<Columns<'a>>,
    pub bias: Option<Columns<'a>>,
    scores: Option<Columns<'a>>,
    kept_keys: usize,
    lowest_score: f32,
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
        let (problem, sequence) = (call.problem, region.sequence);
        let rows = Row::each_of(call, region, call.visibility.bands(sequence)).collect();
        let q = gather(call.view(&call.inputs.q, sequence), region, problem.head_dim);
        let keys = call.keys(sequence, region.heads.start / problem.group());
        Self::of_rows(call, sequence, rows, q, keys)
    }

    pub fn of_rows(
        call: &'a Call<'a>,
        sequence: usize,
        rows: Vec<Row>,
        q: Buffer,
        keys: Keys<'a>,
    ) -> Self {
        let [mask, bias, scores] = [&call.inputs.mask, &call.inputs.bias, &call.inputs.scores]
            .map(|tensor| call.view(tensor, sequence).map(Columns::OfEveryKey));
        let (kept_keys, lowest_score) =
            (call.visibility.kept_keys(sequence), call.visibility.lowest_score());
        Self { call, sequence, rows, q, keys, mask, bias, scores, kept_keys, lowest_score }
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

    /// A chunk of `k` or `v`. Copying pays even where the rows are f32 and padded already, since it
    /// reads memory in order, which the products do not.
    pub fn read(&self, store: &dyn KeyStore, chunk: &Range<usize>, features: usize) -> Buffer {
        let mut to = Buffer::new(chunk.len(), padded(features));
        store.find(self.keys.head, &self.keys.map, chunk, &mut |stored| {
            self.call.arithmetic.unpack(stored, &mut to);
        });
        to
    }

    /// The same with a row for each feature. Keys that need converting go a few at a time, through
    /// the first-level cache.
    pub fn transposed(
        &self,
        store: &dyn KeyStore,
        chunk: &Range<usize>,
        features: usize,
    ) -> Buffer {
        let mut to = Buffer::staggered(padded(features), chunk.len());
        let (arithmetic, stride) = (self.call.arithmetic, to.stride);
        store.find(self.keys.head, &self.keys.map, chunk, &mut |stored| {
            let at_once = if stored.are_unpacked_already() { chunk.len() } else { LANES };
            let mut few = Buffer::new(at_once, padded(features));
            for first in (0..chunk.len()).step_by(at_once) {
                let keys = at_once.min(chunk.len() - first);
                arithmetic.unpack(stored, &mut few[..keys * padded(features)]);
                arithmetic.transpose(few.matrix(), keys, &mut to[first..], stride);
            }
        });
        to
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
        columns: Option<Columns<'_>>,
        rows: &Range<usize>,
        keys: &Range<usize>,
        to: &mut Buffer,
    ) {
        for (index, row) in self.rows[rows.clone()].iter().enumerate() {
            let to = &mut to.row_mut(index)[..keys.len()];
            match columns {
                Some(columns) => columns.read([row.head, row.query], keys, &self.keys.places, to),
                None => to.fill(0.0),
            }
        }
    }

    /// Raises each row's element of `highest` to the highest finite bias of a key that it may see.
    pub fn raise_to_biases(&self, highest: &mut [f32]) {
        let [mut bias, mut spare] = [(); 2].map(|()| Buffer::new(1, self.call.chunk_keys()));
        for keys in self.chunks() {
            for (index, (row, highest)) in self.rows.iter().zip(&mut *highest).enumerate() {
                self.read_bias(&(index..index + 1), &keys, &mut bias, &mut spare);
                let bias = &mut bias[..keys.len()];
                row.band.hide_the_rest(self.kept_keys, &keys, bias);
                *highest = bias.iter().filter(|x| x.is_finite()).fold(*highest, |a, &b| a.max(b));
            }
        }
    }

    fn seen(&self, rows: Range<usize>, keys: &Range<usize>) -> [Range<usize>; 2] {
        self.call.visibility.seen(self.sequence, self.rows[rows].iter().map(|row| row.band), keys)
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
        let (has_alibi, places) = (inputs.alibi.is_some(), &self.keys.places);
        let options = LogitOptions {
            given_scale: self.scores.map(|_| problem.scale() as f32),
            softcap: problem.options.softcap,
            lowest_score: self.lowest_score,
            bias,
            bias_cutoff: row.bias_cutoff,
            alibi: (has_alibi && matches!(places, Places::After(_)))
                .then(|| (row.slope, (row.band.position - keys.start as i64) as i32)),
        };
        if !matches!(
            options,
            LogitOptions { given_scale: None, softcap: None, bias: None, alibi: None, .. }
        ) {
            arithmetic.to_logits(&options, logits, slopes);
        }
        if let (true, Places::Listed(places)) = (has_alibi, places) {
            for (logit, &place) in logits.iter_mut().zip(&places[keys.clone()]) {
                *logit -= (row.position - place as i64).abs() as f32 * row.slope;
            }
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
    (sequence, heads, keys): (usize, Range<usize>, &Range<usize>),
    mut visit: impl FnMut(&Tile<'_>, &Region, &[T]),
) {
    let (problem, queries) = (call.problem, call.visibility.queries_that_see(sequence, keys));
    let batch = if problem.packing.is_some() { 0 } else { sequence };
    let at_once = call.queries_at_once(heads.len().max(1));
    for first in queries.clone().step_by(at_once).filter(|_| !heads.is_empty()) {
        let region = Region {
            sequence,
            heads: heads.clone(),
            rows: first..queries.end.min(first + at_once),
        };
        let of_row =
            |(head, query)| per_row[(batch * problem.heads + head) * problem.queries + query];
        visit(
            &Tile::new(call, &region),
            &region,
            &region.each_row().map(of_row).collect::<Vec<_>>(),
        );
    }
}
