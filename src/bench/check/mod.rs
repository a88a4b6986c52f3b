//! Compares parts of a case's results with the reference, which is too slow for all of them.

mod any_tensor;
pub mod cache_step;
mod head;
mod kv_head;
pub mod packed_step;
mod rows;

pub use any_tensor::AnyTensor;

use super::Case;
use crate::front_end::Result;
use crate::{DeviceTensor, Gpu, Inputs, Output, Outputs, Plan, Stats, Tensor};
use std::collections::BTreeSet;

/// One call of a case that has run, wherever its tensors are.
pub struct FinishedCall<'a> {
    pub case: Case,
    pub inputs: Inputs<AnyTensor<'a>>,
    results: Vec<(&'static str, AnyTensor<'a>)>,
}

impl<'a> FinishedCall<'a> {
    pub fn on_device(
        gpu: &'a Gpu,
        case: Case,
        inputs: &Inputs<DeviceTensor>,
        plan: &Plan,
        outputs: &Outputs,
    ) -> Result<Self> {
        let tensors = [
            ("out", &outputs.out),
            ("weights", &outputs.weights),
            ("head_summary", &outputs.head_summary),
            ("width_by_position", &outputs.width_by_position),
            ("d_q", &outputs.d_q),
            ("d_k", &outputs.d_k),
            ("d_v", &outputs.d_v),
        ];
        let mut results: Vec<_> = tensors
            .into_iter()
            .filter_map(|(name, tensor)| Some((name, AnyTensor::Device(gpu, tensor.clone()?))))
            .collect();
        let stats = if case.backward { Stats::empty() } else { case.options.stats() };
        let stats = stats.per_row() | stats.per_key();
        for (stat, name) in stats.iter().zip(stats.names()) {
            results.push((name, AnyTensor::Device(gpu, plan.statistic(outputs, stat)?)));
        }
        Ok(Self { case, inputs: AnyTensor::of_device(gpu, inputs), results })
    }

    pub fn on_host(case: Case, inputs: &'a Inputs<Tensor<'_>>, output: &'a Output) -> Self {
        let results = output.iter().map(|(name, tensor)| (name, AnyTensor::Host(tensor))).collect();
        Self { case, inputs: AnyTensor::of_host(inputs), results }
    }

    pub fn result(&self, name: &str) -> Option<&AnyTensor<'a>> {
        self.results.iter().find_map(|(known, view)| (*known == name).then_some(view))
    }
}

/// A line for each sampled result that is wrong. `request` gives the case's call with an index.
pub fn mismatches<'a>(
    case: &Case,
    request: impl Fn(usize, Case) -> Result<FinishedCall<'a>>,
) -> Result<Vec<String>> {
    let (calls, mut lines) = (case.requests(), Vec::new());
    for index in sampled(&calls) {
        let request = request(index, calls[index])?;
        let whole =
            if case.backward { request.group_mismatches()? } else { request.head_mismatches()? };
        lines.extend(
            request.row_mismatches()?.into_iter().chain(whole).map(|line| {
                if calls.len() == 1 { line } else { format!("request {index}, {line}") }
            }),
        );
    }
    Ok(lines)
}

/// The first, middle and last, and the shortest and longest, which may get other kernels.
fn sampled(calls: &[Case]) -> BTreeSet<usize> {
    let last = calls.len() - 1;
    let keys = |&index: &usize| calls[index].keys;
    let extremes = [(0..=last).min_by_key(keys), (0..=last).max_by_key(keys)];
    extremes.into_iter().flatten().chain([0, last / 2, last]).collect()
}
