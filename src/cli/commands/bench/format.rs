//! Measurements as a table for people, and as JSON for scripts.

use crate::Gpu;
use crate::bench::{Case, Measurement, Operation, Peaks};
use crate::cli::table::table;
use crate::front_end::AnyBackend;
use crate::front_end::text::{describe_adapter, describe_cpu, driver};
use indicatif::BinaryBytes;
use serde_json::{Value, json};
use std::time::Duration;

pub fn to_json(measurement: &Measurement, peaks: &Peaks, backend: &AnyBackend) -> Value {
    let Measurement { case, median, .. } = measurement;
    let options = &case.options;
    let (operation, [kv_heads, head_dim, value_dim]) = match case.operation {
        Operation::Attention { kv_heads, head_dim, value_dim } => {
            let name = match case {
                Case { streamed: true, .. } => "stream",
                Case { with_forward: true, .. } => "forward+backward",
                Case { backward: true, .. } => "backward",
                _ => "attention",
            };
            (name, [kv_heads, head_dim, value_dim].map(Some))
        }
        Operation::Softmax => ("softmax", [None; 3]),
    };
    let line = json!({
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
        "submissions": measurement.submissions,
        "kernel": measurement.kernel,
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
    });
    with_backend(line, backend)
}

/// Adds the keys that say where it ran.
pub fn with_backend(mut line: Value, backend: &AnyBackend) -> Value {
    let gpu = backend.gpu();
    line["backend"] = json!(if gpu.is_some() { "gpu" } else { "cpu" });
    line["adapter"] = json!(gpu.map(|gpu| &gpu.info().name));
    line["driver"] = json!(gpu.map(|gpu| driver(gpu.info())));
    line["software"] = json!(gpu.map(Gpu::is_software));
    line["threads"] = json!(gpu.is_none().then(rayon::current_num_threads));
    line
}

pub fn skipped_json(case: &Case, reason: &str) -> Value {
    json!({
        "case": case.name,
        "dtype": case.dtype.to_string(),
        "stats": case.options.stats().names().collect::<Vec<_>>(),
        "skipped": reason,
    })
}

pub fn describe_backend(backend: &AnyBackend) -> String {
    match backend {
        AnyBackend::Gpu(gpu) if gpu.is_software() => format!(
            "backend gpu, on {}\nThese are CPU times: they say little about a hardware GPU.",
            describe_adapter(gpu)
        ),
        AnyBackend::Gpu(gpu) => format!("backend gpu, on {}", describe_adapter(gpu)),
        AnyBackend::Cpu(level) => format!(
            "backend cpu, kernel {level}, on {}\n\
             Each time is of a whole call, allocation of its results included.",
            describe_cpu()
        ),
        AnyBackend::Reference => unreachable!("the command refuses it"),
    }
}

pub fn describe_peaks(peaks: &Peaks, backend: &AnyBackend) -> String {
    format!(
        "The {} copies {:.1} GB/s, and does f32 multiply-adds (FMA) at {:.1} GFLOP/s.",
        backend.gpu().map_or("CPU", |_| "device"),
        peaks.copy_gb_per_s,
        peaks.fma_gflops
    )
}

pub fn to_table(measurements: &[Measurement], peaks: &Peaks, backend: &AnyBackend) -> String {
    let rows: Vec<_> = measurements.iter().map(|each| cells(each, peaks, backend)).collect();
    let header = rows[0].iter().map(|(title, _)| *title);
    let rows = rows.iter().map(|row| row.iter().map(|(_, cell)| cell.clone()).collect::<Vec<_>>());
    let mut remarks: Vec<_> =
        measurements.iter().filter_map(|x| over_forward(x, measurements)).collect();
    if measurements.iter().any(|each| each.case.with_forward) {
        remarks.push("On the CPU a backward case times forward and backward together.".into());
    }
    let gap = if remarks.is_empty() { "" } else { "\n\n" };
    format!("{}{gap}{}", table(header, 5, rows), remarks.join("\n"))
}

/// With their titles. Only a GPU has the columns that are about a device.
fn cells(
    measurement: &Measurement,
    peaks: &Peaks,
    backend: &AnyBackend,
) -> Vec<(&'static str, String)> {
    let Measurement { case, kernel, extra_bytes, median, .. } = measurement;
    let time = |time| format!("{:.3}", milliseconds(time));
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let all = [
        ("case", Some(case.name.into())),
        ("shape", Some(shape(case))),
        ("type", Some(case.dtype.to_string())),
        ("stats", Some(case.options.stats().to_string())),
        ("kernel", Some(kernel.clone())),
        ("ms", Some(time(median.host))),
        ("device ms", backend.gpu().map(|_| median.device.map_or("-".into(), time))),
        ("GFLOP/s", Some(format!("{:.2}", measurement.gflops()))),
        ("of FMA", Some(percent(measurement.share_of_fma(peaks)))),
        ("GB/s", Some(format!("{:.2}", measurement.gb_per_s()))),
        ("of copy", Some(percent(measurement.share_of_copy(peaks)))),
        ("extra memory", extra_bytes.map(|bytes| BinaryBytes(bytes).to_string())),
    ];
    all.into_iter().filter_map(|(title, cell)| Some((title, cell?))).collect()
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

pub fn shape(case: &Case) -> String {
    let Case { batch, heads, queries, keys, .. } = *case;
    let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
        return format!("B{batch} H{heads} {queries}x{keys}");
    };
    let groups = if kv_heads == heads { String::new() } else { format!("/{kv_heads}") };
    let values = if value_dim == head_dim { String::new() } else { format!("/{value_dim}") };
    let bound = if case.ragged { "<=" } else { "" };
    format!("B{batch} H{heads}{groups} {bound}{queries}x{keys} D{head_dim}{values}")
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
