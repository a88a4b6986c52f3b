//! A call's mask function on the CPU: what its tiles say, and its values where they are mixed.

use super::keys::Places;
use super::tile::{Row, STRIP_ROWS, Strip, Tile};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::LANES;
use crate::functions::graph::{Arguments, Id};
use crate::functions::lanes::{Evaluator, KeyIndices, PlainCurves, Run, Tables};
use crate::functions::{Cover, Function, HeadTiles, MaskTiles, QueryTerms, hull};
use crate::spec::{HIDING_GAP, Problem, Request};
use std::borrow::Cow;
use std::ops::Range;

pub struct MaskFunction<'a> {
    function: Cow<'a, Function>,
    tables: Cow<'a, Tables>,
    tiles: Option<&'a MaskTiles>,
    /// The query heads of a KV head.
    group: usize,
    /// Only where all of a tile's rows have one sequence, and the function does not tell heads apart.
    query_terms: Option<QueryTerms>,
}

impl<'a> MaskFunction<'a> {
    pub fn new(request: &Request<'_>, problem: &'a Problem) -> Option<Self> {
        let function = problem.options.mask_function.as_deref()?;
        let tiles = problem.mask_tiles.as_ref();
        let tables = match tiles {
            Some(tiles) => Cow::Borrowed(tiles.tables()),
            None => Cow::Owned(request.tables_of(function)),
        };
        let rows_differ_by_query = tiles.is_some() && !function.depends_on(Arguments::HEAD);
        let query_terms = rows_differ_by_query.then(|| QueryTerms::new(function)).flatten();
        Some(Self {
            function: Cow::Borrowed(function),
            tables,
            tiles,
            group: problem.group(),
            query_terms,
        })
    }

    /// Whether the score function lets a key's bias count towards its row's largest, if there are both.
    pub fn counting_bias(request: &Request<'_>, problem: &Problem) -> Option<Self> {
        let score = problem.options.score_function.as_ref();
        let score = score.filter(|_| request.inputs.bias.is_some())?;
        Some(Self::implied(request, score.counts_bias(HIDING_GAP)))
    }

    /// One that follows from the score function. It has no tiles.
    pub fn implied(request: &Request<'_>, function: Function) -> Self {
        let tables = Cow::Owned(request.tables_of(&function));
        Self { function: Cow::Owned(function), tables, tiles: None, group: 1, query_terms: None }
    }

    pub fn depends_on(&self, argument: Arguments) -> bool {
        self.function.depends_on(argument)
    }

    /// A cache's step has none.
    pub fn tiles(&self, sequence: usize, head: usize) -> Option<HeadTiles<'a>> {
        Some(self.tiles?.of_head(sequence, head / self.group))
    }

    fn evaluator(&self, most_keys: usize) -> Evaluator<'_> {
        Evaluator::new(&self.function.graph, &[self.function.result], &self.tables, most_keys)
    }
}

/// Some mask functions, for one row and a few keys at a time.
pub struct RowMasks<'a>(Vec<(Id, Evaluator<'a>)>);

impl<'a> RowMasks<'a> {
    pub fn new(masks: impl Iterator<Item = &'a MaskFunction<'a>>, most_keys: usize) -> Self {
        Self(masks.map(|mask| (mask.function.result, mask.evaluator(most_keys))).collect())
    }

    /// Gives -inf to the keys that any of them hides. `row` has `b`, `h` and `i`.
    pub fn hide(&mut self, row: [i32; 3], keys: &Range<usize>, values: &mut [f32]) {
        let (len, keys) = (keys.len(), KeyIndices::From(keys.start as u64));
        for (result, evaluator) in &mut self.0 {
            evaluator.evaluate(PlainCurves, &Run { row, keys, len, scores: &[] });
            for (value, &allowed) in values.iter_mut().zip(evaluator.words(*result)) {
                *value = if allowed == 0 { f32::NEG_INFINITY } else { *value };
            }
        }
    }
}

/// The mask function for one strip at a time.
pub struct StripMask<'a> {
    tile: &'a Tile<'a>,
    mask: &'a MaskFunction<'a>,
    evaluator: Evaluator<'a>,
    /// The strip's keys from the first to the last tile that is not full.
    mixed: Range<usize>,
    /// The bits of the function's values for those keys. One more row has their union.
    allowed: Buffer,
    /// Which of those each row of the strip has. Rows that the function cannot tell apart share one.
    sources: [usize; STRIP_ROWS],
    terms: Option<(&'a [Id], Evaluator<'a>)>,
}

impl<'a> StripMask<'a> {
    pub fn new(tile: &'a Tile<'a>, mask: &'a MaskFunction<'a>, rows: usize, keys: usize) -> Self {
        let (evaluator, allowed) = (mask.evaluator(keys), Buffer::staggered(rows + 1, keys));
        let terms = mask.query_terms.as_ref().map(|QueryTerms { graph, terms }| {
            (&terms[..], Evaluator::new(graph, terms, &mask.tables, rows))
        });
        Self { tile, mask, evaluator, mixed: 0..0, allowed, sources: [0; STRIP_ROWS], terms }
    }

    /// Readies it for a strip. Returns its keys without the whole vectors at either end that no row
    /// sees, or None if no row sees any.
    pub fn open(&mut self, rows: &[Row], keys: Range<usize>) -> Option<Range<usize>> {
        let (mut seen, full);
        (seen, full, self.mixed) = self.survey(rows, &keys);
        if !self.mixed.is_empty() {
            let found = self.evaluate(rows);
            seen = hull([full, found]);
        }
        (!seen.is_empty()).then(|| seen.start - (seen.start - keys.start) % LANES..seen.end)
    }

    pub fn hide_in(&self, strip: &mut Strip<'_>) {
        if !self.mixed.is_empty() {
            let keys = strip.keys.clone();
            strip
                .each_row()
                .enumerate()
                .for_each(|(row, (_, logits))| self.hide(row, &keys, logits));
        }
    }

    /// Gives -inf to the keys that it hides from this row of the strip.
    pub fn hide(&self, row: usize, keys: &Range<usize>, logits: &mut [f32]) {
        let own = self.mixed.start.max(keys.start)..self.mixed.end.min(keys.end);
        if own.is_empty() {
            return;
        }
        let allowed =
            &self.allowed.row(self.sources[row])[own.start - self.mixed.start..][..own.len()];
        let logits = &mut logits[own.start - keys.start..];
        self.tile.call.arithmetic.hide_unless(bytemuck::cast_slice(allowed), logits);
    }

    /// Where among `keys` lie the tiles that are not empty, the full ones, and those that need the
    /// function.
    fn survey(
        &self,
        rows: &[Row],
        keys: &Range<usize>,
    ) -> (Range<usize>, Range<usize>, Range<usize>) {
        let Some(tiles) = self.mask.tiles(self.tile.sequence, rows[0].head) else {
            return (keys.clone(), 0..0, keys.clone());
        };
        let real = rows.iter().filter(|row| row.band.end > 0).map(|row| row.indices[2] as usize);
        let queries = hull(real.map(|query| query..query + 1));
        let side = tiles.grid.side;
        let (mut seen, mut full, mut mixed, mut empty) = (0..0, 0..0, 0..0, 0..0);
        for tile in keys.start / side..keys.end.div_ceil(side) {
            let own = (tile * side).max(keys.start)..((tile + 1) * side).min(keys.end);
            let cover = tiles.cover(&queries, &own);
            if !cover.contains(Cover::VISIBLE) {
                // It needs the function only if it lies between tiles that are seen.
                empty = if seen.is_empty() { 0..0 } else { hull([empty, own]) };
                continue;
            }
            (seen, mixed) = (hull([seen, own.clone()]), hull([mixed, std::mem::take(&mut empty)]));
            let kind = if cover == Cover::VISIBLE { &mut full } else { &mut mixed };
            *kind = hull([kind.clone(), own]);
        }
        (seen, full, mixed)
    }

    fn find_sources(&mut self, rows: &[Row]) {
        self.sources = std::array::from_fn(|row| row);
        let Some((terms, evaluator)) = &mut self.terms else { return };
        let mut queries = [0; STRIP_ROWS];
        queries.iter_mut().zip(rows).for_each(|(query, row)| *query = row.indices[2] as u64);
        let (keys, len) = (KeyIndices::Listed(&queries), rows.len());
        let run = Run { row: rows[0].indices, keys, len, scores: &[] };
        self.tile.call.arithmetic.evaluate(evaluator, &run);
        let mut differs = [false; STRIP_ROWS];
        for values in terms.iter().map(|&term| evaluator.words(term)) {
            (1..rows.len()).for_each(|row| differs[row] |= values[row] != values[row - 1]);
        }
        for row in (1..rows.len()).filter(|&row| !differs[row]) {
            self.sources[row] = self.sources[row - 1];
        }
    }

    /// Returns the range of the mixed keys that any row sees.
    fn evaluate(&mut self, rows: &[Row]) -> Range<usize> {
        self.find_sources(rows);
        let (mixed, stride) = (&self.mixed, self.allowed.stride);
        let (each, union) = self.allowed.split_at_mut(rows.len() * stride);
        let union: &mut [u32] = bytemuck::cast_slice_mut(&mut union[..mixed.len()]);
        union.fill(0);
        let each = rows.iter().zip(each.chunks_mut(stride)).enumerate();
        for (_, (row, to)) in each.filter(|&(index, _)| self.sources[index] == index) {
            let keys = key_indices(&self.tile.keys.places, mixed);
            let run = Run { row: row.indices, keys, len: mixed.len(), scores: &[] };
            self.tile.call.arithmetic.evaluate(&mut self.evaluator, &run);
            let result = self.mask.function.result;
            to[..mixed.len()].copy_from_slice(&self.evaluator.floats(result)[..mixed.len()]);
            union.iter_mut().zip(self.evaluator.words(result)).for_each(|(any, own)| *any |= own);
        }
        let Some(first) = union.iter().position(|&any| any != 0) else { return 0..0 };
        let last = union.iter().rposition(|&any| any != 0).unwrap_or(first);
        mixed.start + first..mixed.start + last + 1
    }
}

/// The `j` of each of these keys.
pub fn key_indices<'a>(places: &'a Places, keys: &Range<usize>) -> KeyIndices<'a> {
    match places {
        Places::After(_) => KeyIndices::From(places.of(keys.start)),
        Places::Listed(places) => KeyIndices::Listed(&places[keys.clone()]),
    }
}
