//! A capture's metadata as the defaults of a command.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{self, Tensor};

/// Three tokens whose scores are all 2, with values 1, 2 and 3.
fn qkv() -> [(&'static str, Tensor); 3] {
    let ones = Tensor::f32(&[3, 2], [1.0; 6]);
    [("q", ones.clone()), ("k", ones), ("v", Tensor::f32(&[3, 1], [1.0, 2.0, 3.0]))]
}

fn capture(metadata: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save_capture("layer.safetensors", &qkv(), metadata);
    sandbox
}

#[test]
fn the_mask_rule_is_a_default_that_flags_override() {
    let sandbox = capture(&[("causal", "true"), ("window", "2")]);
    for (flags, out, taken) in [
        ("", [1.0, 1.5, 2.5], Some("--causal --window 2")),
        ("--window 1", [1.0, 2.0, 3.0], Some("--causal")),
        ("--lookahead 1", [1.5, 2.0, 2.5], Some("--window 2")),
        ("--keep-first 1", [1.0, 1.5, 2.0], Some("--causal --window 2")),
        ("--ignore-metadata", [2.0, 2.0, 2.0], None),
    ] {
        let printed = sandbox.on_gpu(&format!("run layer.safetensors {flags} --out out.npz"));
        sandbox.load("out.npz")["out"].assert_is(&[3, 1], &out, 3e-5);
        let note = taken.map(|taken| format!("note: taken from the capture's metadata: {taken}"));
        let notes: Vec<_> = printed.stderr.lines().filter(|x| x.starts_with("note:")).collect();
        assert_eq!(notes, Vec::from_iter(note.as_deref()));
    }
}

#[test]
fn scale_and_softcap_are_defaults_too() {
    let sandbox = capture(&[("scale", "0.25"), ("softcap", "2")]);
    for (flags, logit) in
        [("", 2.0 * 0.25f64.tanh()), ("--scale 3 --softcap 4", 4.0 * 1.5f64.tanh())]
    {
        let results = sandbox.results(&format!("run layer.safetensors --stats max_logit {flags}"));
        results["max_logit"].assert_is(&[3], &[logit; 3], 1e-4);
    }
}

#[test]
fn validate_takes_them() {
    let printed = capture(&[("causal", "true")]).exits(0, "validate layer.safetensors");
    assert_mentions(&printed.stderr, &["metadata: --causal"]);
}

#[test]
fn other_programs_metadata_are_left_alone() {
    let sandbox = Sandbox::new();
    let foreign = [("format", "pt"), ("causal", "true"), ("scale", "large")];
    tensors::save_with_metadata(&sandbox.path("layer.safetensors"), &qkv(), &foreign);
    sandbox.results("run layer.safetensors")["out"].assert_is(&[3, 1], &[2.0; 3], 3e-5);
}

#[test]
fn malformed_metadata_are_named_and_can_be_ignored() {
    for (key, value, expected) in [
        ("attnscope.format", "2", "reads only \"1\""),
        ("causal", "yes", "true or false"),
        ("window", "0", "above 0"),
        ("scale", "nan", "finite"),
        ("softcap", "-1", "above 0"),
        ("layer", "first", "whole number"),
        ("tokens", "[1, 2, 3]", "list of strings"),
    ] {
        let sandbox = capture(&[(key, value)]);
        let found = format!("`{key}` is \"{value}\"");
        for command in ["run", "validate", "report"] {
            let line = format!("{command} layer.safetensors");
            sandbox.refuses(&line, &["layer.safetensors", &found, expected]);
        }
        sandbox.exits(0, "run layer.safetensors --ignore-metadata --backend reference");
    }
}

#[test]
fn two_files_must_not_contradict_each_other() {
    let (sandbox, [q, k, _]) = (Sandbox::new(), qkv());
    sandbox.save_capture("q.safetensors", &[q], &[("causal", "true")]);
    sandbox.save_capture("k.safetensors", &[k], &[]);
    let phrases = ["q.safetensors and k.safetensors", "different metadata"];
    sandbox.refuses("run q.safetensors k.safetensors", &phrases);
}
