//! The CPU backend's levels and threads.

use crate::sandbox::{Sandbox, assert_mentions};
use std::fs;

#[test]
fn devices_lists_the_levels_and_threads() {
    let sandbox = Sandbox::new();
    let (cpu, levels) = (sandbox.cpu(), sandbox.levels());
    assert!(cpu["backend"] == "cpu" && cpu["software"].is_null() && cpu["auto"] == true, "{cpu}");
    assert_eq!(cpu["default_kernels"]["prefill"], levels[0]);
    assert_eq!(levels.last().unwrap(), "scalar");
    let threads = format!("threads: {}", cpu["threads"].as_u64().unwrap());
    assert_mentions(&sandbox.exits(0, "devices").stdout, &[&levels.join(", "), &threads]);
}

#[test]
fn simd_picks_a_level_and_implies_the_cpu() {
    let sandbox = Sandbox::with_qkv(&[]);
    for level in sandbox.levels() {
        let line = format!("run qkv.safetensors --causal --simd {level} --out result.npz");
        assert_mentions(
            &sandbox.exits(0, &line).stdout,
            &[&format!("backend cpu, kernel {level}, ")],
        );
        let results = sandbox.load("result.npz");
        results["out"].assert_is(&[3, 1], &[1.0, 1.5, 2.0], 1e-6);
        results["entropy"].assert_is(&[3], &[0.0, 2f64.ln(), 3f64.ln()], 1e-6);
    }
}

#[test]
fn threads_follow_the_variable_and_change_no_result() {
    let sandbox = Sandbox::with_copy_of("assets/gpt2_layer5.safetensors");
    let best = &sandbox.levels()[0];
    let [one, three] = [(1, "1 thread\n"), (3, "3 threads\n")].map(|(threads, words)| {
        let printed = sandbox.on_cpu(threads, "run input.safetensors --causal -o out.safetensors");
        let line = format!("backend cpu, kernel {best}, on the CPU with {words}");
        assert_mentions(&printed.stdout, &[&line]);
        fs::read(sandbox.path("out.safetensors")).unwrap()
    });
    assert!(one == three, "the files differ");
}

#[test]
fn demo_runs_the_cpu_alone_when_asked() {
    let printed = Sandbox::new().exits(0, "demo --backend cpu");
    assert_mentions(&printed.stdout, &["backend cpu, ", "Every check passed"]);
    assert!(!printed.stdout.contains("backend gpu"), "{}", printed.stdout);
    assert_eq!(printed.stderr, "");
}
