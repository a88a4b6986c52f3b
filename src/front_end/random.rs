//! Seeded random tensors, the same on every run.

use super::{Error, Result};
use crate::ndarray::ArrayD;
use crate::{DType, Tensor};
use rayon::prelude::*;

/// Values that come from one generator, so that the number of threads changes nothing.
const CHUNK: usize = 1 << 16;

pub struct Random(fastrand::Rng);

impl Random {
    pub fn new() -> Self {
        Self::with_seed(0)
    }

    pub fn with_seed(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Unit-normal values.
    pub fn normal(&mut self, shape: &[usize]) -> Result<ArrayD<f32>> {
        let too_large = || Error::no_room(format!("no memory for a tensor of shape {shape:?}"));
        let len = shape.iter().try_fold(1usize, |len, &axis| len.checked_mul(axis));
        let len = len.ok_or_else(too_large)?;
        let mut values = Vec::new();
        values.try_reserve_exact(len).map_err(|_| too_large())?;
        values.resize(len, 0.0);
        let generators: Vec<_> = values.chunks(CHUNK).map(|_| self.0.fork()).collect();
        values.par_chunks_mut(CHUNK).zip(generators).for_each(|(chunk, mut rng)| {
            chunk.fill_with(|| box_muller(&mut rng));
        });
        Ok(ArrayD::from_shape_vec(shape, values).expect("there is a value for each element"))
    }

    /// Unit-normal values, rounded to `dtype`.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor<'static>> {
        let tensor = Tensor::from(self.normal(shape)?);
        Ok(if dtype == DType::F32 { tensor } else { tensor.cast(dtype) })
    }
}

fn box_muller(rng: &mut fastrand::Rng) -> f32 {
    let radius = (-2.0 * (1.0 - rng.f32()).ln()).sqrt();
    radius * (std::f32::consts::TAU * rng.f32()).cos()
}
