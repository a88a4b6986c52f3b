//! The calls on host tensors: check, then hand over to a backend.

use crate::backend::Private;
use crate::spec::{Problem, Request};
use crate::{Attention, Backend, Inputs, Measure, Output, Partial, Result, Temperatures, Tensor};
use ndarray::{ArrayD, Axis};

impl Attention {
    /// [`run`](Self::run) without blocking.
    pub async fn run_async(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
    ) -> Result<Output> {
        Ok(self.run_batch_async(backend, std::slice::from_ref(inputs)).await?.remove(0))
    }

    /// [`run_batch`](Self::run_batch) without blocking.
    pub async fn run_batch_async(
        &self,
        backend: &dyn Backend,
        batch: &[Inputs<Tensor<'_>>],
    ) -> Result<Vec<Output>> {
        let requests = crate::error::each_request(batch, |inputs| Request::new(self, inputs))?;
        backend.executor(Private).run(&requests)?.await
    }

    /// [`measure`](Self::measure) without blocking.
    pub async fn measure_async(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        measure: &Measure,
    ) -> Result<ArrayD<f32>> {
        let request = Request::for_probe(self, inputs)?;
        let result = backend.executor(Private).probe(&request, &request.probe(measure)?)?.await?;
        Ok(match measure {
            Measure::TotalVariation(_) => result.remove_axis(Axis(request.problem.row_shape.len())),
            _ => result,
        })
    }

    /// [`solve_temperature`](Self::solve_temperature) without blocking.
    pub async fn solve_temperature_async(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        target_entropy: f32,
    ) -> Result<Temperatures> {
        let request = Request::for_search(self, inputs)?;
        let solved =
            backend.executor(Private).probe(&request, &request.search(target_entropy)?)?.await?;
        Ok(Temperatures::new(&request, target_entropy, &solved))
    }

    /// [`partial`](Self::partial) without blocking.
    pub async fn partial_async(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        first_key: usize,
        total_keys: usize,
    ) -> Result<Partial> {
        let problem = Problem::shard(self, &inputs.map(Tensor::layout), first_key, total_keys)?;
        let request = Request::checked(problem, inputs)?;
        Ok(Partial::new(&request, backend.executor(Private).partial(&request)?.await?))
    }
}

/// [`merge`](crate::merge) without blocking.
pub async fn merge_async(backend: &dyn Backend, partials: &[Partial]) -> Result<Partial> {
    let mut union = Partial::union(partials)?;
    union.records = backend.executor(Private).merge(partials)?.await?;
    Ok(union)
}

/// [`finish`](crate::finish) without blocking.
pub async fn finish_async(backend: &dyn Backend, partials: &[Partial]) -> Result<Output> {
    Partial::union(partials)?.check_complete()?;
    backend.executor(Private).finish(partials)?.await
}
