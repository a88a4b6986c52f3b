//! A plain call that is ready to be run and timed again and again.

use crate::bench::Timing;
use crate::bench::clock::{self, Clock};
use crate::front_end::{AnyBackend, Result};
use crate::{Attention, Bound, Gpu, Inputs, Output, Outputs, Plan, SimdLevel, Tensor};
use std::rc::Rc;

pub type HostInputs = Rc<Inputs<Tensor<'static>>>;

pub enum Call {
    OnGpu(Box<BoundCall>),
    OnCpu { level: SimdLevel, attention: Attention, inputs: HostInputs },
}

pub struct BoundCall {
    gpu: Gpu,
    clock: Clock,
    plan: Plan,
    outputs: Outputs,
    bound: Bound,
}

impl Call {
    pub fn new(backend: &AnyBackend, attention: Attention, inputs: HostInputs) -> Result<Self> {
        let gpu = match backend {
            AnyBackend::Gpu(gpu) => gpu.clone(),
            &AnyBackend::Cpu(level) => return Ok(Self::OnCpu { level, attention, inputs }),
            AnyBackend::Reference => unreachable!("a pair refuses it"),
        };
        let inputs = inputs.try_map(|_, tensor| gpu.upload(tensor.view()))?;
        let plan = gpu.plan(&attention, &inputs)?;
        let outputs = plan.allocate_outputs()?;
        let (bound, clock) = (plan.bind(&inputs, &outputs)?, Clock::new(&gpu)?);
        Ok(Self::OnGpu(Box::new(BoundCall { gpu, clock, plan, outputs, bound })))
    }

    pub fn run(&self) -> Result<Output> {
        Ok(match self {
            Self::OnGpu(call) => {
                call.gpu.submit(&call.bound)?;
                call.plan.read(&call.outputs)?
            }
            Self::OnCpu { level, attention, inputs } => attention.run(level, inputs)?,
        })
    }

    pub fn time(&self) -> Result<Timing> {
        match self {
            Self::OnGpu(call) => call.clock.time_call(|| call.gpu.submit(&call.bound)),
            Self::OnCpu { .. } => clock::time_on_host(|| self.run()),
        }
    }

    pub fn kernel(&self) -> String {
        match self {
            Self::OnGpu(call) => call.plan.kernel(),
            Self::OnCpu { level, .. } => level.to_string(),
        }
    }
}
