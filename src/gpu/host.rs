//! Calls on host tensors: upload, run and read back.

use super::bind::{Buffers, Workspace};
use super::outputs::Goal;
use super::schedule;
use super::{Bound, DeviceTensor, Gpu, KvCache, Outputs, Plan};
use crate::backend::{Execute, Pending, Private, Sealed, Streaming};
use crate::error::try_filled;
use crate::spec::{Probe, Request, record};
use crate::{Backend, CacheConfig, Inputs, Output, Partial, Result, Tensor};
use ndarray::ArrayD;
use std::future::ready;

type OnHost = Outputs<Tensor<'static>>;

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
        let (plan, pending) = self.start(requests, Goal::Results)?;
        let labels: Vec<_> =
            plan.requests.iter().map(|request| (request.problem.stats(), request.kernel)).collect();
        Ok(Box::pin(async move {
            let results = pending.await?.into_iter().zip(labels);
            results
                .map(|(outputs, (stats, kernel))| outputs.into_output(stats, kernel.to_string()))
                .collect()
        }))
    }

    fn probe(&self, request: &Request<'_>, probe: &Probe) -> Result<Pending<ArrayD<f32>>> {
        let (_, pending) = self.start(std::slice::from_ref(request), Goal::Probe(probe.clone()))?;
        Ok(Box::pin(only_result(pending)))
    }

    fn stream(&self, config: &CacheConfig) -> Result<Box<dyn Streaming>> {
        Ok(Box::new(KvCache::with_workspace(self, config, &self.shared.stream_workspace)?))
    }

    fn partial(&self, request: &Request<'_>) -> Result<Pending<Vec<f32>>> {
        Ok(records(self.start(std::slice::from_ref(request), Goal::Record)?.1))
    }

    fn merge(&self, parts: &[Partial]) -> Result<Pending<Vec<f32>>> {
        Ok(records(self.start_merge(parts, Goal::Record)?))
    }

    fn finish(&self, parts: &[Partial]) -> Result<Pending<Output>> {
        let (pending, stats) = (self.start_merge(parts, Goal::Results)?, parts[0].problem.stats());
        Ok(Box::pin(async move { pending.await?.remove(0).into_output(stats, "merge".into()) }))
    }
}

impl Gpu {
    fn start(&self, requests: &[Request<'_>], goal: Goal) -> Result<(Plan, Pending<Vec<OnHost>>)> {
        let checked = requests
            .iter()
            .map(|request| (request.problem.clone(), request.inputs.map(Tensor::layout)));
        let plan = Plan::new(self, checked.collect(), goal)?;
        let outputs = plan.allocate_batch_outputs()?;
        let pending = self.releasing_on_error(|| {
            let inputs = self.upload_inputs(requests.iter().map(|request| &request.inputs))?;
            self.run_and_read(&plan.bind_batch(&inputs, &outputs)?, &outputs)
        })?;
        Ok((plan, pending))
    }

    fn start_merge(&self, parts: &[Partial], goal: Goal) -> Result<Pending<Vec<OnHost>>> {
        self.releasing_on_error(|| self.upload_and_merge(parts, goal))
    }

    fn upload_and_merge(&self, parts: &[Partial], goal: Goal) -> Result<Pending<Vec<OnHost>>> {
        let Partial { problem, sink, .. } = &parts[0];
        let words = record::WORDS + problem.value_dim;
        let mut side_by_side = try_filled("partials", problem.rows() * parts.len() * words, 0.0)?;
        for (index, to) in side_by_side.chunks_exact_mut(words).enumerate() {
            to.copy_from_slice(
                &parts[index % parts.len()].records[index / parts.len() * words..][..words],
            );
        }
        let shape = problem.result_shape(parts.len() * words);
        let records = self
            .upload(ArrayD::from_shape_vec(shape, side_by_side).expect("sized from the shape"))?;
        let sink = sink.as_deref().map(|sink| self.upload(sink)).transpose()?;
        let outputs = self.allocate_outputs(&[Outputs::of(problem, &goal)])?;

        let mut buffers = Buffers::default();
        let records = buffers.place(&records);
        let inputs = Inputs { sink: sink.map(|sink| buffers.place(&sink)), ..Inputs::default() };
        let placed = outputs[0].map(|_, tensor| buffers.place(tensor));
        let schedule = schedule::lower_merge(
            &self.shared.hardware,
            problem,
            &records,
            &inputs,
            &placed,
            &goal,
        )?;
        self.run_and_read(&self.bind(&schedule, &buffers, &Workspace::default())?, &outputs)
    }

    fn run_and_read(&self, bound: &Bound, outputs: &[Outputs]) -> Result<Pending<Vec<OnHost>>> {
        self.submit_and_read_outputs(|encoder| self.record_in_parts(bound, encoder), outputs)
    }

    /// Tensors of one name lie together, so that one binding reaches those of many requests.
    pub(super) fn upload_inputs<'a, 't: 'a>(
        &self,
        batch: impl Iterator<Item = &'a Inputs<Tensor<'t>>>,
    ) -> Result<Vec<Inputs<DeviceTensor>>> {
        let (mut tensors, mut uploaded) = (Vec::new(), Vec::new());
        for (request, inputs) in batch.enumerate() {
            tensors.extend(inputs.iter().map(|(name, tensor)| (request, (name, tensor.view()))));
            uploaded.push(Inputs::default());
        }
        tensors.sort_by_key(|(_, (name, _))| *name);
        let (owners, named): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        for ((request, (name, _)), tensor) in
            owners.into_iter().zip(&named).zip(self.upload_all(&named)?)
        {
            *uploaded[request].field_mut(name).expect("an input's name") = Some(tensor);
        }
        Ok(uploaded)
    }
}

async fn only_result(pending: Pending<Vec<OnHost>>) -> Result<ArrayD<f32>> {
    pending.await?.remove(0).stats.expect("it takes the place of the statistics").into_array()
}

fn records(pending: Pending<Vec<OnHost>>) -> Pending<Vec<f32>> {
    Box::pin(async move { Ok(only_result(pending).await?.into_raw_vec_and_offset().0) })
}
