//! The page that `report` writes, as headless Chromium shows it.

use crate::browser::ask;
use crate::report::layer;
use crate::sandbox::{Sandbox, assert_mentions};
use serde_json::json;

#[test]
fn the_pictures_show_the_chosen_heads_numbers() {
    let sandbox = Sandbox::new();
    let (even, sink) = ([0.0; 8], [9f64.ln(), 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    let metadata = [("causal", "true"), ("tokens", r#"["a","b","c","d","e","f","g","h"]"#)];
    sandbox.save_capture("model/0.safetensors", &layer(&[&even, &[f64::NAN; 8]]), &metadata);
    sandbox.save_capture("model/1.safetensors", &layer(&[&even, &sink]), &metadata);
    sandbox.on_gpu("report model --window 2 --keep-first 1");

    let questions = r##"
        const last = 7.5 / 8;
        const opened = {
            head: text("#chosen"),
            weights: [pointAt("#heatmap", 0.5 / 8, last), pointAt("#heatmap", last, 0.5 / 8)[2]],
            curves: ["#key-mass", "#width", "#variation"].map((plot) => pointAt(plot, last)),
            titles: texts(".axis-title"),
            topKeys: [text("#top-query"), ...texts("#top-keys li")],
            cells: all(".cell").length,
            marks: all(".mark").length,
        };
        const { y, height } = all("#heatmap .frame")[0].getBoundingClientRect();
        all("#heatmap")[0].dispatchEvent(new MouseEvent("click", { clientY: y + (1.5 / 8) * height }));
        const second = [text("#top-query"), ...texts("#top-keys li")];
        await choosing(() => all("#sink-map .cell")[2].dispatchEvent(new MouseEvent("click")));
        const clicked = [text("#chosen"), pointAt("#width", last)[1]];
        await choosing(() => all("#concerns a")[0].click());
        const flagged = [text("#chosen"), pointAt("#heatmap", 0.5 / 8, last)[2], text("#top-query")];
        await choosing(() => {
            all("#head")[0].value = 0;
            all("#head")[0].dispatchEvent(new Event("change"));
        });
        const selected = text("#chosen");
        pointAt("#heatmap", 0.5 / 8, last);
        const tooltipIsHidden = [all("#tooltip")[0].hidden];
        await choosing(() => history.back());
        tooltipIsHidden.push(all("#tooltip")[0].hidden);
        return { opened, second, clicked, flagged, selected, tooltipIsHidden };
    "##;
    // The last row's weights are 9/16 and seven of 1/16. A window keeps 2/16, or 11/16 with key 0.
    let query = r#"query 7 "h""#;
    let expected = json!({
        "opened": {
            "head": "Layer 1, head 1",
            "weights": [[query, r#"key 0 "a""#, "weight: 0.56"], "weight: 0"],
            "curves": [
                [r#"key 7 "h""#, "key mass: 0.0625"],
                [query, "effective width: 4.65", "visible keys: 8"],
                [query, "keeping the first key: 0.313", "keeping none: 0.875"],
            ],
            "titles": [
                "head", "layer", "mean entropy (nats)", "head", "layer", "share of all weight",
                "key", "query", "weight (log scale)", "key position", "mass (log scale)",
                "query position", "keys (log scale)", "query position", "total variation",
            ],
            "topKeys": [
                r#"query 7 "h" reads:"#, r#" 0.562 on key 0 "a""#, r#" 0.0625 on key 1 "b""#,
                r#" 0.0625 on key 2 "c""#, r#" 0.0625 on key 3 "d""#,
            ],
            "cells": 8,
            "marks": 2,
        },
        "second": [r#"query 1 "b" reads:"#, r#" 0.9 on key 0 "a""#, r#" 0.1 on key 1 "b""#],
        "clicked": ["Layer 1, head 0", "effective width: 8"],
        "flagged": ["Layer 0, head 1", "weight: no number", r#"query 1 "b" has NaN in its results."#],
        "selected": "Layer 0, head 0",
        "tooltipIsHidden": [false, true],
    });
    assert_eq!(ask(&sandbox, "report.html", "", questions), expected);
}

#[test]
fn a_long_bidirectional_layer_is_pooled_and_compared_with_a_band() {
    let sandbox = Sandbox::new();
    let tokens = json!(Vec::from_iter((0..2560).map(|index| format!("t{index}")))).to_string();
    let tensors = layer(&[&[0.0; 2560], &[0.0; 2560]]);
    sandbox.save_capture("layer.safetensors", &tensors, &[("tokens", &tokens)]);
    sandbox.on_gpu("report layer.safetensors --window 1024 --keep-first 256");

    let questions = r##"
        return {
            head: text("#chosen"),
            topKey: [text("#top-query"), text("#top-keys li")],
            cell: pointAt("#heatmap", 0.5, 0.5),
            variation: pointAt("#variation", 0.5).slice(1),
        };
    "##;
    let answer = ask(&sandbox, "report.html", "#layer=0&head=1", questions);
    assert_eq!(answer["head"], "Layer 0, head 1");
    assert_eq!(
        answer["topKey"],
        json!([r#"query 2559 "t2559" reads:"#, r#" 0.000391 on key 0 "t0""#])
    );
    let cell = |line: usize| answer["cell"][line].as_str().unwrap();
    assert_mentions(cell(0), &["queries 12", " to 12", ", from \"t12"]);
    assert_eq!(cell(2), "weight: 0.002");
    assert_eq!(
        answer["variation"],
        json!(["keeping the first 256 keys: 0.5", "keeping none: 0.6"])
    );
}

#[test]
fn hostile_tokens_and_names_stay_text() {
    let tokens = [
        "</script><script>window.ran=1</script>",
        "<!--<script>",
        "<img src=x onerror=window.ran=1>",
        "\"'&amp;{{data}}\\",
    ];
    let model = "</title><img src=x onerror=window.ran=1>";
    let file = "<img src=x onerror=window.ran=1>.safetensors";
    let heads =
        [0, 1, 2, 3].map(|head| [0, 1, 2, 3].map(|key| if key == head { 30.0 } else { 0.0 }));
    let sandbox = Sandbox::new();
    sandbox.save_capture(
        &format!("model/{file}"),
        &layer(&heads.each_ref().map(|keys| &keys[..])),
        &[("tokens", &json!(tokens).to_string()), ("model", model)],
    );
    sandbox.on_gpu("report model");

    let questions = r##"
        const keys = [0, 1, 2, 3].map((key) => pointAt("#heatmap", (key + 0.5) / 4)[1]);
        await new Promise((resolve) => setTimeout(resolve, 500));
        return {
            ran: "ran" in window,
            // This one, the data and the page's own.
            scripts: all("script").length,
            images: all("img").length,
            title: [document.title, text("h1")],
            source: text("#source"),
            sinks: texts("#sinks li"),
            topKey: text("#top-keys li"),
            keys,
        };
    "##;
    let keys = [0, 1, 2, 3].map(|key| format!("key {key} \"{}\"", tokens[key]));
    let title = format!("Attention in {model}");
    let expected = json!({
        "ran": false,
        "scripts": 3,
        "images": 0,
        "title": [title, title],
        "source": format!("{file}: not causal"),
        "sinks": ([0, 1, 2, 3].map(|head| format!("layer 0, head {head}: 1.000 on {}", keys[head]))),
        "topKey": format!(" 1 on {}", keys[0]),
        "keys": keys,
    });
    assert_eq!(ask(&sandbox, "report.html", "", questions), expected);

    // The same token does run when it is markup, so the check above can fail.
    let html = std::fs::read_to_string(sandbox.path("report.html")).unwrap();
    let unescaped = html.replacen("<h1>", &format!("<h1>{}", tokens[0]), 1);
    std::fs::write(sandbox.path("unescaped.html"), unescaped).unwrap();
    assert_eq!(ask(&sandbox, "unescaped.html", "", r#"return "ran" in window;"#), true);
}
