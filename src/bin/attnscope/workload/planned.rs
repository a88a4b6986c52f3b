//! A case that is one plan, bound to random inputs.

use super::clock::{Clock, Timing};
use super::sample::Request;
use super::{Case, Resident, data};
use crate::random::Random;
use anyhow::{Result, ensure};
use attnscope::{Bound, Gpu, Plan};
use std::collections::BTreeSet;

/// Each request takes host memory to plan, so a mistyped `--batch` must stop early.
const MOST_REQUESTS: usize = 1 << 16;

pub struct Planned {
    gpu: Gpu,
    clock: Clock,
    requests: Vec<Request>,
    plan: Plan,
    bound: Bound,
}

impl Planned {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        ensure!(
            !case.ragged || case.batch <= MOST_REQUESTS,
            "a ragged batch has at most {MOST_REQUESTS} requests"
        );
        // Refuse a shape before spending time on its shaders and data.
        let layouts: Vec<_> = case.requests().iter().map(Case::layouts).collect();
        let inputs = data::allocate(gpu, &layouts)?;
        let plan = gpu.plan_batch(&case.options.attention(), &layouts)?;
        let outputs = plan.allocate_batch_outputs()?;
        let bound = plan.bind_batch(&inputs, &outputs)?;

        // The first request's buffers hold the tensors of all.
        let mut random = Random::new();
        for (_, tensor) in inputs[0].iter() {
            data::fill(gpu, tensor.buffer(), case.dtype, &mut random)?;
        }
        let requests = case.requests().into_iter().zip(inputs).zip(outputs);
        let requests =
            requests.map(|((case, inputs), outputs)| Request { case, inputs, outputs }).collect();
        Ok(Self { gpu: gpu.clone(), clock: Clock::new(gpu)?, requests, plan, bound })
    }

    /// The first, middle and last, and the shortest and longest, which may get other kernels.
    fn sampled_requests(&self) -> BTreeSet<usize> {
        let last = self.requests.len() - 1;
        let keys = |&index: &usize| self.requests[index].case.keys;
        let extremes = [(0..=last).min_by_key(keys), (0..=last).max_by_key(keys)];
        extremes.into_iter().flatten().chain([0, last / 2, last]).collect()
    }
}

impl Resident for Planned {
    fn time(&self) -> Result<Timing> {
        self.clock.time(|encoder| self.bound.record(encoder))
    }

    /// Runs once, and compares sampled rows and heads with the reference.
    fn mismatches(&self) -> Result<Vec<String>> {
        self.time()?;
        let mut lines = Vec::new();
        for index in self.sampled_requests() {
            let request = &self.requests[index];
            let mut found = request.mismatches(&self.gpu, &self.plan)?;
            found.extend(request.head_mismatches(&self.gpu, &self.plan)?);
            lines.extend(found.into_iter().map(|line| match self.requests.len() {
                1 => line,
                _ => format!("request {index}, {line}"),
            }));
        }
        Ok(lines)
    }

    fn kernel(&self) -> String {
        self.plan.kernel()
    }

    fn extra_bytes(&self) -> u64 {
        self.bound.extra_bytes()
    }

    fn plan(&self) -> Option<&Plan> {
        Some(&self.plan)
    }
}
