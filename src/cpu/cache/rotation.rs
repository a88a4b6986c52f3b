//! Rotary embedding at any position of a stream.

use crate::error::Result;
use crate::spec::CacheConfig;
use std::f64::consts::TAU;

pub struct Rotation {
    turns: Vec<u64>,
    adjacent_pairs: bool,
}

impl Rotation {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let adjacent_pairs = config.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs);
        Ok(Self { turns: config.turns()?, adjacent_pairs })
    }

    /// Multiplies every feature by `size` first.
    pub fn rotate(&self, features: &mut [f32], position: u64, size: f32) {
        features.iter_mut().for_each(|feature| *feature *= size);
        for (pair, turn) in self.turns.iter().enumerate() {
            // Whole turns drop out exactly.
            let fraction = turn.wrapping_mul(position) as i64 as f64 / 2f64.powi(64);
            let (sin, cos) = ((fraction * TAU) as f32).sin_cos();
            let (a, b) = if self.adjacent_pairs {
                (2 * pair, 2 * pair + 1)
            } else {
                (pair, pair + self.turns.len())
            };
            (features[a], features[b]) =
                (features[a] * cos - features[b] * sin, features[a] * sin + features[b] * cos);
        }
    }
}
