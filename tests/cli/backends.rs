//! Choosing a backend, with and without an adapter.

use crate::sandbox::{Printed, Sandbox, assert_mentions};

#[test]
fn devices_describes_each_adapter() {
    let sandbox = Sandbox::new();
    let (mut adapters, text) =
        (sandbox.exits(0, "devices --json").json_lines(), sandbox.exits(0, "devices"));
    assert_eq!(adapters.pop().unwrap()["backend"], "cpu");
    assert!(!adapters.is_empty());
    for adapter in adapters {
        assert!(adapter["api"].is_string() && adapter["driver"].is_string(), "{adapter}");
        assert_eq!(adapter["backend"], "gpu");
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
fn one_switch_turns_matrices_off() {
    let sandbox = Sandbox::new();
    let has_them =
        |printed: Printed| printed.json_lines()[0]["kernels"].to_string().contains("matrix");
    let switched_off = |line| sandbox.with_variable("ATTNSCOPE_NO_MATRICES", "1", line);
    let offered = has_them(sandbox.exits(0, "devices --json --matrices"));
    assert_eq!(has_them(sandbox.exits(0, "devices --json")), offered);
    assert_eq!(has_them(switched_off("devices --json --matrices")), offered);
    assert!(!has_them(sandbox.exits(0, "devices --json --no-matrices")));
    assert!(!switched_off("devices --json").stdout.contains("matrix"));
}

#[test]
fn auto_takes_a_hardware_gpu_or_else_the_cpu_as_devices_says() {
    let sandbox = Sandbox::with_qkv(&[]);
    let devices = sandbox.exits(0, "devices --json").json_lines();
    let hardware = devices.iter().find(|device| device["software"] == false);
    let marked: Vec<_> = devices.iter().filter(|device| device["auto"] == true).collect();
    assert_eq!(marked, [hardware.or(devices.last()).unwrap()]);

    let backend = if hardware.is_some() { "gpu" } else { "cpu" };
    let printed = sandbox.exits(0, "run qkv.safetensors --causal");
    assert_mentions(&printed.stdout, &[&format!("backend {backend}, ")]);
    assert!(!printed.stderr.contains("note:"), "{}", printed.stderr);
    let bench =
        sandbox.exits(0, "bench --case softmax --queries 4 --keys 9 --stats none --json --runs 1");
    assert_eq!(bench.json_lines()[0]["backend"], backend);
}

#[test]
fn auto_runs_on_the_cpu_without_an_adapter_and_without_a_note() {
    let sandbox = Sandbox::with_qkv(&[]);
    for line in [
        "run qkv.safetensors --causal --out result.npz",
        "softmax --values 1,2",
        "stream qkv.safetensors",
        "report qkv.safetensors --causal",
        "bench --queries 4 --keys 4 --runs 1",
    ] {
        let printed = sandbox.exits_without_adapter(0, line);
        assert_mentions(&printed.stdout, &["backend cpu, "]);
        assert!(!printed.stderr.contains("adapter"), "{line}: {}", printed.stderr);
    }
    sandbox.load("result.npz")["out"].assert_is(&[3, 1], &[1.0, 1.5, 2.0], 1e-6);
}

#[test]
fn demo_and_devices_go_on_without_an_adapter_and_say_how_to_get_a_driver() {
    for (line, phrases) in [
        ("demo", ["backend cpu, ", "Every check passed"]),
        ("devices", ["SIMD levels: ", "--backend auto picks the CPU backend"]),
    ] {
        let printed = Sandbox::new().exits_without_adapter(0, line);
        assert_mentions(&printed.stdout, &phrases);
        assert!(!printed.stdout.contains("backend gpu"), "{}", printed.stdout);
        assert_mentions(&printed.stderr, &["note: no GPU adapter", "mesa-vulkan-drivers"]);
    }
}

#[test]
fn flags_for_different_backends_are_refused() {
    let sandbox = Sandbox::with_qkv(&[]);
    for (flags, phrases) in [
        ("--simd scalar --backend gpu", ["--simd", "--backend gpu"]),
        ("--simd scalar --backend reference", ["--simd", "--backend reference"]),
        ("--simd scalar --kernel decode", ["--simd", "--kernel"]),
        ("--simd scalar --matrices", ["--simd", "--matrices"]),
        ("--kernel decode --backend cpu", ["--kernel", "--backend cpu"]),
        ("--matrices --backend cpu", ["--matrices", "--backend cpu"]),
        ("--simd mmx", ["mmx", "scalar"]),
    ] {
        for command in ["run qkv.safetensors", "demo", "validate", "bench"] {
            sandbox.refuses(&format!("{command} {flags}"), &phrases);
        }
    }
    sandbox.refuses("bench --wgsl shaders --backend cpu", &["--wgsl", "--backend cpu"]);
}

#[test]
fn commands_that_need_an_adapter_say_how_to_get_a_driver() {
    let sandbox = Sandbox::with_qkv(&[]);
    for line in [
        "run qkv.safetensors --backend gpu",
        "run qkv.safetensors --matrices",
        "demo --backend gpu",
        "validate --backend gpu",
        "validate --kernel decode",
        "bench --backend gpu",
        "bench --wgsl shaders",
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
    sandbox.refuses("bench --backend reference", &["--backend reference"]);
}
