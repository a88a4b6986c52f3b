//! Lets the reference imitate a narrower type, to measure what that type loses.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F64,
    F32,
    F16,
    BF16,
}

impl Precision {
    /// Rounds a value that plain attention would store in a tensor.
    pub fn stored(self, x: f64) -> f64 {
        match self {
            Self::F64 => x,
            Self::F32 => f64::from(x as f32),
            Self::F16 => f16::from_f64(x).to_f64(),
            Self::BF16 => bf16::from_f64(x).to_f64(),
        }
    }

    /// Rounds a value that stays inside one operation, which half types do in f32.
    pub fn working(self, x: f64) -> f64 {
        if self == Self::F64 { x } else { f64::from(x as f32) }
    }

    pub fn sum(self, terms: impl Iterator<Item = f64>) -> f64 {
        terms.fold(0.0, |sum, term| self.working(sum + self.working(term)))
    }
}
