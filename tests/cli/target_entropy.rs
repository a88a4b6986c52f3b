//! `--target-entropy`, against the temperatures that NumPy gives.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, assert_near};

#[test]
fn a_typed_row_gets_the_temperature_of_that_entropy() {
    let line = "softmax --values 3,2.1,1.5,0.4,-0.2,1.8,-0.8,0.9 --target-entropy 0.8642";
    let sandbox = Sandbox::new();
    let printed = sandbox.on_gpu(&format!("{line} --out result.npz"));
    assert_near(printed.number("temperature", 0), 0.5, 1e-3);
    assert_near(printed.number("0", 1), 0.7527, 1e-3);
    assert_mentions(&printed.stdout, &["0 of 1 row could not reach"]);
    sandbox.load("result.npz")["temperature"].assert_is(&[], &[0.5], 1e-3);
}

/// Query `i` sees the first `i + 1` of the scores 1, 0, 0.
fn three_rows() -> Sandbox {
    let sandbox = Sandbox::new();
    let (q, k) = (Tensor::f32(&[3, 1], [1.0; 3]), Tensor::f32(&[3, 1], [1.0, 0.0, 0.0]));
    sandbox.save("qk.npz", &[("q", q), ("k", k)]);
    sandbox
}

#[test]
fn run_writes_the_temperatures_and_counts_the_rows_that_miss() {
    // Weights of 1/2, 1/4 and 1/4, which no row of fewer keys can match.
    let entropy = 1.5 * 2f64.ln();
    let sandbox = three_rows();
    let printed =
        sandbox.on_gpu(&format!("run qk.npz --causal --target-entropy {entropy} --out out.npz"));
    assert_mentions(&printed.stdout, &["2 of 3 rows could not reach", "entropy, temperature to"]);
    let results = sandbox.load("out.npz");
    results["entropy"].assert_is(&[3], &[0.0, 2f64.ln(), entropy], 1e-3);
    assert_near(results["temperature"].values[2], 1.0 / 2f64.ln(), 0.015);
}

#[test]
fn validate_runs_at_the_solved_temperatures() {
    let (sandbox, line) = (three_rows(), "validate qk.npz --causal --target-entropy 0.5");
    for printed in [sandbox.on_gpu(line), sandbox.on_cpu(2, line)] {
        assert_mentions(&printed.stdout, &["temperature f32", "1 of 3 rows could not", "passed."]);
    }
}

#[test]
fn another_temperature_or_a_senseless_target_is_refused() {
    let line = "run qkv.safetensors --target-entropy";
    let sandbox = Sandbox::with_qkv(&[]);
    sandbox.refuses(&format!("{line} 1 --temperature 2"), &["--target-entropy", "--temperature"]);
    sandbox.refuses(&format!("{line} nan"), &["--target-entropy", "NaN"]);
    Sandbox::with_qkv(&[("temperature", Tensor::f32(&[1], [1.0]))])
        .refuses(&format!("{line} 1"), &["`temperature` is given twice", "--target-entropy"]);
}
