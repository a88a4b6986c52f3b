//! Checks a few rows of a request against the reference, which is too slow for all of them.

use super::{Case, Operation};
use crate::options::Options;
use anyhow::Result;
use attnscope::{DeviceTensor, Expected, Gpu, Inputs, Outputs, Plan, Stats, Tensor};
use std::ops::Range;

const ROWS_PER_SAMPLE: usize = 8;

/// One call of a case, with its tensors.
pub struct Request {
    pub case: Case,
    pub inputs: Inputs<DeviceTensor>,
    pub outputs: Outputs,
}

/// Some rows of one head.
#[derive(Debug, PartialEq)]
struct Sample {
    batch: usize,
    head: usize,
    rows: Range<usize>,
}

impl Request {
    /// A line for each result that is wrong in the first, middle or last rows.
    pub fn mismatches(&self, gpu: &Gpu, plan: &Plan) -> Result<Vec<String>> {
        let Case { batch, heads, queries, .. } = self.case;
        let rows = ROWS_PER_SAMPLE.min(queries);
        let mut samples = Vec::from([0, 1, 2].map(|halves| {
            let first = (queries - rows) * halves / 2;
            let (batch, head) = ((batch - 1) * halves / 2, (heads - 1) * halves / 2);
            Sample { batch, head, rows: first..first + rows }
        }));
        samples.dedup();
        let found = samples.iter().map(|sample| self.mismatches_in(sample, gpu, plan));
        Ok(found.collect::<Result<Vec<_>>>()?.concat())
    }

    fn mismatches_in(&self, sample: &Sample, gpu: &Gpu, plan: &Plan) -> Result<Vec<String>> {
        let Sample { batch, head, rows } = sample;
        let of_head = |tensor: &DeviceTensor, head: usize| {
            tensor.slice(0, *batch..batch + 1)?.slice(1, head..head + 1)
        };
        let download_rows =
            |tensor: &DeviceTensor| gpu.download(&of_head(tensor, *head)?.slice(2, rows.clone())?);
        let inputs = self.inputs.try_map(|name, tensor| match (name, self.case.operation) {
            ("k" | "v", Operation::Attention { kv_heads, .. }) => {
                gpu.download(&of_head(tensor, head / (self.case.heads / kv_heads))?)
            }
            _ => download_rows(tensor),
        })?;

        let mut results: Vec<(&str, Tensor<'_>)> = Vec::new();
        let Outputs { out, weights, d_q, .. } = &self.outputs;
        for (name, tensor) in [("out", out), ("weights", weights), ("d_q", d_q)] {
            if let Some(tensor) = tensor {
                results.push((name, download_rows(tensor)?));
            }
        }
        let stats =
            if self.case.backward { Stats::empty() } else { self.case.options.stats().per_row() };
        for (stat, name) in stats.iter().zip(stats.names()) {
            results.push((name, download_rows(&plan.statistic(&self.outputs, stat)?)?));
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
