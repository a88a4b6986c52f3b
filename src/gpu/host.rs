//! Calls on host tensors: upload, run and read back.

use super::cache::KvCache;
use super::device::{Gpu, Job, Loan, Supply, Workspace};
use super::plan::{Bound, Buffers, Plan};
use super::schedule;
use super::tensor::{DeviceTensor, OutputKind, Outputs};
use crate::backend::{Backend, Execute, Pending, Private, Sealed, Streaming};
use crate::error::{Error, Result, try_filled};
use crate::spec::{
    CacheConfig, CheckedMeasure, Inputs, Output, Partial, Request, Tensor, record, search,
};
use ndarray::ArrayD;
use std::future::ready;
use std::sync::Arc;

type OnHost = Outputs<Tensor<'static>>;

/// A call whose tensors are on the device.
struct Prepared {
    /// With the call's own ledger.
    gpu: Gpu,
    bound: Bound,
    outputs: Vec<Outputs>,
    loan: Arc<Loan>,
}

impl Prepared {
    fn run(&self) -> Result<Pending<Vec<OnHost>>> {
        let record = |job: &mut Job<'_>| {
            self.loan.clear(job);
            job.record_in_parts(&self.bound)
        };
        self.gpu.submit_and_read_outputs(record, &self.outputs)
    }

    fn run_once(self) -> Result<Pending<Vec<OnHost>>> {
        let pending = self.run()?;
        Ok(self.loan.repay_after(pending))
    }

    /// Each run is one pass, and goes on from the last one's progress.
    async fn search(mut self) -> Result<ArrayD<f32>> {
        // The progress stays on the device.
        self.outputs[0].saved = None;
        for _ in 0..search::MOST_PASSES {
            let solved = only_result(self.gpu.releasing_on_error(|| self.run())?).await?;
            if solved.rows().into_iter().all(|row| row[search::RESULT_WORDS - 1] > 0.0) {
                self.loan.repay();
                return Ok(solved);
            }
        }
        Err(Error::device("the search for temperatures did not end"))
    }
}

impl Backend for Gpu {}

impl Sealed for Gpu {
    fn executor(&self, _: Private) -> &dyn Execute {
        self
    }
}

impl Execute for Gpu {
    fn run(&self, requests: &[Request<'_>]) -> Result<Pending<Vec<Output>>> {
        if requests.is_empty() {
            return Ok(Box::pin(ready(Ok(Vec::new()))));
        }
        let (plan, pending) = self.start(requests, OutputKind::Results)?;
        let labels: Vec<_> = plan
            .requests
            .iter()
            .map(|request| (request.problem.stats(), request.choice.kernel))
            .collect();
        let passed_over = plan.passed_over().to_vec();
        Ok(Box::pin(async move {
            let results = pending.await?.into_iter().zip(labels);
            results
                .map(|(outputs, (stats, kernel))| {
                    outputs.into_output(stats, kernel.to_string(), &passed_over)
                })
                .collect()
        }))
    }

    fn measure(
        &self,
        request: &Request<'_>,
        measure: &CheckedMeasure,
    ) -> Result<Pending<ArrayD<f32>>> {
        let sequences = if request.problem.rows() > 0 { request.problem.batch() } else { 0 };
        let mut lengths = try_filled("the lengths", sequences, [0; 2])?;
        for (sequence, lengths) in lengths.iter_mut().enumerate() {
            *lengths = [request.query_length(sequence), request.key_length(sequence)];
        }
        let kind = OutputKind::Measure(measure.clone(), lengths);
        let requests = std::slice::from_ref(request);
        Ok(match measure {
            CheckedMeasure::Temperatures(_) => Box::pin(self.prepare(requests, kind)?.1.search()),
            _ => Box::pin(only_result(self.start(requests, kind)?.1)),
        })
    }

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>> {
        let gpu = self.with_own_ledger(Supply::New)?;
        Ok(Box::new(KvCache::with_workspace(&gpu, config, &self.shared.stream_workspace)?))
    }

    fn partial(&self, request: &Request<'_>) -> Result<Pending<Vec<f32>>> {
        Ok(records(self.start(std::slice::from_ref(request), OutputKind::Records)?.1))
    }

    fn merge(&self, parts: &[Partial]) -> Result<Pending<Vec<f32>>> {
        Ok(records(self.start_merge(parts, OutputKind::Records)?))
    }

    fn finish(&self, parts: &[Partial]) -> Result<Pending<Output>> {
        let (pending, stats) =
            (self.start_merge(parts, OutputKind::Results)?, parts[0].problem.stats());
        Ok(Box::pin(
            async move { pending.await?.remove(0).into_output(stats, "merge".into(), &[]) },
        ))
    }
}

impl Gpu {
    fn start(
        &self,
        requests: &[Request<'_>],
        kind: OutputKind,
    ) -> Result<(Plan, Pending<Vec<OnHost>>)> {
        let (plan, call) = self.prepare(requests, kind)?;
        Ok((plan, self.releasing_on_error(|| call.run_once())?))
    }

    fn prepare(&self, requests: &[Request<'_>], kind: OutputKind) -> Result<(Plan, Prepared)> {
        let checked = requests
            .iter()
            .map(|request| (request.problem.clone(), request.inputs.map(Tensor::layout)));
        let layouts = Vec::from_iter(requests.iter().map(|r| Outputs::of(&r.problem, &kind)));
        let (mut plan, loan) = (Plan::new(self, checked.collect(), kind)?, self.loan());
        plan.workspace = Workspace::on_loan(&loan).into();
        let outputs = self.outputs_from(Supply::Zeroed(&loan), &layouts)?;
        plan.gpu = self.with_own_ledger(Supply::Overwritten(&loan))?;
        let gpu = plan.gpu.clone();
        let bound = self.releasing_on_error(|| {
            let inputs =
                gpu.upload_inputs(requests.iter().map(|request| &request.inputs), &loan)?;
            plan.bind_batch(&inputs, &outputs)
        })?;
        Ok((plan, Prepared { gpu, bound, outputs, loan }))
    }

    fn start_merge(&self, parts: &[Partial], kind: OutputKind) -> Result<Pending<Vec<OnHost>>> {
        self.releasing_on_error(|| self.upload_and_merge(parts, kind))
    }

    fn upload_and_merge(
        &self,
        parts: &[Partial],
        kind: OutputKind,
    ) -> Result<Pending<Vec<OnHost>>> {
        let Partial { problem, sink, .. } = &parts[0];
        let words = record::WORDS + problem.value_dim;
        let mut side_by_side = try_filled("partials", problem.rows() * parts.len() * words, 0.0)?;
        for (index, to) in side_by_side.chunks_exact_mut(words).enumerate() {
            to.copy_from_slice(
                &parts[index % parts.len()].records[index / parts.len() * words..][..words],
            );
        }
        let shape = problem.result_shape(parts.len() * words);
        let records = ArrayD::from_shape_vec(shape, side_by_side).expect("sized from the shape");
        let loan = self.loan();
        let gpu = self.with_own_ledger(Supply::Overwritten(&loan))?;
        let upload = |tensor| {
            gpu.upload_all(&[("tensor", tensor)], Supply::Overwritten(&loan))
                .map(|mut one| one.remove(0))
        };
        let records = upload(records.into())?;
        let sink = sink.as_deref().map(|sink| upload(sink.into())).transpose()?;
        let outputs = self.outputs_from(Supply::Zeroed(&loan), &[Outputs::of(problem, &kind)])?;

        let mut buffers = Buffers::default();
        let records = buffers.place(&records);
        let inputs = Inputs { sink: sink.map(|sink| buffers.place(&sink)), ..Inputs::default() };
        let placed = outputs[0].map(|_, tensor| buffers.place(tensor));
        let schedule = schedule::lower_merge(
            &self.proven_hardware([], &kind, &mut Vec::new())?,
            problem,
            &[records],
            &inputs,
            &placed,
        )?;
        let bound = gpu.bind(&schedule, &buffers, &Workspace::on_loan(&loan))?;
        Prepared { gpu, bound, outputs, loan }.run_once()
    }

    /// Tensors of one name lie together, so that one binding reaches those of many requests. The
    /// bytes between them are left as they were, as those around a caller's own tensors are.
    pub(crate) fn upload_inputs<'a, 't: 'a>(
        &self,
        batch: impl Iterator<Item = &'a Inputs<Tensor<'t>>>,
        loan: &Loan,
    ) -> Result<Vec<Inputs<DeviceTensor>>> {
        let (mut tensors, mut uploaded) = (Vec::new(), Vec::new());
        for (request, inputs) in batch.enumerate() {
            tensors.extend(inputs.iter().map(|(name, tensor)| (request, (name, tensor.view()))));
            uploaded.push(Inputs::default());
        }
        tensors.sort_by_key(|(_, (name, _))| *name);
        let (owners, named): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        for ((request, (name, _)), tensor) in
            owners.into_iter().zip(&named).zip(self.upload_all(&named, Supply::Overwritten(loan))?)
        {
            *uploaded[request].field_mut(name).expect("an input's name") = Some(tensor);
        }
        Ok(uploaded)
    }
}

async fn only_result(pending: Pending<Vec<OnHost>>) -> Result<ArrayD<f32>> {
    let Outputs { stats, partial, .. } = pending.await?.remove(0);
    partial.or(stats).expect("a measure takes the place of the statistics").into_array()
}

fn records(pending: Pending<Vec<OnHost>>) -> Pending<Vec<f32>> {
    Box::pin(async move { Ok(only_result(pending).await?.into_raw_vec_and_offset().0) })
}
