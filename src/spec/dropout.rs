//! Dropout's options, and the checks on them. `docs/semantics.md` defines which pairs it drops.

use super::{DType, Inputs, Layout, Problem, Request};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    pub probability: f32,
    pub seed: u64,
}

impl Dropout {
    /// A pair is dropped if its 16 random bits are less than this.
    pub fn threshold(&self) -> u32 {
        (self.probability * 65_536.0).round() as u32
    }

    /// What multiplies a weight that is kept.
    pub fn gain(&self) -> f64 {
        1.0 / (1.0 - f64::from(self.probability))
    }

    /// Low word first.
    pub fn seed_words(&self) -> [u32; 2] {
        [self.seed as u32, (self.seed >> 32) as u32]
    }

    pub(super) fn check(&self) -> Result<()> {
        if (0.0..1.0).contains(&self.probability) {
            return Ok(());
        }
        Err(Error::argument("dropout", self.probability, "a probability from 0 to under 1"))
    }
}

impl Problem {
    /// None where there is no `out` for it to change.
    pub fn dropout(&self) -> Option<Dropout> {
        self.options.dropout.filter(|_| self.value_dim > 0)
    }
}

pub(super) fn check_seed(inputs: &Inputs<Layout>) -> Result<()> {
    match &inputs.seed {
        Some(seed) if (seed.dtype(), seed.shape()) != (DType::I32, &[2]) => {
            Err(Error::argument("seed", seed, "i32 [2], the low word and the high word"))
        }
        _ => Ok(()),
    }
}

impl Request<'_> {
    /// With the seed of the `seed` tensor, if there is one.
    pub fn dropout(&self) -> Option<Dropout> {
        let dropout = self.problem.dropout()?;
        let Some(words) = &self.inputs.seed else { return Some(dropout) };
        let words = words.as_array::<i32>().expect("checked");
        let [low, high] = [0, 1].map(|at| u64::from(words[[at]].cast_unsigned()));
        Some(Dropout { seed: high << 32 | low, ..dropout })
    }
}
