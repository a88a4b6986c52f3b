//! The fast CPU backend.
//!
//! `grid` divides a call into tasks for rayon, `tile` is the one loop from rows and keys to logits,
//! and `simd` has all the vector arithmetic. Each other module is a pass built on those.

mod buffer;
mod call;
mod columns;
mod entropy;
mod forward;
mod gradients;
mod grid;
mod hiding;
mod level;
mod measures;
mod padding;
mod partial;
mod results;
mod rotation;
mod run;
mod search;
mod simd;
mod slots;
mod state;
mod stream;
mod summary;
mod table;
mod terms;
mod tile;
mod view;

pub use level::SimdLevel;
pub use padding::Padding;
pub(crate) use view::View;

use crate::backend::{Execute, Pending, Private, Sealed, Streaming, at_once};
use crate::spec::{CheckedMeasure, Request};
use crate::{Backend, CacheConfig, Output, Partial, Result};
use call::Call;
use ndarray::ArrayD;
use rayon::prelude::*;
use table::Table;

/// The fused algorithm on the CPU, with the best SIMD instructions that the machine has.
///
/// It needs no driver. Its threads are those of the current rayon pool, and their number does not
/// change a result. Its `_async` calls do all their work when first polled.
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

impl SimdLevel {
    fn output(self, tables: Vec<Table>) -> Output {
        let tensors = tables.into_iter().map(Table::into_tensor).collect();
        Output {
            tensors,
            backend: "cpu",
            kernel: self.to_string(),
            passed_over: Vec::new(),
            left_padding: None,
        }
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
        let run = |request| Ok(self.output(run::run(&Call::new(self.arithmetic(), request))?));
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
        at_once(self.output(partial::finish(parts)?))
    }

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>> {
        Ok(Box::new(stream::Cache::new(*self, config)?))
    }
}
