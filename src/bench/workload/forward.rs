//! A case that is one plan, bound to random inputs.

use super::Runner;
use crate::bench::check::{self, FinishedCall};
use crate::bench::clock::Clock;
use crate::bench::{Case, Timing, buffers};
use crate::front_end::{Random, Result};
use crate::{Bound, DeviceTensor, Gpu, Inputs, Outputs, Plan};

pub struct Forward {
    gpu: Gpu,
    clock: Clock,
    case: Case,
    inputs: Vec<Inputs<DeviceTensor>>,
    outputs: Vec<Outputs>,
    plan: Plan,
    bound: Bound,
}

impl Forward {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        // Refuse a shape before spending time on its shaders and data.
        let layouts: Vec<_> = case.requests().iter().map(Case::layouts).collect();
        let inputs = buffers::allocate(gpu, &layouts)?;
        let plan = gpu.plan_batch(&case.options.attention(), &layouts)?;
        let outputs = plan.allocate_batch_outputs()?;
        let bound = plan.bind_batch(&inputs, &outputs)?;

        // The first request's buffers hold the tensors of all.
        let mut random = Random::new();
        for (_, tensor) in inputs[0].iter() {
            buffers::fill(gpu, tensor.buffer(), case.dtype, &mut random)?;
        }
        let clock = Clock::new(gpu)?;
        Ok(Self { gpu: gpu.clone(), clock, case: *case, inputs, outputs, plan, bound })
    }
}

impl Runner for Forward {
    fn time(&self) -> Result<Timing> {
        self.clock.time_call(|| self.gpu.submit(&self.bound))
    }

    /// Runs once, and compares sampled rows and heads with the reference.
    fn mismatches(&self) -> Result<Vec<String>> {
        self.time()?;
        check::mismatches(&self.case, |index, call| {
            FinishedCall::on_device(
                &self.gpu,
                call,
                &self.inputs[index],
                &self.plan,
                &self.outputs[index],
            )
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
