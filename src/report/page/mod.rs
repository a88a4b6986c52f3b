//! Fills in the page. Users' text reaches it only through `text` and `script_json`.

use super::Report;
use super::findings::{Concern, Findings, Ranking, describe_sink};
use super::layer::{Head, MeasuredLayer};
use super::pictures::{DECADES, cells};
use super::top_keys::listed_queries;
use crate::front_end::text::abridge;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

const TEMPLATE: &str = include_str!("report.html");
const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = concat!(
    include_str!("data.js"),
    include_str!("drawing.js"),
    include_str!("reading.js"),
    include_str!("charts.js"),
    include_str!("top_keys.js"),
    include_str!("search.js"),
    include_str!("main.js"),
);
/// Where the tokens would take more, the page gets the first of each heatmap cell, and some for the top
/// keys.
const MOST_BYTES_OF_TOKENS: usize = 2_000_000;
const MOST_TOKENS_FOR_TOP_KEYS: usize = 4096;
const LONGEST_FILE_NAME: usize = 200;

pub fn render(report: &Report, findings: &Findings) -> String {
    let value = |name: &str| match name {
        "title" => {
            text(&report.model.name().map_or("Attention".into(), |x| format!("Attention in {x}")))
        }
        "shape" => text(&report.describe_shape()),
        "mask" => text(&report.describe_masks()),
        "solved" => {
            report.target_entropy.map(|search| text(&search.to_string())).unwrap_or_default()
        }
        "backend" => text(report.describe_backend()),
        "version" => env!("CARGO_PKG_VERSION").into(),
        "sinks" => list(&findings.sinks),
        "concerns" => list(&findings.concerns),
        "data" => script_json(&data(report, findings)),
        "style" => STYLE.into(),
        "script" => SCRIPT.into(),
        other => unreachable!("the template has no slot {other}"),
    };
    // One pass over the template, so that a slot's name inside a value stays text.
    let mut pieces = TEMPLATE.split("{{");
    let mut html = String::from_iter(pieces.next());
    for piece in pieces {
        let (name, rest) = piece.split_once("}}").expect("each slot is closed");
        html.extend([&value(name), rest]);
    }
    html
}

/// For an element's content, not for an attribute.
fn text(raw: &str) -> String {
    raw.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// With no `<`, nothing in it can close the script element or open a comment there.
fn script_json(value: &Value) -> String {
    value.to_string().replace('<', "\\u003c")
}

fn list(list: &Ranking) -> String {
    let mut html = format!("<h2>{}</h2>\n<p>{}</p>\n<ol>\n", list.title, list.summary);
    for item in &list.items {
        let (layer, head, words) = (item.layer, item.head, text(&item.to_string()));
        html += &format!("<li><a href=\"#layer={layer}&amp;head={head}\">{words}</a></li>\n");
    }
    html + "</ol>"
}

fn data(report: &Report, findings: &Findings) -> Value {
    let Report { rows, resolution, cache, options, .. } = report;
    let layers = report.numbered().map(|(source, layer)| {
        json!({
            "number": source.number,
            "file": abridge(&source.label(), LONGEST_FILE_NAME),
            "rule": rule(layer),
            "cache": cache.describe(&layer.options),
            "heads": Vec::from_iter(layer.heads.iter().map(|each| head(each, layer, report))),
        })
    });
    let offset = options.query_offset.unwrap_or(rows.keys as i64 - rows.queries as i64);
    let tokens = tokens(report, offset);
    let has_every_token = tokens.len() + report.layers[0].first_token >= rows.keys;
    let first = findings.sinks.items.first().or(findings.concerns.items.first());
    json!({
        "sequences": rows.sequences,
        "queries": rows.queries,
        "keys": rows.keys,
        "queryOffset": offset,
        "rows": resolution.rows,
        "columns": resolution.columns,
        "listedQueries": resolution.listed_queries,
        "decades": DECADES,
        "prefix": options.prefix.unwrap_or(1),
        "keepFirst": cache.keep_first,
        "opensOn": first.map(|item| json!({"layer": item.layer, "head": item.head})),
        "tokens": tokens,
        "hasEveryToken": has_every_token,
        "layers": Vec::from_iter(layers),
    })
}

fn head(head: &Head, layer: &MeasuredLayer, report: &Report) -> Value {
    let Head { summary, pictures, .. } = head;
    json!({
        "entropy": summary.mean_entropy,
        "entropyShare": summary.entropy_share,
        "meanWidth": summary.mean_width,
        "maxLogit": summary.max_logit,
        "onSinks": head.on_sinks,
        "sink": head.sinks.first().map(|sink| describe_sink(sink, layer, &report.model)),
        "concern": Concern::of(head).map(|concern| concern.to_string()),
        "hasNaN": Concern::of(head) == Some(Concern::Nan),
        "weightMoved": head.cost.keeping_first.weight_moved,
        "outChange": head.cost.keeping_first.out_change,
        "weights": pictures.weights,
        "keyMass": pictures.key_mass,
        "width": pictures.width,
        "visible": pictures.visible,
        "dropped": pictures.dropped,
        "kept": pictures.kept,
        "topKeys": head.top_keys.packed_keys(),
        "topWeights": head.top_keys.weights,
    })
}

/// By position.
fn tokens(report: &Report, query_offset: i64) -> Map<String, Value> {
    let Report { rows, resolution, model, .. } = report;
    let bytes = |key: usize| Some(script_json(&json!({key.to_string(): model.token(key)?})).len());
    let bytes: usize = (0..rows.keys).map_while(bytes).sum();
    let positions: BTreeSet<usize> = if bytes <= MOST_BYTES_OF_TOKENS {
        (0..rows.keys).collect()
    } else {
        let queries = cells(rows.queries, resolution.rows)
            .filter_map(|cell| usize::try_from(cell.start as i64 + query_offset).ok());
        let of_cells = cells(rows.keys, resolution.columns).map(|cell| cell.start).chain(queries);
        of_cells.chain(positions_of_top_keys(report, query_offset)).collect()
    };
    let first = report.layers[0].first_token;
    let entry = |key: usize| Some((key.to_string(), model.token(first + key)?.into()));
    positions.into_iter().filter_map(entry).collect()
}

/// Those of the listed queries and their keys, from the last query back, until there are too many.
fn positions_of_top_keys(report: &Report, query_offset: i64) -> BTreeSet<usize> {
    let queries =
        Vec::from_iter(listed_queries(report.rows.queries, report.resolution.listed_queries));
    let mut positions = BTreeSet::new();
    for (row, &query) in queries.iter().enumerate().rev() {
        let heads = report.layers.iter().flat_map(|layer| &layer.heads);
        let keys = heads.flat_map(|Head { top_keys, .. }| {
            let count = top_keys.keys.len() / queries.len();
            top_keys.keys[row * count..][..count].iter().map(|&key| i64::from(key))
        });
        for position in [query as i64 + query_offset].into_iter().chain(keys) {
            if positions.len() == MOST_TOKENS_FOR_TOP_KEYS {
                return positions;
            }
            positions.extend(usize::try_from(position));
        }
    }
    positions
}

/// How a layer attends, in a few words.
fn rule(MeasuredLayer { options, mask, .. }: &MeasuredLayer) -> String {
    let parts = [
        Some(mask.clone()),
        options.scale.map(|x| format!("scale {x}")),
        options.softcap.map(|x| format!("softcap {x}")),
        options.temperature.map(|x| format!("temperature {x}")),
        options.softmax1.then(|| "softmax_1".into()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
