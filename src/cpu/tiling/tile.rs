//! The one tile loop: from a tile of rows and a chunk of keys to logits. Every pass is built on it.
//!
//! A chunk's keys are transposed once for all the tile's rows. The rows then go a strip at a time,
//! small enough for its logits to stay in the first-level cache until their user is done with them.

use super::call::Call;
use super::grid::Region;
use super::keys::{Columns, Keys, Places};
use super::mask_function::{MaskFunction, StripMask};
use super::reading::FEW_ROWS;
use super::score_function::StripScores;
use super::visibility::{Band, Visibility};
use super::walking::gather;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Dropping, LANES, LogitOptions, padded};
use crate::functions::{Leaf, hull};
use crate::spec::Inputs;
use std::f32::consts::LOG2_E;
use std::ops::Range;

pub const STRIP_ROWS: usize = 24;

#[derive(Clone, Copy)]
pub struct Row {
    pub head: usize,
    /// Along the token axis.
    pub query: usize,
    /// Its `b`, `h` and `i`, for functions and dropout.
    pub indices: [i32; 3],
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
    pub fn all_of(call: &Call<'_>, region: &Region, bands: impl Fn(usize) -> Band) -> Vec<Self> {
        let (Call { problem, inputs, visibility, .. }, sequence) = (call, region.sequence);
        let indices = visibility.indices(sequence);
        let mut rows = Vec::with_capacity(region.heads.len() * region.rows.len());
        let (temperature, sink) =
            (problem.options.temperature.unwrap_or(1.0), problem.options.sink());
        for query in region.rows.clone() {
            let band = bands(query);
            for head in region.heads.clone() {
                rows.push(Self {
                    head,
                    query,
                    indices: indices(head, query),
                    band,
                    position: band.position,
                    temperature,
                    sink,
                    slope: 0.0,
                    bias_cutoff: f32::NEG_INFINITY,
                });
            }
        }
        // Most calls have none of this, and for short rows even asking takes a share of the time.
        let Inputs { temperature, sink, alibi, bias, .. } = inputs;
        if [temperature, sink, alibi, bias].iter().any(|x| x.is_some())
            || visibility.function.is_some()
        {
            let temperatures =
                call.per_row(temperature, sequence, problem.options.temperature.unwrap_or(1.0));
            let (sinks, slopes) = (call.sinks(), call.per_head(alibi, 0.0));
            let narrowed = visibility.narrowing(sequence, region.heads.start);
            for row in &mut rows {
                let &mut Self { head, query, .. } = row;
                row.band = narrowed(row.band, row.indices[2]);
                (row.temperature, row.sink) = (temperatures(head, query), sinks(head));
                row.slope = slopes(head);
                row.bias_cutoff = visibility.bias_cutoff(sequence, head, query);
            }
        }
        rows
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
    /// Whether it reads keys and values a piece at a time. That rounds the scores otherwise, so it is
    /// the same in every pass over a row.
    pub has_few_rows: bool,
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
    /// The logits' derivatives through the softcap and the score function, unless all are 1.
    pub slopes: Option<&'a Buffer>,
    /// For a leaf that reads a table, the bits of each pair's place in it.
    pub places: Option<&'a Buffer>,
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
        let rows = Row::all_of(call, region, call.visibility.bands(sequence));
        let q = gather(call.view(&call.inputs.q, sequence), region, problem.head_dim);
        let keys = call.keys(sequence, region.heads.start / problem.group());
        let has_few_rows = call.sequence(sequence).queries * problem.group() <= FEW_ROWS;
        Self { has_few_rows, ..Self::of_rows(call, sequence, rows, q, keys) }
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
        // The pass for per-key statistics groups these rows otherwise.
        let has_few_rows = rows.len() <= FEW_ROWS && call.problem.stats().per_key().is_empty();
        Self {
            call,
            sequence,
            rows,
            q,
            keys,
            mask,
            bias,
            has_few_rows,
            scores,
            kept_keys,
            lowest_score,
        }
    }

    /// The chunks that position does not hide from every row.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + Clone + Send + use<> {
        let (seen, len) = (self.seen_by_any(), self.call.chunk_keys());
        seen.into_iter().flat_map(move |keys| {
            keys.clone().step_by(len).map(move |first| first..keys.end.min(first + len))
        })
    }

    /// The same, but each lies within one of those that a [task for each chunk](Call::chunks_of) has,
    /// a whole number of vectors into it.
    pub fn aligned_chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let (seen, len) = (self.seen_by_any(), self.call.chunk_keys());
        let [kept, window] = seen.clone().map(|keys| match keys.is_empty() {
            true => 0..0,
            false => keys.start / len..keys.end.div_ceil(len),
        });
        kept.clone().chain(window.start.max(kept.end)..window.end).map(move |chunk| {
            let own =
                |keys: Range<usize>| keys.start.max(chunk * len)..keys.end.min((chunk + 1) * len);
            let keys = hull(seen.clone().map(own));
            keys.start - keys.start % LANES..keys.end
        })
    }

    /// The kept keys and the window's that position lets any row see.
    pub fn seen_by_any(&self) -> [Range<usize>; 2] {
        self.seen(0..self.rows.len(), &self.keys.held)
    }

    /// Gives `visit` each strip that may see any key of the chunk.
    pub fn each_strip(&self, chunk: &Range<usize>, visit: impl FnMut(&mut Strip<'_>)) {
        self.each_strip_by(chunk, None, visit);
    }

    /// The same, with the score function's derivative by `leaf` in the slopes.
    pub fn each_strip_by(
        &self,
        chunk: &Range<usize>,
        leaf: Option<Leaf>,
        mut visit: impl FnMut(&mut Strip<'_>),
    ) {
        let (call, height) = (self.call, STRIP_ROWS.min(self.rows.len()));
        let mask = call.visibility.function.as_ref();
        let mut mask = mask.map(|mask| StripMask::new(self, mask, height, chunk.len()));
        let mut function = StripScores::new(self, leaf, chunk.len());
        let has_slopes = call.problem.options.softcap.is_some()
            || function.as_ref().is_some_and(StripScores::has_slopes);
        let (has_bias, has_places) =
            (self.mask.or(self.bias).is_some(), matches!(leaf, Some(Leaf::Read(_))));
        let [mut logits, mut slopes, mut bias, mut places] =
            [true, has_slopes, has_bias, has_places]
                .map(|is_used| Buffer::staggered(if is_used { height } else { 0 }, chunk.len()));
        let mut transposed = None;
        let are_plain = !(has_slopes || has_bias || function.is_some() || self.scores.is_some())
            && call.inputs.alibi.is_none();

        for first in (0..self.rows.len()).step_by(STRIP_ROWS) {
            let rows = first..self.rows.len().min(first + STRIP_ROWS);
            let seen = self.seen(rows.clone(), chunk).into_iter().filter(|keys| !keys.is_empty());
            let Some(seen) = seen.reduce(|kept, window| kept.start..window.end) else { continue };
            let mut keys = seen.start - (seen.start - chunk.start) % LANES..seen.end;
            if let Some(mask) = &mut mask {
                let Some(seen) = mask.open(&self.rows[rows.clone()], keys) else { continue };
                keys = seen;
            }
            if has_bias && !self.read_bias(&rows, &keys, &mut bias, &mut logits) {
                continue;
            }
            match self.keys.k {
                Some(k) if self.has_few_rows => self.dots(k, &rows, &keys, &mut logits),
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
            let mut strip =
                Strip { rows, keys: keys.clone(), logits: &mut logits, slopes: None, places: None };
            for (index, logits) in strip.each_row().take_while(|_| !are_plain) {
                let (row, own) = (&self.rows[index], index - first);
                let slopes = if has_slopes { slopes.row_mut(own) } else { &mut [] };
                let bias = has_bias.then(|| bias.row(own));
                self.scores_to_logits(row, &keys, logits, (bias, function.as_mut()), slopes);
                if let Some(read) = function.as_ref().and_then(StripScores::places) {
                    places.row_mut(own)[..keys.len()].copy_from_slice(&read[..keys.len()]);
                }
            }
            self.hide_by_position(&mut strip);
            mask.iter().for_each(|mask| mask.hide_in(&mut strip));
            let (slopes, places) = (has_slopes.then_some(&slopes), has_places.then_some(&places));
            visit(&mut Strip { slopes, places, ..strip });
        }
    }

    /// Fills `to` with what dropout multiplies a row's weights by, from `first_key` on.
    pub fn gains(&self, row: usize, first_key: usize, to: &mut [f32]) {
        let Some(dropout) = &self.call.dropout else { return to.fill(1.0) };
        let (dropping, places) =
            (Dropping::new(dropout, self.rows[row].indices), &self.keys.places);
        let in_order = if matches!(places, Places::After(_)) { to.len().max(1) } else { 1 };
        for (key, to) in (first_key..).zip(to.chunks_mut(in_order)) {
            self.call.arithmetic.gains(&dropping, places.of(key) as u32, to);
        }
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

    /// Raises each row's element of `highest` to the highest finite bias that counts for the row.
    pub fn raise_to_biases(&self, counts_bias: Option<&MaskFunction<'_>>, highest: &mut [f32]) {
        let [mut bias, mut spare] = [(); 2].map(|()| Buffer::new(1, self.call.chunk_keys()));
        let of_one_row = |mask| StripMask::new(self, mask, 1, self.call.chunk_keys());
        let masks = self.call.visibility.function.iter().chain(counts_bias);
        let mut masks = Vec::from_iter(masks.map(of_one_row));
        for chunk in self.chunks() {
            for (index, (row, highest)) in self.rows.iter().zip(&mut *highest).enumerate() {
                let seen =
                    masks.iter_mut().try_fold(chunk.clone(), |x, mask| mask.open(&[*row], x));
                let Some(keys) = seen else { continue };
                self.read_bias(&(index..index + 1), &keys, &mut bias, &mut spare);
                let bias = &mut bias[..keys.len()];
                masks.iter().for_each(|mask| mask.hide(0, &keys, bias));
                row.band.hide_the_rest(self.kept_keys, &keys, bias);
                *highest = bias.iter().filter(|x| x.is_finite()).fold(*highest, |a, &b| a.max(b));
            }
        }
    }

    fn hide_by_position(&self, Strip { rows, keys, logits, .. }: &mut Strip<'_>) {
        let stride = logits.stride;
        for (row, logits) in self.rows[rows.clone()].iter().zip(logits.chunks_exact_mut(stride)) {
            // A staggered row has room for this, which is quicker than counting its padding.
            logits[keys.len()..][..LANES].fill(f32::NEG_INFINITY);
            if row.band.start > keys.start || row.band.end < keys.end {
                row.band.hide_the_rest(self.kept_keys, keys, &mut logits[..keys.len()]);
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
        (bias, function): (Option<&[f32]>, Option<&mut StripScores<'_>>),
        slopes: &mut [f32],
    ) {
        let Call { arithmetic, problem, inputs, .. } = self.call;
        let (has_alibi, places) = (inputs.alibi.is_some(), &self.keys.places);
        let mut options = LogitOptions {
            given_scale: self.scores.map(|_| problem.scale() as f32),
            softcap: problem.options.softcap,
            lowest_score: self.lowest_score,
            bias,
            bias_cutoff: row.bias_cutoff,
            alibi: (has_alibi && matches!(places, Places::After(_)))
                .then(|| (row.slope, (row.band.position - keys.start as i64) as i32)),
        };
        let mut of_function = None;
        if let Some(function) = function {
            if options.given_scale.is_some() {
                let scaling = LogitOptions {
                    softcap: None,
                    bias: None,
                    alibi: None,
                    bias_cutoff: f32::NEG_INFINITY,
                    ..options
                };
                arithmetic.to_logits(&scaling, logits, slopes);
            }
            function.apply(row, keys, logits, options.given_scale.is_some());
            of_function = function.slopes();
            // As given scores, its results of -inf stay hidden whatever follows.
            let more_follows = options.softcap.is_some() || bias.is_some() || has_alibi;
            (options.given_scale, options.lowest_score) =
                (more_follows.then_some(1.0), f32::NEG_INFINITY);
        }
        if !matches!(
            options,
            LogitOptions { given_scale: None, softcap: None, bias: None, alibi: None, .. }
        ) {
            arithmetic.to_logits(&options, logits, slopes);
        }
        match of_function {
            Some(own) if options.softcap.is_some() => {
                slopes.iter_mut().zip(&own[..logits.len()]).for_each(|(slope, own)| *slope *= own);
            }
            Some(own) => slopes[..logits.len()].copy_from_slice(&own[..logits.len()]),
            None => {}
        }
        if let (true, Places::Listed(places)) = (has_alibi, places) {
            for (logit, &place) in logits.iter_mut().zip(&places[keys.clone()]) {
                *logit -= (row.position - place as i64).abs() as f32 * row.slope;
            }
        }
    }
}
