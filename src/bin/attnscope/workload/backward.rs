//! A case that is the backward plan alone, bound to what one forward pass saved.

use super::clock::{Clock, Timing};
use super::sample::Request;
use super::{Case, Resident, data, device};
use crate::random::Random;
use anyhow::Result;
use attnscope::{Bound, DeviceTensor, Gpu, Plan};

pub struct Backward {
    gpu: Gpu,
    clock: Clock,
    /// Its inputs lack `saved`, so that the reference can take them.
    request: Request,
    /// Of the forward pass.
    out: DeviceTensor,
    plan: Plan,
    bound: Bound,
}

impl Backward {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        let attention = case.options.attention();
        let inputs = data::allocate(gpu, &[case.layouts()])?.remove(0);
        let mut qkv = inputs.clone();
        (qkv.d_out, qkv.d_entropy, qkv.d_lse) = (None, None, None);
        let forward = gpu.plan(&attention.clone().save_for_backward(), &qkv)?;
        let results = forward.allocate_outputs()?;
        let saving = forward.bind(&qkv, &results)?;

        let with_saved = inputs.clone().saved(results.saved.expect("the plan saves"));
        let plan = gpu.plan(&attention, &with_saved)?;
        let outputs = plan.allocate_outputs()?;
        let bound = plan.bind(&with_saved, &outputs)?;

        let mut random = Random::new();
        for (_, tensor) in inputs.iter() {
            data::fill(gpu, tensor.buffer(), tensor.layout().dtype(), &mut random)?;
        }
        device::run(gpu, |encoder| saving.record(encoder))?;
        Ok(Self {
            gpu: gpu.clone(),
            clock: Clock::new(gpu)?,
            request: Request { case: *case, inputs, outputs },
            out: results.out.expect("a case has `v`"),
            plan,
            bound,
        })
    }
}

impl Resident for Backward {
    fn time(&self) -> Result<Timing> {
        self.clock.time(|encoder| self.bound.record(encoder))
    }

    /// Runs once, and checks sampled rows of `d_q` and every gradient of one KV head.
    fn mismatches(&self) -> Result<Vec<String>> {
        self.time()?;
        let mut lines = self.request.mismatches(&self.gpu, &self.plan)?;
        lines.extend(self.request.group_mismatches(&self.gpu, &self.out)?);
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
