//! A case whose random inputs are on the device, ready to be checked and timed.

use super::{Case, Operation};
use crate::options::Options;
use crate::random::Random;
use anyhow::{Result, bail, ensure};
use attnscope::{Bound, DeviceTensor, Expected, Gpu, Inputs, Outputs, Plan, Tensor, wgpu};
use std::ops::Range;
use std::time::{Duration, Instant};

const ROWS_PER_SAMPLE: usize = 8;

pub struct Resident {
    gpu: Gpu,
    case: Case,
    inputs: Inputs<DeviceTensor>,
    outputs: Outputs,
    pub plan: Plan,
    pub bound: Bound,
}

/// Some rows of one head.
#[derive(Debug, PartialEq)]
struct Sample {
    batch: usize,
    head: usize,
    rows: Range<usize>,
}

impl Resident {
    pub fn new(gpu: &Gpu, case: &Case) -> Result<Self> {
        // Refuse a shape before spending time and memory on its data.
        let layouts = case.layouts();
        let limit = gpu.device().limits().max_buffer_size;
        for (name, layout) in layouts.iter() {
            let bytes = layout.bytes();
            ensure!(
                bytes <= limit,
                "`{name}` needs {bytes} bytes, but `max_buffer_size` is {limit}"
            );
        }
        let plan = gpu.plan(&case.options.attention(), &layouts)?;
        let outputs = plan.allocate_outputs()?;

        let mut random = Random::new();
        let inputs = layouts.try_map(|_, layout| {
            anyhow::Ok(gpu.upload(random.tensor(layout.dtype(), layout.shape())?)?)
        })?;
        let bound = plan.bind(&inputs, &outputs)?;
        Ok(Self { gpu: gpu.clone(), case: *case, inputs, outputs, plan, bound })
    }

    /// Runs once. The clock runs from submission to completion.
    pub fn time(&self) -> Result<Duration> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let device = self.gpu.device();
        // wgpu panics on an error that no scope catches.
        let scopes =
            [Internal, OutOfMemory, Validation].map(|filter| device.push_error_scope(filter));
        let mut encoder = device.create_command_encoder(&Default::default());
        self.bound.record(&mut encoder);
        let commands = encoder.finish();

        let start = Instant::now();
        self.gpu.queue().submit([commands]);
        let finished = device.poll(wgpu::PollType::wait_indefinitely());
        let elapsed = start.elapsed();

        let caught: Vec<_> = scopes.into_iter().rev().map(|scope| scope.pop()).collect();
        if let Some(error) = caught.into_iter().find_map(pollster::block_on) {
            bail!("the GPU failed: {error}");
        }
        finished?;
        Ok(elapsed)
    }

    /// Runs once, and compares the first, middle and last rows with the reference. Returns a line
    /// for each result that is wrong.
    pub fn mismatches(&self) -> Result<Vec<String>> {
        self.time()?;
        let Case { batch, heads, queries, .. } = self.case;
        let rows = ROWS_PER_SAMPLE.min(queries);
        let mut samples = Vec::from([0, 1, 2].map(|halves| {
            let first = (queries - rows) * halves / 2;
            let (batch, head) = ((batch - 1) * halves / 2, (heads - 1) * halves / 2);
            Sample { batch, head, rows: first..first + rows }
        }));
        samples.dedup();
        let found = samples.iter().map(|sample| self.mismatches_in(sample));
        Ok(found.collect::<Result<Vec<_>>>()?.concat())
    }

    fn mismatches_in(&self, sample: &Sample) -> Result<Vec<String>> {
        let Sample { batch, head, rows } = sample;
        let of_head = |tensor: &DeviceTensor, head: usize| {
            tensor.slice(0, *batch..batch + 1)?.slice(1, head..head + 1)
        };
        let download_rows = |tensor: &DeviceTensor| {
            self.gpu.download(&of_head(tensor, *head)?.slice(2, rows.clone())?)
        };
        let inputs = self.inputs.try_map(|name, tensor| match (name, self.case.operation) {
            ("k" | "v", Operation::Attention { kv_heads, .. }) => {
                self.gpu.download(&of_head(tensor, head / (self.case.heads / kv_heads))?)
            }
            _ => download_rows(tensor),
        })?;

        let mut results: Vec<(&str, Tensor<'_>)> = Vec::new();
        for (name, tensor) in [("out", &self.outputs.out), ("weights", &self.outputs.weights)] {
            if let Some(tensor) = tensor {
                results.push((name, download_rows(tensor)?));
            }
        }
        let stats = self.case.options.stats().per_row();
        for (stat, name) in stats.iter().zip(stats.names()) {
            results.push((name, download_rows(&self.plan.statistic(&self.outputs, stat)?)?));
        }

        let options =
            Options { query_offset: Some(self.case.position(rows.start)), ..self.case.options };
        let validation = Expected::new(&options.attention(), &inputs)?.check(results)?;
        let failed = validation.checks().iter().filter(|check| !check.passed());
        Ok(failed
            .map(|check| format!("batch {batch}, head {head}, rows {rows:?}: {check}"))
            .collect())
    }
}
