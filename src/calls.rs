//! The calls on host tensors: check, centre the keys if they need it, then hand over to a backend.

use crate::backend::{Backend, Execute, Private};
use crate::centring::{Centred, shift, unless_kernel_refuses};
use crate::cpu;
use crate::error::{Result, try_filled};
use crate::spec::{
    Attention, CheckedMeasure, Inputs, Measure, Output, Partial, Problem, Request, Span,
    Temperatures, Tensor,
};
use crate::unpacking::DenseCall;
use ndarray::{ArrayD, Axis};

impl Attention {
    /// [`run`](Self::run) without blocking.
    pub async fn run_async(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
    ) -> Result<Output> {
        let request = [Request::new(self, inputs)?];
        Ok(run_and_note_padding(backend.executor(Private), &request).await?.remove(0))
    }

    /// [`run_batch`](Self::run_batch) without blocking.
    pub async fn run_batch_async(
        &self,
        backend: &dyn Backend,
        batch: &[Inputs<Tensor<'_>>],
    ) -> Result<Vec<Output>> {
        let requests = crate::error::each_request(batch, |inputs| Request::new(self, inputs))?;
        run_and_note_padding(backend.executor(Private), &requests).await
    }

    /// [`measure`](Self::measure) without blocking.
    pub async fn measure_async(
        &self,
        backend: &dyn Backend,
        inputs: &Inputs<Tensor<'_>>,
        measure: &Measure,
    ) -> Result<ArrayD<f32>> {
        let request = Request::for_measure(self, inputs)?;
        let result =
            evaluate(backend.executor(Private), &request, &request.check_measure(measure)?).await?;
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
            evaluate(backend.executor(Private), &request, &request.search(target_entropy)?).await?;
        Ok(Temperatures::new(target_entropy, &solved, &cpu::padding(&request).sees_a_key))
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
        let request = Request::checked(problem, inputs)?.with_mask_tiles()?;
        let backend = backend.executor(Private);
        if let Some(centred) = Centred::of(backend, &request, None).await?
            && let Some(pending) =
                unless_kernel_refuses(backend.partial(&centred.request(&request)))?
        {
            let mut partial = Partial::new(&request, pending.await?);
            partial.shifts = centred.shifts().iter().map(|shift| shift.amount).collect();
            return Ok(partial);
        }
        Ok(Partial::new(&request, backend.partial(&request)?.await?))
    }
}

async fn run_and_note_padding(
    backend: &dyn Execute,
    requests: &[Request<'_>],
) -> Result<Vec<Output>> {
    let mut outputs = run(backend, requests).await?;
    for (output, request) in outputs.iter_mut().zip(requests) {
        let may_find_sinks =
            output.get("visible_queries").is_some_and(|keys| !keys.shape().contains(&0));
        output.left_padding = may_find_sinks.then(|| spans(request));
    }
    Ok(outputs)
}

async fn run(backend: &dyn Execute, requests: &[Request<'_>]) -> Result<Vec<Output>> {
    let mut centred = Vec::new();
    for (index, request) in requests.iter().enumerate() {
        centred.extend(Centred::of(backend, request, None).await?.map(|own| (index, own)));
    }
    if !centred.is_empty() {
        let mut rewritten: Vec<_> = requests.iter().map(Request::view).collect();
        centred.iter().for_each(|(at, own)| rewritten[*at] = own.request(&requests[*at]));
        if let Some(pending) = unless_kernel_refuses(backend.run(&rewritten))? {
            let mut outputs = pending.await?;
            for (at, own) in &centred {
                own.restore(&requests[*at], &mut outputs[*at])?;
            }
            return Ok(outputs);
        }
    }
    backend.run(requests)?.await
}

fn spans(request: &Request<'_>) -> Vec<Span> {
    let span = |(sequence, left_padding)| Span {
        queries: request.query_rows(sequence),
        keys: request.key_rows(sequence),
        left_padding,
    };
    // Packed sequences have no mask, and so no padding.
    let paddings = request.problem.packing.map(|packing| vec![0; packing.sequences]);
    paddings
        .unwrap_or_else(|| cpu::left_padding(request))
        .into_iter()
        .enumerate()
        .map(span)
        .collect()
}

/// A backend measures only dense calls on float tensors.
async fn evaluate(
    backend: &dyn Execute,
    request: &Request<'_>,
    measure: &CheckedMeasure,
) -> Result<ArrayD<f32>> {
    let problem = &request.problem;
    if !DenseCall::is_needed(problem) {
        return evaluate_dense(backend, request, measure).await;
    }
    let shape = measure.shape(problem);
    let zeros = try_filled("the measure", shape.iter().product(), 0.0)?;
    let mut result = ArrayD::from_shape_vec(shape, zeros).expect("sized from the shape");
    for call in DenseCall::each(request) {
        let call = call?;
        let part =
            evaluate_dense(backend, &call.request(request)?, &call.measure(measure)?).await?;
        match problem.packing {
            Some(_) => result.slice_axis_mut(Axis(1), call.queries.into()).assign(&part),
            None => result = part,
        }
    }
    Ok(result)
}

async fn evaluate_dense(
    backend: &dyn Execute,
    request: &Request<'_>,
    measure: &CheckedMeasure,
) -> Result<ArrayD<f32>> {
    if let Some(centred) = Centred::of(backend, request, Some(measure)).await? {
        let started = backend.measure(&centred.request(request), &centred.measure(measure));
        if let Some(pending) = unless_kernel_refuses(started)? {
            return pending.await;
        }
    }
    backend.measure(request, measure)?.await
}

/// [`merge`](crate::merge) without blocking.
pub async fn merge_async(backend: &dyn Backend, partials: &[Partial]) -> Result<Partial> {
    let mut union = Partial::union(partials)?;
    let (aligned, shifts) = shift::align(partials);
    union.records = backend.executor(Private).merge(&aligned)?.await?;
    union.shifts = shifts.iter().map(|shift| shift.amount).collect();
    Ok(union)
}

/// [`finish`](crate::finish) without blocking.
pub async fn finish_async(backend: &dyn Backend, partials: &[Partial]) -> Result<Output> {
    Partial::union(partials)?.check_complete()?;
    let (aligned, shifts) = shift::align(partials);
    let mut output = backend.executor(Private).finish(&aligned)?.await?;
    shift::undo(&partials[0].problem, &shifts, &mut output)?;
    Ok(output)
}
