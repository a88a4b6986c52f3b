//! `attnscope bench --serving` and `--variants`: the pairs, as a table for people and as JSON for scripts.

use super::format::{self, milliseconds};
use crate::bench::{Comparison, Operation, Pair, SideTime};
use crate::cli::table::table;
use crate::front_end::AnyBackend;
use indicatif::BinaryBytes;
use serde_json::{Value, json};

pub fn to_json(comparison: &Comparison, backend: &AnyBackend) -> Value {
    let case = &comparison.pair.case;
    let Operation::Attention { kv_heads, head_dim, value_dim } = case.operation else {
        unreachable!("no pair is a softmax");
    };
    let side = |side: &SideTime| {
        json!({
            "label": side.label,
            "kernel": side.kernel,
            "median_ms": milliseconds(side.median.host),
            "device_ms": side.median.device.map(milliseconds),
            "bytes": side.bytes,
        })
    };
    let line = json!({
        "pair": case.name,
        "dtype": case.dtype.to_string(),
        "ratio": comparison.ratio,
        "ratio_quartiles": comparison.ratio_quartiles,
        "memory_ratio": comparison.memory_ratio(),
        "rounds": comparison.rounds,
        "subject": side(&comparison.subject),
        "baseline": side(&comparison.baseline),
        "batch": case.batch,
        "heads": case.heads,
        "kv_heads": kv_heads,
        "queries": case.queries,
        "keys": case.keys,
        "head_dim": head_dim,
        "value_dim": value_dim,
    });
    format::with_backend(line, backend)
}

pub fn skipped_json(Pair { case, .. }: &Pair, reason: &str) -> Value {
    json!({ "pair": case.name, "dtype": case.dtype.to_string(), "skipped": reason })
}

pub fn to_table(comparisons: &[Comparison]) -> String {
    let header = ["pair", "shape", "type", "A / B", "A ms", "B ms", "time A / B", "middle half"];
    let header = header.into_iter().chain(["A memory", "B memory", "memory A / B"]);
    format!(
        "{}\n\nA and B run in turn. A ratio of times is the median of the rounds' own.",
        table(header, 4, comparisons.iter().map(cells))
    )
}

fn cells(comparison: &Comparison) -> Vec<String> {
    let Comparison { pair, subject, baseline, ratio, ratio_quartiles: [low, high], .. } =
        comparison;
    let time = |side: &SideTime| format!("{:.3}", milliseconds(side.median.host));
    let memory = |side: &SideTime| side.bytes.map_or("-".into(), |x| BinaryBytes(x).to_string());
    vec![
        pair.case.name.into(),
        format::shape(&pair.case),
        pair.case.dtype.to_string(),
        format!("{} / {}", subject.label, baseline.label),
        time(subject),
        time(baseline),
        format!("{ratio:.2}"),
        format!("{low:.2} to {high:.2}"),
        memory(subject),
        memory(baseline),
        comparison.memory_ratio().map_or("-".into(), |ratio| format!("{ratio:.3}")),
    ]
}
