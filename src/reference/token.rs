//! A cached token in f64, and the rows that other backends store for it.

use crate::error::Result;
use crate::paging::RowFormat;
use crate::spec::{CacheConfig, SCALED_FEATURES};
use ndarray::{Array3, aview1, s};
use std::f64::consts::TAU;

/// One token of one KV head.
#[derive(Clone)]
pub struct Token {
    /// In its stream.
    pub place: u64,
    /// For rotary embedding. It is the place, unless the token is part of a tree.
    pub position: u64,
    /// Unrotated.
    pub k: Vec<f64>,
    pub v: Vec<f64>,
    /// The weight that it has drawn, where heavy keys are kept.
    pub weight: f64,
    rows: [Vec<u32>; 2],
}

impl Token {
    pub fn bytes(&self) -> u64 {
        (8 * (self.k.len() + self.v.len()) + 4 * (self.rows[0].len() + self.rows[1].len())) as u64
    }
}

/// Makes and rotates the tokens of one cache.
pub struct Tokens {
    config: CacheConfig,
    format: RowFormat,
    frequencies: Vec<f64>,
    turns: Vec<u64>,
}

impl Tokens {
    pub fn new(config: &CacheConfig) -> Result<Self> {
        let (frequencies, turns) = (config.frequencies()?, config.turns()?);
        Ok(Self { config: config.clone(), format: RowFormat::new(config), frequencies, turns })
    }

    /// It stays exact, unless the cache stores another type than arrives.
    pub fn arriving(&self, place: u64, position: u64, k: Vec<f64>, v: Vec<f64>) -> Token {
        let shrinking = f64::from(self.config.key_shrinking());
        let rotated = self.turned(k.clone(), self.stored_angles(position));
        let mut key: Vec<_> = rotated.iter().map(|x| (x * shrinking) as f32).collect();
        let value: Vec<_> = v.iter().map(|&x| x as f32).collect();
        self.format.mix_key(&mut key);
        let mut rows = self.format.words.map(|words| vec![0; words]);
        self.format.encode([&key, &value], rows.each_mut().map(Vec::as_mut_slice));

        let is_exact = self.config.cache_type.dtype() == self.config.dtype;
        let [k, v] = if is_exact { [k, v] } else { self.decoded(position, &rows) };
        Token { place, position, k, v, weight: 0.0, rows }
    }

    /// `place` counts only if the rows have no history.
    pub fn resumed(&self, place: u64, rows: [Vec<u32>; 2]) -> Token {
        let (place, weight) = self.format.history(&rows[0]).unwrap_or((place, 0.0));
        let [k, v] = self.decoded(place, &rows);
        Token { place, position: place, k, v, weight: weight.into(), rows }
    }

    /// As a saved sequence has them.
    pub fn rows(&self, slots: &[Vec<Token>]) -> [Array3<u32>; 2] {
        let mut all = self
            .format
            .words
            .map(|words| Array3::zeros((self.config.kv_heads, slots.len(), words)));
        for (slot, tokens) in slots.iter().enumerate() {
            for (head, token) in tokens.iter().enumerate() {
                let mut rows = token.rows.clone();
                self.format.set_history(&mut rows[0], token.place, token.weight as f32);
                for (all, row) in all.iter_mut().zip(&rows) {
                    all.slice_mut(s![head, slot, ..]).assign(&aview1(row));
                }
            }
        }
        all
    }

    pub fn rotated(&self, features: Vec<f64>, slot: i64) -> Vec<f64> {
        self.turned(features, self.frequencies.iter().map(|frequency| slot as f64 * frequency))
    }

    /// The key, unmixed and unrotated again, and the value.
    fn decoded(&self, position: u64, rows: &[Vec<u32>; 2]) -> [Vec<f64>; 2] {
        let mut stored = self.format.features.map(|features| vec![0.0; features]);
        self.format.decode([&rows[0], &rows[1]], stored.each_mut().map(Vec::as_mut_slice));
        let [mut k, v] = stored.map(|row| Vec::from_iter(row.into_iter().map(f64::from)));
        if self.config.cache_type.is_quantised() {
            k = k.chunks(SCALED_FEATURES).flat_map(unmixed).collect();
        }
        k.iter_mut().for_each(|x| *x /= f64::from(self.config.key_shrinking()));
        [self.turned(k, self.stored_angles(position).map(|angle| -angle)), v]
    }

    /// In whole turns of 2^64, which stay exact however long the stream is.
    fn stored_angles(&self, position: u64) -> impl Iterator<Item = f64> {
        self.turns.iter().map(move |turn| turn.wrapping_mul(position) as f64 / 2f64.powi(64) * TAU)
    }

    fn turned(&self, mut features: Vec<f64>, angles: impl Iterator<Item = f64>) -> Vec<f64> {
        let adjacent = self.config.rope.as_ref().is_some_and(|rope| rope.adjacent_pairs);
        for (pair, angle) in angles.enumerate() {
            let (a, b) =
                if adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + self.turns.len()) };
            let (sin, cos) = angle.sin_cos();
            (features[a], features[b]) =
                (features[a] * cos - features[b] * sin, features[a] * sin + features[b] * cos);
        }
        features
    }
}

/// Undoes [`RowFormat::mix_key`] for one block. The square of the Hadamard matrix is 32.
fn unmixed(block: &[f64]) -> Vec<f64> {
    if block.len() < SCALED_FEATURES {
        return block.iter().map(|x| x * SCALED_FEATURES as f64).collect();
    }
    let entry = |row: usize, column: usize| (-1f64).powi((row & column).count_ones() as i32);
    let product = |row| block.iter().enumerate().map(|(column, x)| entry(row, column) * x).sum();
    (0..SCALED_FEATURES).map(product).collect()
}
