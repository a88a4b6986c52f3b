//! `validate` on the user's tensors.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::Tensor;

#[test]
fn each_operation_passes_with_status_0() {
    let sandbox = Sandbox::with_qkv(&[]);
    sandbox.save("row.npy", &[("", Tensor::f32(&[3], [0.7, 0.2, 0.1]))]);
    for (input, result) in [
        ("qkv.safetensors --causal", " out "),
        ("scores=row.npy", " weights "),
        ("weights=row.npy", " entropy "),
    ] {
        let printed = sandbox.exits(0, &format!("validate {input}"));
        assert_mentions(&printed.stdout, &[result, "tolerance", "passed."]);
    }
}

/// The first score is 1e60: the f64 reference holds it, and no f32 kernel can.
#[test]
fn a_result_out_of_tolerance_gives_status_1() {
    let sandbox = Sandbox::new();
    let (q, kv) = (Tensor::f32(&[1, 1], [1e30]), Tensor::f32(&[2, 1], [1e30, 1.0]));
    sandbox.save("in.npz", &[("q", q), ("k", kv.clone()), ("v", kv)]);
    assert_mentions(&sandbox.exits(1, "validate in.npz").stdout, &["FAIL (NaN", "FAILED."]);
}
