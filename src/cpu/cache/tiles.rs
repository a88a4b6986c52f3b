//! The tiles of a part, whose own tokens are already in their pages.
//!
//! Each key is rotated once, by its place in the stream. The window's keys keep their distances to
//! a query, so that equals rotating by slot; for the kept keys the query is rotated by its slot.

use super::Cache;
use super::newcomers::Newcomers;
use super::pool::Store;
use crate::cpu::attention::{TileState, attend};
use crate::cpu::memory::{Buffer, KeyMap, Pages};
use crate::cpu::simd::padded;
use crate::cpu::tiling::{Call, Keys, MaskFunction, Places, Region, Row, Tile, cutoff_under};
use crate::spec::{Request, hiding_value};
use std::ops::Range;

pub struct Tiles<'a> {
    pub cache: &'a Cache,
    pub call: &'a Call<'a>,
    stores: &'a [Store<'a>; 2],
    /// A region's sequence is an index into these.
    pub all: &'a [Newcomers<'a>],
    /// A bias at or below this hides its key, whatever the others are.
    lowest_bias: f32,
    counts_bias: Option<MaskFunction<'a>>,
}

impl<'a> Tiles<'a> {
    pub fn new(
        cache: &'a Cache,
        call: &'a Call<'a>,
        all: &'a [Newcomers<'a>],
        stores: &'a [Store<'a>; 2],
        with_bias: &Request<'_>,
    ) -> Self {
        let bias = with_bias.inputs.bias.as_ref();
        let lowest_bias = bias.map_or(f32::NEG_INFINITY, |bias| hiding_value(bias.dtype()));
        let counts_bias = MaskFunction::counting_bias(with_bias, call.problem);
        Self { cache, call, stores, all, lowest_bias, counts_bias }
    }

    /// The regions' rows over those of `keys` that lie in fixed slots, and over the later ones. The
    /// regions have the same heads, and their sequences the same pages for these keys.
    pub fn over(&self, regions: &[Region], keys: Range<usize>) -> Vec<Tile<'a>> {
        let border = self.cache.config.fixed_slots().clamp(keys.start, keys.end);
        let runs = [keys.start..border, border..keys.end].into_iter();
        let mut tiles = Vec::from_iter(
            runs.filter(|keys| !keys.is_empty()).map(|keys| self.tile(regions, keys)),
        );
        // A step with a bias shares no tiles, so these have all that each row sees.
        if let Some(tile) = tiles.first().filter(|tile| tile.bias.is_some()) {
            let mut highest = vec![self.lowest_bias; tile.rows.len()];
            tiles
                .iter()
                .for_each(|tile| tile.raise_to_biases(self.counts_bias.as_ref(), &mut highest));
            for (row, highest) in
                tiles.iter_mut().flat_map(|tile| tile.rows.iter_mut().zip(&highest))
            {
                row.bias_cutoff = cutoff_under(*highest).max(self.lowest_bias);
            }
        }
        tiles
    }

    /// The fused pass over [those tiles](Self::over).
    pub fn attend(&self, regions: &[Region], keys: Range<usize>, splits: usize) -> TileState {
        let mut total: Option<TileState> = None;
        for tile in self.over(regions, keys) {
            let part = attend(&tile, splits);
            match &mut total {
                Some(total) => total.merge(&part, 0, &tile.rows),
                None => total = Some(part),
            }
        }
        total.unwrap_or_else(|| TileState::new(rows_in(regions), self.call.problem))
    }

    /// With the bands and positions that hold for the recent keys.
    pub fn rows(&self, region: &Region) -> Vec<Row> {
        let own = &self.all[region.sequence];
        let in_tensors = Region { sequence: own.batch, ..region.clone() };
        let rows = Row::all_of(self.call, &in_tensors, |row| own.band(row));
        let in_stream = |row: Row| {
            let position = own.place(row.query) as i64;
            Row {
                position,
                indices: [own.sequence as i32, row.head as i32, position as i32],
                ..row
            }
        };
        rows.into_iter().map(in_stream).collect()
    }

    /// Where one head's `keys` stand in the stream. Either all are in fixed slots, or none is.
    pub fn places(&self, own: &Newcomers<'_>, head: usize, keys: &Range<usize>) -> Places {
        let Cache { config, .. } = self.cache;
        if keys.start >= config.fixed_slots() {
            Places::After(own.extent.evicted)
        } else if config.keep_heavy.is_some() && own.extent.evicted > 0 {
            let place = |key| self.cache.history(own.sequence, head, key).0;
            Places::Listed((0..keys.end).map(place).collect())
        } else {
            Places::After(0)
        }
    }

    fn tile(&self, regions: &[Region], keys: Range<usize>) -> Tile<'a> {
        let (Cache { config, rotation, pool, .. }, call) = (self.cache, self.call);
        let are_kept = keys.start < config.kept() && config.keep_heavy.is_none();
        let last_slot = config.most_seen(0).filter(|_| are_kept);
        let shrinking = config.query_shrinking(call.problem.dtype);
        let (mut rows, mut q) =
            (Vec::new(), Buffer::zeros(rows_in(regions), padded(config.head_dim)));
        for region in regions {
            let own = &self.all[region.sequence];
            let view = call.view(&call.inputs.q, own.batch).expect("checked");
            for token in self.rows(region).chunks(region.heads.len()) {
                let query = token[0].query;
                let slot = last_slot.map(|last| own.place(query).min(last as u64));
                let angles = rotation.angles(slot.unwrap_or(own.rotary_position(query)));
                for mut row in token.iter().copied() {
                    let features = &mut q.row_mut(rows.len())[..config.head_dim];
                    view.read(row.head, query, 0, features);
                    rotation.rotate(features, &angles, shrinking);
                    pool.format.mix_query(features);
                    row.band.position = slot.map_or(row.band.position, |slot| slot as i64);
                    rows.push(row);
                }
            }
        }

        let (own, head) =
            (&self.all[regions[0].sequence], regions[0].heads.start / call.problem.group());
        let pages = ndarray::aview1(bytemuck::cast_slice(self.cache.table.pages_of(own.sequence)));
        let keys = Keys {
            k: Some(&self.stores[0]),
            v: Some(&self.stores[1]),
            head,
            map: KeyMap {
                pages: Pages::Listed { pages, page_size: config.page_size },
                first_key: keys.start,
                first_slot: own.extent.slot_of_held(config, keys.start),
            },
            places: self.places(own, head, &keys),
            held: keys,
        };
        let mut tile = Tile::of_rows(call, own.batch, rows, q, keys);
        (tile.mask, tile.bias) = (own.mask, own.bias);
        tile
    }
}

pub fn rows_in(regions: &[Region]) -> usize {
    regions.iter().map(|region| region.heads.len() * region.rows.len()).sum()
}
