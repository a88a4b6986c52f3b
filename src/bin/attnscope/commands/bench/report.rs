//! Measurements as a table for people, and as JSON for scripts.

use super::measurement::Measurement;
use super::peaks::Peaks;
use crate::backend::driver;
use crate::table::table;
use crate::workload::{Case, Operation};
use attnscope::Gpu;
use indicatif::BinaryBytes;
use serde_json::{Value, json};
use std::time::Duration;

pub fn to_json(measurement: &Measurement, peaks: &Peaks, gpu: &Gpu) -> Value {
    let Measurement { case, median, .. } = measurement;
    let options = &case.options;
    let (operation, [kv_heads, head_dim, value_dim]) = match case.operation {
        Operation::Attention { kv_heads, head_dim, value_dim } => {
            let name = match case {
                Case { streamed: true, .. } => "stream",
                Case { backward: true, .. } => "backward",
                _ => "attention",
            };
            (name, [kv_heads, head_dim, value_dim].map(Some))
        }
        Operation::Softmax => ("softmax", [None; 3]),
    };
    json!({
        "case": case.name,
        "dtype": case.dtype.to_string(),
        "stats": options.stats().names().collect::<Vec<_>>(),
        "median_ms": milliseconds(median.host),
        "min_ms": milliseconds(measurement.min),
        "max_ms": milliseconds(measurement.max),
        "device_ms": median.device.map(milliseconds),
        "runs": measurement.runs,
        "gflops": measurement.gflops(),
        "gb_per_s": measurement.gb_per_s(),
        "copy_gb_per_s": peaks.copy_gb_per_s,
        "fma_gflops": peaks.fma_gflops,
        "share_of_copy": measurement.share_of_copy(peaks),
        "share_of_fma": measurement.share_of_fma(peaks),
        "extra_bytes": measurement.extra_bytes,
        "kernel": measurement.kernel,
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
        "ragged": case.ragged,
        "causal": options.lookahead() == Some(0),
        "lookahead": options.lookahead(),
        "window": options.window,
        "keep_first": options.keep_first.unwrap_or(0),
    })
}

pub fn skipped_json(case: &Case, reason: &str) -> Value {
    json!({
        "case": case.name,
        "dtype": case.dtype.to_string(),
        "stats": case.options.stats().names().collect::<Vec<_>>(),
        "skipped": reason,
    })
}

pub fn describe_peaks(peaks: &Peaks) -> String {
    format!(
        "The device copies {:.1} GB/s, and does f32 multiply-adds (FMA) at {:.1} GFLOP/s.",
        peaks.copy_gb_per_s, peaks.fma_gflops
    )
}

pub fn to_table(measurements: &[Measurement], peaks: &Peaks) -> String {
    let header = [
        "case",
        "shape",
        "type",
        "stats",
        "kernel",
        "ms",
        "device ms",
        "GFLOP/s",
        "of FMA",
        "GB/s",
        "of copy",
        "extra memory",
    ];
    let time = |time| format!("{:.3}", milliseconds(time));
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let rows = measurements.iter().map(|measurement| {
        let Measurement { case, kernel, extra_bytes, median, .. } = measurement;
        [
            case.name.into(),
            shape(case),
            case.dtype.to_string(),
            case.options.stats().to_string(),
            kernel.clone(),
            time(median.host),
            median.device.map_or("-".into(), time),
            format!("{:.2}", measurement.gflops()),
            percent(measurement.share_of_fma(peaks)),
            format!("{:.2}", measurement.gb_per_s()),
            percent(measurement.share_of_copy(peaks)),
            BinaryBytes(*extra_bytes).to_string(),
        ]
    });
    let ratios: Vec<_> =
        measurements.iter().filter_map(|x| over_forward(x, measurements)).collect();
    let gap = if ratios.is_empty() { "" } else { "\n\n" };
    format!("{}{gap}{}", table(header, 5, rows), ratios.join("\n"))
}

/// How a backward case's time compares with that of its forward case, if that ran too.
fn over_forward(backward: &Measurement, all: &[Measurement]) -> Option<String> {
    let forward = all.iter().find(|other| backward.case.is_backward_of(&other.case))?;
    Some(format!(
        "{} takes {:.2} times as long as {}, in {}.",
        backward.case.name,
        backward.median.host.div_duration_f64(forward.median.host),
        forward.case.name,
        backward.case.dtype
    ))
}

fn shape(case: &Case) -> String {
    let Case { batch, heads, queries, keys, .. } = *case;
    let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
        return format!("B{batch} H{heads} {queries}x{keys}");
    };
    let groups = if kv_heads == heads { String::new() } else { format!("/{kv_heads}") };
    let values = if value_dim == head_dim { String::new() } else { format!("/{value_dim}") };
    let bound = if case.ragged { "<=" } else { "" };
    format!("B{batch} H{heads}{groups} {bound}{queries}x{keys} D{head_dim}{values}")
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
