//! What every backend does with a call that passed the checks.

use crate::error::Result;
use crate::spec::{CacheConfig, CheckedMeasure, Output, Partial, Request};
use ndarray::ArrayD;
use std::pin::Pin;

/// Results that may still be on their way from a device.
#[cfg(not(target_family = "wasm"))]
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;
#[cfg(target_family = "wasm")]
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// For a backend that has its result already.
pub fn at_once<T: Send + 'static>(result: T) -> Result<Pending<T>> {
    Ok(Box::pin(std::future::ready(Ok(result))))
}

/// Something that runs attention: [`Gpu`](crate::Gpu), [`Cpu`](crate::Cpu) or
/// [`Reference`](crate::Reference).
///
/// Calls take `&dyn Backend`, so the choice can wait until run time. The trait is sealed.
pub trait Backend: Sealed + std::fmt::Debug + wgpu::WasmNotSendSync {}

/// A supertrait's methods can be called from any crate, so this one asks for what only ours has.
pub trait Sealed {
    #[doc(hidden)]
    fn executor(&self, _: Private) -> &dyn Execute;
}

pub struct Private;

/// Starting a call may fail, and so may waiting for it.
pub trait Execute: wgpu::WasmNotSendSync {
    /// Whether it takes every call as given, since it loses nothing to large logits.
    fn is_exact(&self) -> bool {
        false
    }

    fn run(&self, requests: &[Request<'_>]) -> Result<Pending<Vec<Output>>>;

    /// In the shape that [`CheckedMeasure::shape`] gives.
    fn measure(
        &self,
        request: &Request<'_>,
        measure: &CheckedMeasure,
    ) -> Result<Pending<ArrayD<f32>>>;

    /// Each row's record over the request's keys.
    fn partial(&self, request: &Request<'_>) -> Result<Pending<Vec<f32>>>;

    /// Each row's record over all the parts' keys.
    fn merge(&self, parts: &[Partial]) -> Result<Pending<Vec<f32>>>;

    /// Merges the parts, adds the sink and normalises.
    fn finish(&self, parts: &[Partial]) -> Result<Pending<Output>>;

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>>;
}

/// A backend's cache. An error leaves it as it was.
pub trait Streaming: wgpu::WasmNotSendSync {
    fn push(&mut self, chunk: &Request<'_>) -> Result<Pending<Output>>;

    fn reset(&mut self, sequence: usize) -> Result<()>;
}

/// Checks that the unit tests of every backend run.
#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::spec::{Attention, DType, Inputs, Stats, Tensor};
    use ndarray::Array2;

    /// `age` makes a cache that has just filled look as if it had evicted so many tokens.
    pub fn check_late_argmax<C: Streaming>(
        new: impl Fn(&CacheConfig) -> C,
        age: impl Fn(&mut C, u64),
    ) {
        let config = CacheConfig::new(DType::F32, 1, 4).window(2).keep_first(1);
        let push = |cache: &mut C, keys: &[f32]| {
            let k = Array2::from_shape_fn((keys.len(), 4), |(token, _)| keys[token]);
            let inputs = Inputs::<Tensor>::new(Array2::<f32>::ones(k.dim()), &k, &k);
            let attention = Attention::new().stats(Stats::ARGMAX);
            let problem = config.chunk(&attention, &inputs.map(Tensor::layout)).unwrap();
            let pending = cache.push(&Request::checked(problem, &inputs).unwrap()).unwrap();
            Vec::from_iter(pollster::block_on(pending).unwrap().argmax().unwrap().iter().copied())
        };
        let (last, too_far) = (i32::MAX, CacheConfig::ARGMAX_TOO_FAR);
        // In the first case the first new token is 2^31 - 1. It ties with the next.
        for (evicted, expected) in [
            ((1 << 31) - 4, [last, last, too_far, 0]),
            ((1 << 32) - 4, [too_far, too_far, too_far, 0]),
            (1 << 32, [too_far, too_far, too_far, 0]),
        ] {
            let mut cache = new(&config);
            push(&mut cache, &[1.0, 0.0, 0.0]);
            age(&mut cache, evicted);
            assert_eq!(push(&mut cache, &[2.0, 2.0, 0.0, 0.0]), expected, "after {evicted} tokens");
        }
    }
}
