//! Per-head summaries that stay on the device until they are read.

use crate::{Error, Result};
use attnscope::HeadSummary;
use burn::tensor::Tensor;

/// A few numbers a head from one call, for a
/// [`CollapseMonitor`](attnscope::analysis::CollapseMonitor). They hold no autodiff graph.
#[derive(Clone, Debug)]
pub struct Summaries(pub(crate) Option<Tensor<2>>);

impl Summaries {
    /// Waits for the call, and copies one summary a head to the host.
    ///
    /// It is an error unless the input had `summarize(true)`, or if the device has lost one of the
    /// kernels' jobs.
    pub fn read(&self) -> Result<Vec<HeadSummary>> {
        let missing = || Error::argument("summaries", "none", "an input with `summarize(true)`");
        let table = self.0.as_ref().ok_or_else(missing)?;
        let values = table
            .try_to_vec_as::<f32>()
            .map_err(|error| Error::Read { reason: error.to_string() })?;
        crate::gpu(&table.device())?.check_jobs()?;
        Ok(values.chunks(table.dims()[1]).map(summary).collect())
    }
}

/// From a row of `Stats::HEAD_SUMMARY`, which is in the order of the fields.
fn summary(row: &[f32]) -> HeadSummary {
    let mut head = HeadSummary::default();
    head.queries = row[0] as usize;
    head.mean_entropy = row[1];
    head.least_entropy = row[2];
    head.entropy_share = row[3];
    head.mean_width = row[4];
    head.max_logit = row[5];
    head.sink_mass = row[6];
    head.prefix_mass = row[7];
    head
}
