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

    /// The sine and cosine for each pair, which all the heads of a token share.
    pub fn angles(&self, position: u64) -> Vec<(f32, f32)> {
        let of_pair = |turn: &u64| {
            // Whole turns drop out exactly.
            let fraction = turn.wrapping_mul(position) as i64 as f64 / 2f64.powi(64);
            ((fraction * TAU) as f32).sin_cos()
        };
        self.turns.iter().map(of_pair).collect()
    }

    /// Multiplies every feature by `size` first.
    pub fn rotate(&self, features: &mut [f32], angles: &[(f32, f32)], size: f32) {
        features.iter_mut().for_each(|feature| *feature *= size);
        let turn = |a: &mut f32, b: &mut f32, &(sin, cos): &(f32, f32)| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        if self.adjacent_pairs {
            let pairs = features.as_chunks_mut().0.iter_mut();
            pairs.zip(angles).for_each(|([a, b], angle)| turn(a, b, angle));
        } else {
            let (low, high) = features.split_at_mut(angles.len());
            low.iter_mut().zip(high).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
        }
    }
}
