//! Lets the reference imitate a narrower type, to measure what that type loses.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F64,
    F32,
    F16,
    BF16,
    /// Each rounding is a random error, from this seed, of up to 16 times f32's largest.
    Jittered(u64),
}

impl Precision {
    /// Rounds a value that plain attention would store in a tensor.
    pub fn stored(self, x: f64) -> f64 {
        match self {
            Self::F64 => x,
            Self::F32 => f64::from(x as f32),
            Self::F16 => f16::from_f64(x).to_f64(),
            Self::BF16 => bf16::from_f64(x).to_f64(),
            Self::Jittered(seed) => jittered(x, seed),
        }
    }

    /// Rounds a value that stays inside one operation, which half types do in f32.
    pub fn working(self, x: f64) -> f64 {
        match self {
            Self::F16 | Self::BF16 => Self::F32.stored(x),
            _ => self.stored(x),
        }
    }

    pub fn sum(self, terms: impl Iterator<Item = f64>) -> f64 {
        terms.fold(0.0, |sum, term| self.working(sum + self.working(term)))
    }
}

/// The error is a hash of the number, so that equal numbers stay equal on any thread.
fn jittered(x: f64, seed: u64) -> f64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (x.to_bits() ^ seed.wrapping_mul(GOLDEN_RATIO)).wrapping_mul(GOLDEN_RATIO);
    let hash = (mixed ^ (mixed >> 32)).wrapping_mul(GOLDEN_RATIO);
    x * (1.0 + hash as i64 as f64 / i64::MAX as f64 * 8.0 * f64::from(f32::EPSILON))
}
