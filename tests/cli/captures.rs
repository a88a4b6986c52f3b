//! The real captures, against the results that PyTorch stored in them.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::assert_near;
use safetensors::Dtype;

const GPT2: &str = "assets/gpt2_layer5.safetensors";
const SMOLLM2: &str = "assets/smollm2-135m_layer20.safetensors";
const TOKENS: usize = 128;
const TOLERANCE: f64 = 1e-4;

fn run_matches_stored_results(capture: &str) {
    let sandbox = Sandbox::with_copy_of(capture);
    let stored = sandbox.load("input.safetensors");
    for file in ["result.safetensors", "result.npz"] {
        let line = format!("run input.safetensors --causal --stats entropy,lse --out {file}");
        let printed = sandbox.on_gpu(&line);
        assert_mentions(&printed.stdout, &["backend gpu, kernel ", file]);

        let results = sandbox.load(file);
        assert_eq!(results.keys().collect::<Vec<_>>(), ["entropy", "lse", "out"]);
        for (name, found) in &results {
            assert_eq!(found.dtype, Dtype::F32);
            found.assert_is(&stored[name].shape, &stored[name].values, TOLERANCE);
        }
        for (head, rows) in stored["entropy"].values.chunks(TOKENS).enumerate() {
            assert_near(printed.number(&head.to_string(), 0), mean(rows), 2.0 * TOLERANCE);
        }
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[test]
fn run_matches_gpt2() {
    run_matches_stored_results(GPT2);
}

#[test]
fn run_matches_smollm2() {
    run_matches_stored_results(SMOLLM2);
}

#[test]
fn demo_needs_no_files_and_passes() {
    let printed = Sandbox::new().exits(0, "demo");
    assert_mentions(&printed.stdout, &["GPT-2", "SmolLM2", "Every check passed"]);
    // Each layer has a line and a check for both backends, and one table of heads.
    let count = |text| printed.stdout.matches(text).count();
    assert_eq!(["backend gpu, ", "backend cpu, ", "mean entropy"].map(count), [2; 3]);
    let checks = printed.stdout.lines().filter(|line| line.starts_with("out "));
    let backends: Vec<_> = checks.map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(backends, ["gpu", "cpu", "gpu", "cpu"]);
    let kernels = Sandbox::new().exits(0, "devices --json").json_lines()[0]["kernels"].to_string();
    let on_matrices = printed.stdout.lines().filter(|line| line.starts_with("matrix-"));
    assert_eq!(on_matrices.count(), if kernels.contains("matrix-") { 2 * 4 } else { 0 });

    let stored = Sandbox::with_copy_of(GPT2).load("input.safetensors");
    let first_head = mean(&stored["entropy"].values[..TOKENS]);
    assert_near(printed.number("0", 0), first_head, 2.0 * TOLERANCE);
}
