//! A made-up head with the habits of a trained one.

use attnscope::ndarray::Array2;
use fastrand::Rng;
use std::f32::consts::TAU;

const TOKENS: usize = 48;
const FEATURES: usize = 16;
const PERIODS: [f32; 4] = [16.0, 8.0, 64.0, 128.0];

/// Queries match keys nearby and every 16 tokens, like the first key, and now and then like none.
pub struct Head {
    pub q: Array2<f32>,
    pub k: Array2<f32>,
}

impl Head {
    pub fn new() -> Self {
        let mut rng = Rng::with_seed(1);
        let mut tokens = |first_key: fn(usize) -> f32, level: fn(usize) -> f32| {
            Array2::from_shape_fn((TOKENS, FEATURES), |(token, feature)| match feature {
                0 => first_key(token),
                1 => level(token),
                2..10 => {
                    let turns =
                        token as f32 / PERIODS[feature / 2 - 1] + (feature % 2) as f32 / 4.0;
                    1.8 * (TAU * turns).cos()
                }
                _ => 3.0 * (rng.f32() - 0.5),
            })
        };
        let q = tokens(|_| 3.0, |token| if token % 11 == 7 { -6.0 } else { -1.5 });
        let k = tokens(|token| if token == 0 { 3.0 } else { 0.0 }, |_| 4.0);
        Self { q, k }
    }
}
