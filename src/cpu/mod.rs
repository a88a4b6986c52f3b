//! The fast CPU backend.
//!
//! Its folders import one way, down this list:
//!
//! - `simd` has all the vector arithmetic, and `memory` the pages, buffers and tables that it works on.
//!   `threads` shares out tasks.
//! - `tiling` divides a call into tasks, says which keys are visible, and has the one
//!   loop from rows and keys to logits.
//! - `attention` is the forward pass with its statistics.
//! - `backward`, `measures` and `cache` are the passes that build on it.

mod attention;
mod backward;
mod cache;
mod measures;
mod memory;
mod padding;
mod run;
mod simd;
mod threads;
mod tiling;

pub(crate) use memory::View;
pub use padding::Padding;
pub(crate) use padding::{left_padding, padding};
pub use simd::SimdLevel;
pub(crate) use threads::share;

use crate::backend::{Backend, Execute, Pending, Private, Sealed, Streaming, at_once};
use crate::error::Result;
use crate::spec::{CacheConfig, CheckedMeasure, Output, Partial, Request};
use attention::{partial, results};
use memory::Table;
use ndarray::ArrayD;
use rayon::prelude::*;
use tiling::Call;

/// The fused algorithm on the CPU, with the best SIMD instructions that the machine has.
///
/// It needs no driver. It uses as many threads as the current rayon pool has, the caller among them,
/// and their number does not change a result. Its `_async` calls do all their work when first polled.
///
/// ```
/// use attnscope::{Attention, Cpu, Mask, Stats, ndarray::Array4};
///
/// let x = Array4::<f32>::ones((1, 8, 128, 64));
/// let result = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY).forward(&Cpu, &x, &x, &x)?;
/// assert!((result.entropy()?[[0, 0, 3]] - 4f32.ln()).abs() < 1e-5);
/// # Ok::<(), attnscope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

impl Cpu {
    /// The instruction sets that this machine has, fastest first. `Cpu` itself uses the first.
    pub fn levels() -> Vec<SimdLevel> {
        SimdLevel::all().collect()
    }
}

fn floats(table: Table) -> Result<ArrayD<f32>> {
    table.into_tensor().1.into_array()
}

impl Backend for Cpu {}

impl Sealed for Cpu {
    fn executor(&self, _: Private) -> &dyn Execute {
        &SimdLevel::BEST
    }
}

impl Backend for SimdLevel {}

impl Sealed for SimdLevel {
    fn executor(&self, _: Private) -> &dyn Execute {
        self
    }
}

impl Execute for SimdLevel {
    fn run(&self, requests: &[Request<'_>]) -> Result<Pending<Vec<Output>>> {
        let run =
            |request| Ok(results::output(*self, run::run(&Call::new(self.arithmetic(), request))?));
        let outputs: Vec<Result<_>> = requests.par_iter().map(run).collect();
        at_once(outputs.into_iter().collect::<Result<_>>()?)
    }

    fn measure(
        &self,
        request: &Request<'_>,
        measure: &CheckedMeasure,
    ) -> Result<Pending<ArrayD<f32>>> {
        at_once(floats(measures::evaluate(&Call::new(self.arithmetic(), request), measure)?)?)
    }

    fn partial(&self, request: &Request<'_>) -> Result<Pending<Vec<f32>>> {
        let records = partial::records(&Call::new(self.arithmetic(), request))?;
        at_once(floats(records)?.into_raw_vec_and_offset().0)
    }

    fn merge(&self, parts: &[Partial]) -> Result<Pending<Vec<f32>>> {
        at_once(floats(partial::merge(parts)?)?.into_raw_vec_and_offset().0)
    }

    fn finish(&self, parts: &[Partial]) -> Result<Pending<Output>> {
        at_once(results::output(*self, partial::finish(parts)?))
    }

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>> {
        Ok(Box::new(cache::Cache::new(*self, config)?))
    }
}
