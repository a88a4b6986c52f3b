//! A head's heatmap and curves, pooled and packed so that the page's size has a bound.
//! `page/data.js` unpacks them.

use super::top_keys::BYTES_PER_KEY;
use crate::front_end::Rows;
use crate::ndarray::{ArrayView1, ArrayView2, s};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::ops::Range;

/// The characters that all heads share. The rest of 20 MB is for the tokens and the page itself.
const BUDGET: usize = 17_000_000;
/// The most characters that a head takes beside its pictures.
const TEXT_PER_HEAD: usize = 900;
/// A screen shows no more cells on a side, or points on a curve.
const FINEST: usize = 512;
/// With fewer a picture says nothing. The budget allows this many for 15,000 heads.
const COARSEST: usize = 8;
/// Five curves, at two bytes each.
const BYTES_PER_POINT: usize = 10;
/// A heatmap's weights run from 1 down through this many powers of ten.
pub const DECADES: f32 = 4.0;

/// Each is base64.
pub struct Pictures {
    pub weights: String,
    pub key_mass: String,
    pub width: String,
    pub visible: String,
    /// Total variation from the smaller cache, without the first keys and with them.
    pub dropped: String,
    pub kept: String,
}

pub struct Resolution {
    pub rows: usize,
    pub columns: usize,
    /// How many queries have their top keys listed.
    pub listed_queries: usize,
    query_points: usize,
    key_points: usize,
}

impl Resolution {
    pub fn within_budget(layers: usize, shape: &Rows, top_keys: usize) -> Self {
        let bytes = (BUDGET / (layers * shape.heads).max(1)).saturating_sub(TEXT_PER_HEAD) * 3 / 4;
        let points = (bytes / 4 / BYTES_PER_POINT).clamp(COARSEST, FINEST);
        let of_query = BYTES_PER_KEY * top_keys.max(1);
        let listed_queries = (bytes / 4 / of_query).max(1).min(shape.queries);
        let beside_heatmap = points * BYTES_PER_POINT + listed_queries * of_query;
        let side = bytes.saturating_sub(beside_heatmap).isqrt().clamp(COARSEST, FINEST);
        Self {
            rows: even_cells(shape.queries, side),
            columns: even_cells(shape.keys, side),
            listed_queries,
            query_points: even_cells(shape.queries, points),
            key_points: even_cells(shape.keys, points),
        }
    }

    /// A byte a cell: 0 where `seen` is 0, 255 for NaN, and between them a logarithm.
    pub fn heatmap(weights: ArrayView2<'_, f32>, seen: ArrayView2<'_, f32>) -> String {
        let code = |(&weight, &seen): (&f32, &f32)| match weight {
            0.0 if seen == 0.0 => 0,
            _ if weight.is_nan() => u8::MAX,
            _ => 1 + (253.0 * (1.0 + weight.log10() / DECADES).clamp(0.0, 1.0)).round() as u8,
        };
        BASE64_STANDARD.encode(weights.iter().zip(seen).map(code).collect::<Vec<_>>())
    }

    /// The largest of each run of keys, so that a sink keeps its height.
    pub fn by_key(&self, values: ArrayView1<'_, f32>) -> String {
        let larger = |most: f32, &x: &f32| if x > most || x.is_nan() { x } else { most };
        let largest = |keys: Range<usize>| values.slice(s![keys]).fold(0.0, larger);
        curve(cells(values.len(), self.key_points).map(largest))
    }

    /// The mean of `[B, Nq]` values over each run of a head's queries that see a key.
    pub fn by_query(&self, values: ArrayView2<'_, f32>, rows: &Rows, head: usize) -> String {
        let mean = |queries: Range<usize>| {
            let (mut sum, mut count) = (0.0, 0.0);
            for sequence in 0..rows.sequences {
                let sees_a_key = |&query: &usize| rows.sees_a_key(rows.row(sequence, head, query));
                for query in queries.clone().filter(sees_a_key) {
                    sum += f64::from(values[[sequence, query]]);
                    count += 1.0;
                }
            }
            (sum / count) as f32
        };
        curve(cells(rows.queries, self.query_points).map(mean))
    }
}

/// At most `most` cells, of nearly one size: a mix of sizes would stripe the heatmap.
fn even_cells(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most).max(1))
}

/// Cuts `len` positions as `Measure::PooledWeights` does.
pub fn cells(len: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let start = move |cell: usize| (cell as u64 * len as u64 / count as u64) as usize;
    (0..count).map(move |cell| start(cell)..start(cell + 1))
}

/// Two bytes a point: 0 for 0, 65,535 for no number, and between them 1,024 steps to a doubling.
pub fn curve(values: impl Iterator<Item = f32>) -> String {
    let code = |value: f32| match value {
        _ if value.is_nan() => u16::MAX,
        ..=0.0 => 0,
        _ => (1024.0 * (value.log2() + 32.0)).round().clamp(0.0, 65_534.0) as u16,
    };
    BASE64_STANDARD.encode(values.flat_map(|value| code(value).to_le_bytes()).collect::<Vec<_>>())
}
