//! A cache's settings in the open, and tokens that it can store with a known result.

use attnscope::{CacheConfig, CacheType, DType, Rope};
use fastrand::Rng;

pub const SEQUENCES: usize = 4;
pub const KV_HEADS: usize = 2;
pub const GROUP: usize = 2;
pub const TOKENS_AT_ONCE: usize = 6;
const THETA: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub features: usize,
    pub cache_type: CacheType,
    pub window: Option<usize>,
    pub kept: usize,
    pub heavy: Option<usize>,
    pub margin: usize,
    pub has_rope: bool,
    pub page_size: usize,
    pub capacity: Option<usize>,
}

impl Policy {
    pub fn config(&self) -> CacheConfig {
        let mut config = CacheConfig::new(DType::F32, KV_HEADS, self.features)
            .batch(SEQUENCES)
            .cache_type(self.cache_type)
            .keep_first(self.kept)
            .margin(self.margin)
            .page_size(self.page_size)
            .tokens_at_once(TOKENS_AT_ONCE);
        if let Some(window) = self.window {
            config = config.window(window);
        }
        if let Some(heavy) = self.heavy {
            config = config.keep_heavy(heavy);
        }
        if let Some(capacity) = self.capacity {
            config = config.capacity(capacity);
        }
        if self.has_rope { config.rope(Rope::new(THETA)) } else { config }
    }

    pub fn rotated(&self, features: &[f64], position: f64) -> Vec<f64> {
        let (mut rotated, half) = (features.to_vec(), self.features / 2);
        for pair in (0..half).filter(|_| self.has_rope) {
            let (sin, cos) = (position * THETA.powf(-(pair as f64) / half as f64)).sin_cos();
            rotated[pair] = features[pair] * cos - features[pair + half] * sin;
            rotated[pair + half] = features[pair] * sin + features[pair + half] * cos;
        }
        rotated
    }

    /// A key as it arrives, and as the cache then holds it.
    pub fn key(&self, rng: &mut Rng, position: usize) -> [Vec<f64>; 2] {
        let numbers = self.value(rng);
        if self.cache_type == CacheType::F32 {
            return numbers;
        }
        // What is rounded is the rotated key, and in q8 and q4 its Hadamard transform.
        numbers.map(|mut key| {
            if self.cache_type != CacheType::BF16 {
                key.as_chunks_mut().0.iter_mut().for_each(hadamard);
            }
            self.rotated(&key, -(position as f64))
        })
    }

    /// The same for a value. Each number lies within a quarter of a step of the one that is stored,
    /// and each block has the ends that give it that step, so rounding has only one outcome.
    pub fn value(&self, rng: &mut Rng) -> [Vec<f64>; 2] {
        let (ends, stored_ends) = match self.cache_type {
            CacheType::Q4 => ([-7.99, 6.98], [-8.0, 7.0]),
            _ => ([-126.75, 126.75], [-127.0, 127.0]),
        };
        let (arriving, stored) = (0..self.features)
            .map(|feature| {
                let (uniform, near) = (2.0 * rng.f64() - 1.0, rng.f64() / 2.0 - 0.25);
                let (arriving, stored) = match (self.cache_type, feature % 32) {
                    (CacheType::F32, _) => return (uniform as f32 * 2.0, uniform as f32 * 2.0),
                    // From 128 to 256 the step of bf16 is 1.
                    (CacheType::BF16, _) => {
                        let stored = (130.0 + 120.0 * uniform.abs()).round().copysign(uniform);
                        (stored + near, stored)
                    }
                    (_, end @ 0..2) => (ends[end], stored_ends[end]),
                    _ => {
                        let stored = (uniform * (stored_ends[1] - 1.0)).round();
                        (stored + near, stored)
                    }
                };
                let step = 1.0 / (stored_ends[1] + 1.0);
                ((arriving * step) as f32, (stored * step) as f32)
            })
            .map(|(arriving, stored)| (f64::from(arriving), f64::from(stored)))
            .unzip();
        [arriving, stored]
    }
}

/// Times the Hadamard matrix, over 4 to keep its size.
fn hadamard(block: &mut [f64; 32]) {
    let sign = |bits: usize| if bits.count_ones().is_multiple_of(2) { 0.25 } else { -0.25 };
    *block =
        std::array::from_fn(|row| (0..32).map(|column| sign(row & column) * block[column]).sum());
}
