//! A case that is the backward plan alone, bound to what one forward pass saved.

use super::Runner;
use crate::bench::check::{self, FinishedCall};
use crate::bench::clock::Clock;
use crate::bench::{Case, Timing, buffers};
use crate::front_end::{Random, Result};
use crate::{Bound, DeviceTensor, Gpu, Inputs, Outputs, Plan};

pub struct Backward {
    gpu: Gpu,
    clock: Clock,
    case: Case,
    /// Without `saved`, so that the reference can take them.
    inputs: Inputs<DeviceTensor>,
    /// With the forward pass's `out`.
    outputs: Outputs,
    plan: Plan,
    bound: Bound,
}

impl Backward {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        let attention = case.options.attention();
        let inputs = buffers::allocate(gpu, &[case.layouts()])?.remove(0);
        let mut qkv = inputs.clone();
        (qkv.d_out, qkv.d_entropy, qkv.d_lse) = (None, None, None);
        let forward = gpu.plan(&attention.clone().save_for_backward(), &qkv)?;
        let results = forward.allocate_outputs()?;
        let saving = forward.bind(&qkv, &results)?;

        let with_saved = inputs.clone().saved(results.saved.expect("the plan saves"));
        let plan = gpu.plan(&attention, &with_saved)?;
        let mut outputs = plan.allocate_outputs()?;
        let bound = plan.bind(&with_saved, &outputs)?;
        outputs.out = results.out;

        let mut random = Random::new();
        for (_, tensor) in inputs.iter() {
            buffers::fill(gpu, tensor.buffer(), tensor.layout().dtype(), &mut random)?;
        }
        gpu.submit(&saving)?;
        Ok(Self {
            gpu: gpu.clone(),
            clock: Clock::new(gpu)?,
            case: *case,
            inputs,
            outputs,
            plan,
            bound,
        })
    }
}

impl Runner for Backward {
    fn time(&self) -> Result<Timing> {
        self.clock.time_call(|| self.gpu.submit(&self.bound))
    }

    /// Runs once, and checks sampled rows of `d_q` and every gradient of one KV head.
    fn mismatches(&self) -> Result<Vec<String>> {
        self.time()?;
        check::mismatches(&self.case, |_, call| {
            FinishedCall::on_device(&self.gpu, call, &self.inputs, &self.plan, &self.outputs)
        })
    }

    fn kernel(&self) -> String {
        self.plan.kernel()
    }

    fn extra_bytes(&self) -> Option<u64> {
        Some(self.bound.extra_bytes())
    }

    fn submissions(&self) -> Option<usize> {
        Some(self.bound.submissions().len())
    }

    fn plan(&self) -> Option<&Plan> {
        Some(&self.plan)
    }
}
