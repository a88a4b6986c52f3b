//! The times of one case, for people and for scripts.

use crate::backend::driver;
use crate::table::table;
use crate::workload::{Case, Operation, Resident};
use anyhow::Result;
use attnscope::Gpu;
use indicatif::BinaryBytes;
use serde_json::{Value, json};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

const FEWEST_RUNS: usize = 5;
const TIME_BUDGET: Duration = Duration::from_secs(1);

pub struct Measurement {
    case: Case,
    kernel: String,
    extra_bytes: u64,
    /// Sorted, and never empty.
    times: Vec<Duration>,
}

impl Measurement {
    pub fn take(case: &Case, resident: &Resident, runs: Option<NonZeroUsize>) -> Result<Self> {
        // The device has idled, and may have clocked down, while the reference checked it.
        resident.time()?;
        let (start, mut times) = (Instant::now(), Vec::new());
        let is_enough = |done: usize| match runs {
            Some(runs) => done >= runs.get(),
            None => done >= FEWEST_RUNS && start.elapsed() >= TIME_BUDGET,
        };
        while !is_enough(times.len()) {
            times.push(resident.time()?);
        }
        times.sort_unstable();
        let (kernel, extra_bytes) = (resident.plan.kernel(), resident.bound.extra_bytes());
        Ok(Self { case: *case, kernel, extra_bytes, times })
    }

    fn median(&self) -> Duration {
        (self.times[(self.times.len() - 1) / 2] + self.times[self.times.len() / 2]) / 2
    }

    /// Billions a second.
    fn rate(&self, amount: f64) -> f64 {
        amount / self.median().as_secs_f64() / 1e9
    }

    pub fn to_json(&self, gpu: &Gpu) -> Value {
        let Self { case, times, .. } = self;
        let options = &case.options;
        let (operation, [kv_heads, head_dim, value_dim]) = match case.operation {
            Operation::Attention { kv_heads, head_dim, value_dim } => {
                ("attention", [kv_heads, head_dim, value_dim].map(Some))
            }
            Operation::Softmax => ("softmax", [None; 3]),
        };
        json!({
            "case": case.name,
            "dtype": case.dtype.to_string(),
            "stats": options.stats().names().collect::<Vec<_>>(),
            "median_ms": milliseconds(self.median()),
            "min_ms": milliseconds(times[0]),
            "max_ms": milliseconds(times[times.len() - 1]),
            "runs": times.len(),
            "gflops": self.rate(case.flops()),
            "gb_per_s": self.rate(case.bytes()),
            "extra_bytes": self.extra_bytes,
            "kernel": self.kernel,
            "adapter": gpu.info().name,
            "driver": driver(gpu.info()),
            "software": gpu.is_software(),
            "operation": operation,
            "batch": case.batch,
            "heads": case.heads,
            "kv_heads": kv_heads,
            "queries": case.queries,
            "keys": case.keys,
            "head_dim": head_dim,
            "value_dim": value_dim,
            "causal": options.lookahead() == Some(0),
            "lookahead": options.lookahead(),
            "window": options.window,
            "keep_first": options.keep_first.unwrap_or(0),
        })
    }
}

pub fn to_table(measurements: &[Measurement]) -> String {
    let header =
        ["case", "shape", "type", "stats", "kernel", "ms", "GFLOP/s", "GB/s", "extra memory"];
    let rows = measurements.iter().map(|measurement| {
        let Measurement { case, kernel, extra_bytes, .. } = measurement;
        [
            case.name.into(),
            shape(case),
            case.dtype.to_string(),
            case.options.stats().to_string(),
            kernel.clone(),
            format!("{:.3}", milliseconds(measurement.median())),
            format!("{:.2}", measurement.rate(case.flops())),
            format!("{:.2}", measurement.rate(case.bytes())),
            BinaryBytes(*extra_bytes).to_string(),
        ]
    });
    table(header, 5, rows)
}

fn shape(case: &Case) -> String {
    let Case { batch, heads, queries, keys, .. } = *case;
    let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
        return format!("B{batch} H{heads} {queries}x{keys}");
    };
    let groups = if kv_heads == heads { String::new() } else { format!("/{kv_heads}") };
    let values = if value_dim == head_dim { String::new() } else { format!("/{value_dim}") };
    format!("B{batch} H{heads}{groups} {queries}x{keys} D{head_dim}{values}")
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
