//! Choosing a backend, with and without an adapter.

use crate::sandbox::{Sandbox, assert_mentions};

#[test]
fn devices_describes_each_adapter() {
    let sandbox = Sandbox::new();
    let (adapters, text) =
        (sandbox.exits(0, "devices --json").json_lines(), sandbox.exits(0, "devices"));
    assert!(!adapters.is_empty());
    for adapter in adapters {
        assert!(adapter["backend"].is_string() && adapter["driver"].is_string(), "{adapter}");
        assert!(adapter["software"].is_boolean() && adapter["features"].is_array(), "{adapter}");
        assert!(adapter["limits"]["max_storage_buffer_binding_size"].as_u64().unwrap() > 0);
        for case in ["prefill", "decode", "softmax"] {
            let kernels = adapter["kernels"].as_array().unwrap();
            assert!(kernels.contains(&adapter["default_kernels"][case]), "{adapter}");
        }
        let kernel = adapter["kernels"][0].as_str().unwrap();
        assert_mentions(&text.stdout, &[adapter["name"].as_str().unwrap(), kernel]);
    }
    assert_mentions(&text.stdout, &["default kernel"]);
}

#[test]
fn matrices_are_opened_or_said_to_be_missing() {
    let sandbox = Sandbox::with_qkv(&[]);
    let best = &sandbox.exits(0, "devices --matrices --json").json_lines()[0];
    let has_them = best["features"].to_string().contains("cooperative_matrix");
    let printed = sandbox.exits(0, "run qkv.safetensors --causal --matrices");
    assert_eq!(printed.stderr.contains("no cooperative matrices"), !has_them, "{}", printed.stderr);
    sandbox.refuses("run qkv.safetensors --matrices --backend reference", &["--matrices"]);
}

#[test]
fn auto_runs_on_the_cpu_without_an_adapter_and_says_so() {
    let sandbox = Sandbox::with_qkv(&[]);
    let printed = sandbox.exits_without_adapter(0, "run qkv.safetensors --causal --out result.npz");
    assert_mentions(&printed.stderr, &["no GPU adapter", "running on the CPU"]);
    assert_mentions(&printed.stdout, &["backend reference"]);
    sandbox.load("result.npz")["out"].assert_is(&[3, 1], &[1.0, 1.5, 2.0], 1e-6);

    let demo = sandbox.exits_without_adapter(0, "demo");
    assert_mentions(&demo.stdout, &["backend reference", "Every check passed"]);
}

#[test]
fn commands_that_need_an_adapter_say_how_to_get_a_driver() {
    let sandbox = Sandbox::with_qkv(&[]);
    for line in [
        "run qkv.safetensors --backend gpu",
        "run qkv.safetensors --matrices",
        "demo --backend gpu",
        "devices --json",
        "validate",
        "bench",
    ] {
        let printed = sandbox.exits_without_adapter(2, line);
        assert_mentions(
            &printed.stderr,
            &["error: no GPU adapter", "WGPU_ADAPTER_NAME", "mesa-vulkan-drivers"],
        );
        assert_eq!(printed.stdout, "");
    }
}

#[test]
fn the_reference_runs_when_asked_for_but_cannot_be_validated() {
    let sandbox = Sandbox::with_qkv(&[]);
    let printed = sandbox.exits(0, "run qkv.safetensors --backend reference");
    assert_mentions(&printed.stdout, &["backend reference"]);
    assert_eq!(printed.stderr, "");
    sandbox.refuses("validate qkv.safetensors --backend reference", &["--backend reference"]);
}
