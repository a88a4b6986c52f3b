//! A head's top keys for some queries of the first sequence, packed as `page/top_keys.js` unpacks them.

use super::pictures::{cells, curve};
use crate::ndarray::{ArrayView2, Axis};
use base64::prelude::{BASE64_STANDARD, Engine};

/// Four for the key, and two for its weight.
pub const BYTES_PER_KEY: usize = 6;

pub struct TopKeys {
    /// Those of each listed query in turn. -1 is none.
    pub keys: Vec<i32>,
    /// In base64.
    pub weights: String,
}

impl TopKeys {
    /// From `[Nq, K]`, for so many queries.
    pub fn new(keys: ArrayView2<'_, i32>, weights: ArrayView2<'_, f32>, listed: usize) -> Self {
        let queries = Vec::from_iter(listed_queries(keys.nrows(), listed));
        Self {
            keys: keys.select(Axis(0), &queries).into_iter().collect(),
            weights: curve(weights.select(Axis(0), &queries).into_iter()),
        }
    }

    pub fn packed_keys(&self) -> String {
        BASE64_STANDARD.encode(Vec::from_iter(self.keys.iter().flat_map(|key| key.to_le_bytes())))
    }
}

/// They are evenly spread, and end with the last.
pub fn listed_queries(queries: usize, listed: usize) -> impl Iterator<Item = usize> {
    cells(queries, listed).map(|cell| cell.end - 1)
}
