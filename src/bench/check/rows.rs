//! Checks a few rows of a request against the reference, which is too slow for all of them.

use super::{AnyTensor, FinishedCall};
use crate::Expected;
use crate::bench::{Case, Operation};
use crate::front_end::{Options, Result};
use std::ops::Range;

const ROWS_PER_SAMPLE: usize = 8;

/// Some rows of one head.
#[derive(Debug, PartialEq)]
struct Sample {
    batch: usize,
    head: usize,
    rows: Range<usize>,
}

impl FinishedCall<'_> {
    /// A line for each result that is wrong in the first, middle or last rows.
    pub fn row_mismatches(&self) -> Result<Vec<String>> {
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
        let read_rows =
            |view: &AnyTensor<'_>| view.read([*batch..batch + 1, *head..head + 1, rows.clone()]);
        let inputs = self.inputs.try_map(|name, view| match (name, self.case.operation) {
            ("k" | "v", Operation::Attention { kv_heads, .. }) => {
                let own = head / (self.case.heads / kv_heads);
                view.read([*batch..batch + 1, own..own + 1])
            }
            _ => read_rows(view),
        })?;

        let mut results = Vec::new();
        let stats = self.case.options.stats().per_row();
        for name in ["out", "weights", "d_q"].into_iter().chain(stats.names()) {
            if let Some(view) = self.result(name) {
                results.push((name, read_rows(view)?));
            }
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
