//! A case on the CPU backend: the whole public call, on random host tensors.

use super::{Runner, check_host_room};
use crate::bench::check::{self, AnyTensor, FinishedCall};
use crate::bench::stream_setup::StreamSetup;
use crate::bench::{Case, Timing, clock};
use crate::front_end::{Random, Result};
use crate::{Attention, Inputs, Output, Plan, SimdLevel, Stream, Tensor};
use std::cell::RefCell;

pub struct OnCpu {
    level: SimdLevel,
    attention: Attention,
    inputs: Vec<Inputs<Tensor<'static>>>,
    /// A streamed case's full cache.
    stream: Option<RefCell<Stream>>,
    /// Of the first call, since each step of a stream changes its cache.
    mismatches: Vec<String>,
}

impl OnCpu {
    pub fn new(level: SimdLevel, case: &Case) -> Result<Self> {
        let (attention, inputs) = (case.options.attention(), random(&case.requests())?);
        let mut this = Self { level, attention, inputs, stream: None, mismatches: Vec::new() };
        let outputs = this.call()?;
        this.mismatches = check::mismatches(case, |index, call| {
            Ok(FinishedCall::on_host(call, &this.inputs[index], &outputs[index]))
        })?;
        Ok(this)
    }

    pub fn streamed(level: SimdLevel, case: &Case) -> Result<Self> {
        let setup = StreamSetup::new(case)?;
        let mut inputs = random(&[setup.history, setup.chunk])?;
        let history = inputs.remove(0);
        let mut stream = Stream::new(&level, &setup.cache)?;
        stream.push(&Attention::new(), &history)?;
        let attention = case.options.stream_attention();
        let found = stream.push(&attention, &inputs[0])?;
        let mismatches = check::cache_step::mismatches(
            &setup,
            &[&history, &inputs[0]].map(AnyTensor::of_host),
            &found,
        )?;
        Ok(Self { level, attention, inputs, stream: Some(RefCell::new(stream)), mismatches })
    }

    fn call(&self) -> Result<Vec<Output>> {
        Ok(match (&self.stream, &self.inputs[..]) {
            (Some(stream), chunk) => vec![stream.borrow_mut().push(&self.attention, &chunk[0])?],
            (None, [inputs]) => vec![self.attention.run(&self.level, inputs)?],
            (None, batch) => self.attention.run_batch(&self.level, batch)?,
        })
    }
}

fn random(calls: &[Case]) -> Result<Vec<Inputs<Tensor<'static>>>> {
    check_host_room(calls)?;
    let mut random = Random::new();
    let fill = |call: &Case| {
        call.layouts().try_map(|_, layout| random.tensor(layout.dtype(), layout.shape()))
    };
    calls.iter().map(fill).collect()
}

impl Runner for OnCpu {
    fn time(&self) -> Result<Timing> {
        clock::time_on_host(|| self.call())
    }

    fn mismatches(&self) -> Result<Vec<String>> {
        Ok(self.mismatches.clone())
    }

    fn kernel(&self) -> String {
        self.level.to_string()
    }

    fn extra_bytes(&self) -> Option<u64> {
        None
    }

    fn submissions(&self) -> Option<usize> {
        None
    }

    fn plan(&self) -> Option<&Plan> {
        None
    }
}
