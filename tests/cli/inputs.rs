//! File formats, ranks, layouts and types. Scores are 0, so `out` is a mean of the visible values.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, assert_near};
use safetensors::Dtype;
use std::fs;

const TOLERANCE: f64 = 3e-5;

/// `q` and `k` of zeros, in the type and shape of `v`.
fn qkv(v: Tensor) -> [(&'static str, Tensor); 3] {
    let zeros = Tensor::new(v.dtype, &v.shape, vec![0.0; v.values.len()]);
    [("q", zeros.clone()), ("k", zeros), ("v", v)]
}

fn holding(file: &str, v: Tensor) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save(file, &qkv(v));
    sandbox
}

/// The entropy of three causal queries over equal keys.
fn causal_entropy() -> [f64; 3] {
    [0.0, 2f64.ln(), 3f64.ln()]
}

#[test]
fn results_keep_the_rank_of_the_input() {
    for shape in [&[3, 1][..], &[1, 3, 1], &[1, 1, 3, 1]] {
        let sandbox = holding("in.safetensors", Tensor::f32(shape, [1.0, 2.0, 3.0]));
        let results = sandbox.results("run in.safetensors --causal");
        results["out"].assert_is(shape, &[1.0, 1.5, 2.0], TOLERANCE);
        results["entropy"].assert_is(&shape[..shape.len() - 1], &causal_entropy(), TOLERANCE);
    }
}

#[test]
fn bnhd_reorders_out_and_leaves_statistics_heads_first() {
    for (shape, rows) in [(&[3, 2, 1][..], &[2, 3][..]), (&[1, 3, 2, 1], &[1, 2, 3])] {
        let v = Tensor::f32(shape, [1.0, -1.0, 2.0, -3.0, 3.0, -5.0]);
        let results =
            holding("in.safetensors", v).results("run in.safetensors --causal --layout bnhd");
        results["out"].assert_is(shape, &[1.0, -1.0, 1.5, -2.0, 2.0, -3.0], TOLERANCE);
        results["entropy"].assert_is(rows, &causal_entropy().repeat(2), TOLERANCE);
    }
}

#[test]
fn out_keeps_half_types_and_rounds_f64() {
    for (given, written) in
        [(Dtype::F16, Dtype::F16), (Dtype::BF16, Dtype::BF16), (Dtype::F64, Dtype::F32)]
    {
        let sandbox = holding("in.safetensors", Tensor::new(given, &[3, 1], [1.0, 2.0, 3.0]));
        let results = sandbox.results("run in.safetensors --causal");
        assert_eq!((results["out"].dtype, results["entropy"].dtype), (written, Dtype::F32));
        results["out"].assert_is(&[3, 1], &[1.0, 1.5, 2.0], TOLERANCE);
    }
}

#[test]
fn npy_pairs_and_compressed_npz_mix() {
    let [q, k, v] = qkv(Tensor::f32(&[3, 1], [1.0, 2.0, 6.0]));
    let sandbox = Sandbox::new();
    sandbox.save("a.npy", &[q]);
    sandbox.save("b.npy", &[k]);
    sandbox.save("rest.npz", &[v, ("mask", Tensor::new(Dtype::BOOL, &[3], [1.0, 0.0, 1.0]))]);
    let results = sandbox.results("run q=a.npy k=b.npy rest.npz");
    results["out"].assert_is(&[3, 1], &[3.5; 3], TOLERANCE);

    sandbox.refuses("run a.npy k=b.npy", &["a.npy", "q=a.npy"]);
    sandbox
        .refuses("run q=a.npy k=b.npy rest.npz --unpack-limit 10", &["rest.npz", "--unpack-limit"]);
}

#[test]
fn padded_queries_stay_out_of_the_table() {
    let length = Tensor::new(Dtype::I64, &[1], [2.0]);
    let sandbox = Sandbox::with_qkv(&[("key_lengths", length.clone()), ("query_lengths", length)]);
    let printed = sandbox.on_gpu("run qkv.safetensors --out result.npz");
    sandbox.load("result.npz")["out"].assert_is(&[3, 1], &[1.5, 1.5, 0.0], TOLERANCE);
    assert_near(printed.number("0", 0), 2f64.ln(), 1e-4);
}

#[test]
fn a_nan_row_is_counted_in_the_table() {
    let sandbox = Sandbox::with_qkv(&[("bias", Tensor::f32(&[3, 1], [0.0, f64::NAN, 0.0]))]);
    let printed = sandbox.on_gpu("run qkv.safetensors");
    assert_mentions(&printed.stdout, &["NaN rows"]);
    assert_eq!(printed.row("0").last(), Some(&"1"));
}

#[test]
fn unused_tensors_are_named_on_standard_error() {
    let extra = Tensor::f32(&[1], [0.0]);
    let sandbox =
        Sandbox::with_qkv(&["loss_mask", "logits", "positions"].map(|name| (name, extra.clone())));
    let printed = sandbox.on_gpu("run qkv.safetensors");
    assert_mentions(&printed.stderr, &["unused: `logits`, `loss_mask`, `positions`\n"]);
    assert!(!printed.stdout.contains("loss_mask"));
}

#[test]
fn missing_and_damaged_files_are_named() {
    let sandbox = holding("whole.npz", Tensor::f32(&[3, 1], [0.0; 3]));
    sandbox.refuses("run absent.npz", &["absent.npz"]);
    sandbox.save("whole.safetensors", &qkv(Tensor::f32(&[3, 1], [0.0; 3])));
    sandbox.save("whole.npy", &[("", Tensor::f32(&[3], [0.0; 3]))]);
    for (command, ending) in [("run", "npz"), ("run", "safetensors"), ("softmax", "npy")] {
        let whole = fs::read(sandbox.path(&format!("whole.{ending}"))).unwrap();
        let cut = format!("cut.{ending}");
        for kept in [0, 4, 20, whole.len() - 4] {
            fs::write(sandbox.path(&cut), &whole[..kept]).unwrap();
            sandbox.refuses(&format!("{command} {cut}"), &[&cut]);
        }
    }
}

#[test]
fn unsuitable_tensors_are_named() {
    let sandbox = Sandbox::with_qkv(&[("mask", Tensor::f32(&[3], [0.0; 3]))]);
    sandbox.refuses("run qkv.safetensors", &["`mask`", "f32", "`bias`"]);
    sandbox.refuses("softmax qkv.safetensors", &["expected `scores`"]);

    let sandbox = Sandbox::new();
    let (q, k) = (Tensor::f32(&[1, 2], [0.0; 2]), Tensor::f32(&[1, 3], [0.0; 3]));
    sandbox.save("in.npz", &[("q", q), ("k", k)]);
    sandbox.refuses("run in.npz", &["`k`", "[1, 3]", "head size"]);
}
