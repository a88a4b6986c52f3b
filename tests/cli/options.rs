//! Each attention flag reaches the computation, and contradictions are refused.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::Tensor;

#[test]
fn mask_flags_choose_the_values_to_average() {
    let sandbox = Sandbox::with_qkv(&[]);
    for (flags, out) in [
        ("", [2.0, 2.0, 2.0]),
        ("--lookahead 1", [1.5, 2.0, 2.0]),
        ("--causal --window 2", [1.0, 1.5, 2.5]),
        ("--causal --window 1 --keep-first 1", [1.0, 1.5, 2.0]),
        ("--causal --query-offset -1", [0.0, 1.0, 1.5]),
        ("--causal --softmax1", [0.5, 1.0, 1.5]),
    ] {
        let results = sandbox.results(&format!("run qkv.safetensors {flags}"));
        results["out"].assert_is(&[3, 1], &out, 3e-5);
    }
}

#[test]
fn softcap_bounds_the_logit() {
    let results = Sandbox::new().results("softmax --values 5000,0 --softcap 50 --stats max_logit");
    results["max_logit"].assert_is(&[], &[50.0], 1e-3);
}

#[test]
fn stats_none_writes_only_out() {
    let results = Sandbox::with_qkv(&[]).results("run qkv.safetensors --stats none");
    assert_eq!(results.keys().collect::<Vec<_>>(), ["out"]);
}

#[test]
fn a_flag_and_a_tensor_for_one_thing_conflict() {
    for (tensor, flag, line) in [
        ("sink", "--softmax1", "run qkv.safetensors --softmax1"),
        ("temperature", "--temperature", "run qkv.safetensors --temperature 1"),
        ("scores", "--values", "softmax qkv.safetensors --values 1"),
    ] {
        let sandbox = Sandbox::with_qkv(&[(tensor, Tensor::f32(&[1], [1.0]))]);
        sandbox.refuses(line, &[&format!("`{tensor}` is given twice"), flag]);
    }
}

#[test]
fn a_tensor_in_two_files_conflicts() {
    let sandbox = Sandbox::with_qkv(&[]);
    sandbox.save("v.npy", &[("", Tensor::f32(&[3, 1], [0.0; 3]))]);
    sandbox.refuses(
        "run qkv.safetensors v=v.npy",
        &["`v` is given twice", "qkv.safetensors", "v.npy"],
    );
}

#[test]
fn bad_values_are_named() {
    let sandbox = Sandbox::with_qkv(&[]);
    for (flags, phrases) in [
        ("--temperature -1", ["temperature", "above 0"]),
        ("--window 0", ["window", "at least 1"]),
        ("--scale nan", ["scale", "finite"]),
        ("--stats entropie", ["entropie", "entropy"]),
        ("--causal --lookahead 1", ["--causal", "--lookahead"]),
    ] {
        sandbox.refuses(&format!("run qkv.safetensors {flags}"), &phrases);
    }
}

#[test]
fn a_flag_with_no_effect_gets_a_note() {
    let printed = Sandbox::with_qkv(&[]).on_gpu("run qkv.safetensors --keep-first 1");
    assert_mentions(&printed.stderr, &["--keep-first has no effect without --window"]);
}
