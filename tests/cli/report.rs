//! `report`: the layers that it takes, and what it prints and writes. `report_page` opens the page.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, assert_near};
use serde_json::{Value, json};
use std::fs;

/// Queries of 1 and keys of head size 1, so that each head's scores are its keys.
pub fn layer(keys_by_head: &[&[f64]]) -> [(&'static str, Tensor); 2] {
    let (shape, keys) = ([keys_by_head.len(), keys_by_head[0].len(), 1], keys_by_head.concat());
    [("q", Tensor::f32(&shape, vec![1.0; keys.len()])), ("k", Tensor::f32(&shape, keys))]
}

fn html(sandbox: &Sandbox) -> String {
    fs::read_to_string(sandbox.path("report.html")).unwrap()
}

pub fn data(sandbox: &Sandbox) -> Value {
    let html = html(sandbox);
    let (_, rest) = html.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

fn of_layers(sandbox: &Sandbox, field: &str) -> Value {
    data(sandbox)["layers"].as_array().unwrap().iter().map(|layer| layer[field].clone()).collect()
}

#[test]
fn the_strongest_sink_of_a_gpt2_layer_is_the_one_pytorch_found() {
    let sandbox = Sandbox::with_copy_of("assets/gpt2_layer5.safetensors");
    let stored = sandbox.load("input.safetensors");
    let printed = sandbox.on_gpu("report input.safetensors");
    let line =
        format!("layer 5, head 1: {:.3} on key 0 \"The\"", stored["key_mass"].values[128] / 128.0);
    assert_mentions(&printed.stdout, &["mask: causal\n", "Heads with a sink: 12 of 12."]);
    assert_mentions(&printed.stdout, &["backend gpu", &format!(" 1. {line}"), "Wrote report.html"]);
    assert_mentions(&html(&sandbox), &[&format!(">{line}</a>")]);

    let heads = &of_layers(&sandbox, "heads")[0];
    for (head, rows) in stored["entropy"].values.chunks(128).enumerate() {
        let entropy = rows.iter().sum::<f64>() / 128.0;
        assert_near(heads[head]["entropy"].as_f64().unwrap(), entropy, 1e-4);
    }
}

#[test]
fn later_sinks_collapse_and_nan_are_listed() {
    let sandbox = Sandbox::new();
    let [even, sink, sharp, broken] =
        [0.0, 7f64.ln(), 30.0, f64::NAN].map(|x| [0.0, 0.0, 0.0, x, 0.0, 0.0, 0.0, 0.0]);
    sandbox.save("layer.npz", &layer(&[&even, &sink, &sharp, &broken]));
    let printed = sandbox.on_gpu("report layer.npz");
    let findings = [
        "Heads with a sink: 2 of 4.",
        "layer 0, head 2: 1.000 on key 3",
        "layer 0, head 1: 0.500 on key 3",
        "Heads flagged: 2 of 4.",
        "layer 0, head 3: NaN",
        "layer 0, head 2: near collapse",
    ];
    for text in [&printed.stdout, &html(&sandbox)] {
        assert_mentions(text, &findings);
        assert!(findings.map(|finding| text.find(finding)).is_sorted());
    }
    // The first key counts beside the one that was found.
    let on_sinks = of_layers(&sandbox, "heads")[0][1]["onSinks"].as_f64().unwrap();
    assert_near(on_sinks, 8.0 / 14.0, 1e-4);
}

#[test]
fn layers_go_in_natural_order_and_keep_their_own_numbers_and_rules() {
    let sandbox = Sandbox::new();
    let tensors = layer(&[&[0.0; 8]]);
    let local = [("layer", "10"), ("causal", "true"), ("window", "3")];
    sandbox.save_capture("model/10.safetensors", &tensors, &local);
    sandbox.save_capture("model/2.safetensors", &tensors, &[("layer", "2"), ("causal", "true")]);
    fs::write(sandbox.path("model/notes.txt"), "no layer").unwrap();
    fs::write(sandbox.path("model/._2.safetensors"), "no layer").unwrap();

    let printed = sandbox.exits(0, "report model --window 5 --backend reference");
    assert_mentions(&printed.stdout, &["mask: causal in 1 layer; causal, window 3 in 1 layer"]);
    assert_eq!(of_layers(&sandbox, "number"), json!([2, 10]));
    assert_eq!(of_layers(&sandbox, "rule"), json!(["causal", "causal, window 3"]));
    assert_eq!(of_layers(&sandbox, "cache"), json!(["a window of 5 keys", "a window of 3 keys"]));

    let files = "model/10.safetensors model/2.safetensors";
    sandbox.exits(0, &format!("report {files} --window 5 --ignore-metadata --backend reference"));
    assert_eq!(of_layers(&sandbox, "number"), json!([0, 1]));
    assert_eq!(of_layers(&sandbox, "file")[0], "2.safetensors");
    assert_eq!(of_layers(&sandbox, "cache")[1], "a band of 5 keys around each query");
}

#[test]
fn the_page_names_no_folder() {
    let (sandbox, [q, k]) = (Sandbox::new(), layer(&[&[0.0; 2]]));
    sandbox.save_capture("private/q.safetensors", &[q], &[("model", "/home/private/tuned/")]);
    sandbox.save("private/k.npy", &[k]);
    sandbox.on_cpu(1, "report private k=private/k.npy");
    assert_eq!(of_layers(&sandbox, "file")[0], "q.safetensors k=k.npy");
    assert_mentions(&html(&sandbox), &["<h1>Attention in tuned</h1>"]);
    assert!(!html(&sandbox).contains("private"));
}

#[test]
fn uniform_attention_on_a_short_text_has_no_sink() {
    let sandbox = Sandbox::new();
    sandbox.save("layer.npz", &layer(&[&[0.0; 9]]));
    let printed = sandbox.on_cpu(1, "report layer.npz --causal");
    assert_mentions(&printed.stdout, &["Heads with a sink: 0 of 1."]);
}

#[test]
fn npy_pairs_make_one_layer() {
    let (sandbox, [q, k]) = (Sandbox::new(), layer(&[&[0.0, 1.0, 0.0]]));
    sandbox.save("q.npy", &[q]);
    sandbox.save("k.npy", &[k]);
    let printed = sandbox.exits(0, "report q=q.npy k=k.npy --target-entropy 1 --backend reference");
    assert_mentions(&printed.stdout, &["1 layer of 1 head, 3 tokens", "0 of 3 rows could not"]);
    assert_near(of_layers(&sandbox, "heads")[0][0]["entropy"].as_f64().unwrap(), 1.0, 1e-3);
}

#[test]
fn layers_that_do_not_fit_are_named_and_the_old_report_stays() {
    let sandbox = Sandbox::new();
    let two = || layer(&[&[0.0; 2]]);
    let first = [("model", "small"), ("tokens", r#"["a", "b"]"#)];
    sandbox.save_capture("a.safetensors", &two(), &first);
    fs::write(sandbox.path("report.html"), "old").unwrap();
    for (tensors, metadata, why) in [
        (layer(&[&[0.0; 2], &[0.0; 2]]), None, "it has 2 heads, not 1"),
        (layer(&[&[0.0; 3]]), None, "it has 3 queries, not 2"),
        (two(), Some(("model", "large")), "the model large, not small"),
        (two(), Some(("tokens", r#"["a", "c"]"#)), r#"token 1 is "c", not "b""#),
    ] {
        sandbox.save_capture("b.safetensors", &tensors, metadata.as_slice());
        let phrases = ["b.safetensors does not fit with a.safetensors", why];
        sandbox.refuses("report . --backend reference", &[why]);
        sandbox.refuses("report a.safetensors b.safetensors --backend reference", &phrases);
    }
    assert_eq!(html(&sandbox), "old");
    assert_eq!(sandbox.files(), ["a.safetensors", "b.safetensors", "report.html"]);
}

#[test]
fn bad_inputs_and_outputs_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.refuses("report .", &["no .safetensors or .npz files"]);
    sandbox.save("empty.npz", &layer(&[&[]]));
    sandbox.save("layer.npz", &layer(&[&[0.0; 2]]));
    sandbox.save_capture("short.safetensors", &layer(&[&[0.0; 2]]), &[("tokens", r#"["a"]"#)]);
    for (line, phrase) in [
        ("missing", "missing"),
        ("empty.npz", "empty.npz has no queries"),
        ("short.safetensors", "2 keys, but the metadata list 1"),
        ("layer.npz --window 0", "at least 1"),
        ("layer.npz --out layer.npz", "also an input"),
        ("layer.npz --out empty.npz", "it holds `q`"),
        ("layer.npz --out new.npz", "a report is HTML"),
        ("layer.npz --out nowhere/report.html", "no folder"),
    ] {
        sandbox.refuses(&format!("report {line} --backend reference"), &[phrase]);
    }
}

/// 294 tokens are enough to fill the budget: longer inputs are pooled to pictures of that size.
#[test]
fn a_report_of_32_layers_of_32_heads_stays_under_20_mb() {
    let sandbox = Sandbox::new();
    let (q, k) =
        (Tensor::f32(&[32, 294, 1], [1.0; 32 * 294]), Tensor::f32(&[1, 294, 1], [0.0; 294]));
    let tokens = json!(vec!["<".repeat(100); 294]).to_string();
    let tensors = [("q", q), ("k", k)];
    for layer in 0..32 {
        let metadata = [("tokens", &*tokens), ("causal", "true"), ("window", "2")];
        sandbox.save_capture(&format!("model/{layer}.safetensors"), &tensors, &metadata);
    }
    sandbox.on_gpu("report model");
    let bytes = html(&sandbox).len();
    assert!((15_000_000..20_000_000).contains(&bytes), "{bytes} bytes");
}
