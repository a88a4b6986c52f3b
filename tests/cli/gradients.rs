//! Gradients in and out of each command, against values that are worked out here.

use crate::sandbox::{Sandbox, assert_mentions};
use crate::tensors::{Tensor, Tensors, assert_near};
use safetensors::Dtype;

/// The weights of two logits that are 1 apart, and their product.
const HIGH: f64 = 0.731_058_6;
const LOW: f64 = 1.0 - HIGH;
const BOTH: f64 = HIGH * LOW;

fn one(shape: &[usize]) -> Tensor {
    Tensor::f32(shape, [1.0])
}

/// Holds `in.safetensors`: a query of 2 and keys of 0.5 and 0, so that the scores are 1 and 0. The
/// values are 1 and 0 too.
fn two_keys(dtype: Dtype, extra: &[(&str, Tensor)]) -> Sandbox {
    let column = |values: &[f64]| Tensor::new(dtype, &[values.len(), 1], values);
    let qkv = [("q", column(&[2.0])), ("k", column(&[0.5, 0.0])), ("v", column(&[1.0, 0.0]))];
    let sandbox = Sandbox::new();
    sandbox.save("in.safetensors", &[&qkv, extra].concat());
    sandbox
}

fn names(results: &Tensors) -> Vec<&str> {
    results.keys().map(String::as_str).collect()
}

#[test]
fn run_writes_the_gradients_of_each_result() {
    for (name, incoming, [first, second], d_v) in [
        ("d_out", one(&[1, 1]), [BOTH, -BOTH], [HIGH, LOW]),
        ("d_entropy", one(&[]), [-BOTH, BOTH], [0.0; 2]),
        ("d_lse", one(&[1]), [HIGH, LOW], [0.0; 2]),
    ] {
        let sandbox = two_keys(Dtype::F32, &[(name, incoming)]);
        let on_gpu = sandbox.results("run in.safetensors");
        sandbox.exits(0, "run in.safetensors --backend reference --out reference.npz");
        sandbox.on_cpu(2, "run in.safetensors --out cpu.npz");
        for results in [on_gpu, sandbox.load("cpu.npz"), sandbox.load("reference.npz")] {
            assert_eq!(names(&results), ["d_k", "d_q", "d_v", "entropy", "out"]);
            results["d_q"].assert_is(&[1, 1], &[0.5 * first], 3e-5);
            results["d_k"].assert_is(&[2, 1], &[2.0 * first, 2.0 * second], 3e-5);
            results["d_v"].assert_is(&[2, 1], &d_v, 3e-5);
        }
    }
}

#[test]
fn without_a_file_it_prints_the_largest_magnitude_of_each() {
    let sandbox = two_keys(Dtype::F32, &[("d_out", Tensor::f32(&[1, 1], [-1.0]))]);
    let printed = sandbox.on_gpu("run in.safetensors");
    assert_eq!(printed.row("d_q"), ["f32", "[1,", "1]", "0.0983"]);
    assert_eq!(printed.row("d_v"), ["f32", "[2,", "1]", "0.7311"]);
    assert_eq!((printed.row("0").len(), &*printed.stderr), (4, ""));

    let sandbox = two_keys(Dtype::F32, &[("d_out", Tensor::f32(&[1, 1], [f64::NAN]))]);
    assert!(sandbox.on_gpu("run in.safetensors").number("d_k", 3).is_nan());
}

/// A sink of `ln(e + 1)` takes half of the weight, so `out` is `HIGH / 2`.
#[test]
fn a_sink_and_a_temperature_get_gradients_only_as_tensors() {
    let sink = Tensor::f32(&[1], [1f64.exp().ln_1p()]);
    let extra = [("d_out", one(&[1, 1])), ("sink", sink), ("temperature", one(&[1, 1]))];
    let results = two_keys(Dtype::F32, &extra).results("run in.safetensors");
    let out = HIGH / 2.0;
    results["d_sink"].assert_is(&[1], &[-out / 2.0], 3e-5);
    results["d_temperature"].assert_is(&[1, 1], &[-out * (1.0 - out)], 3e-5);

    let line = "run in.safetensors --softmax1 --temperature 2";
    let results = two_keys(Dtype::F32, &extra[..1]).results(line);
    assert_eq!(names(&results), ["d_k", "d_q", "d_v", "entropy", "out"]);
}

/// At a temperature of 1/2 the logits are 2 and 0, whose entropy is 0.365334.
#[test]
fn solved_temperatures_count_as_fixed_and_get_no_gradient() {
    let sandbox = two_keys(Dtype::F32, &[("d_out", one(&[1, 1]))]);
    let results = sandbox.results("run in.safetensors --target-entropy 0.365334");
    assert_eq!(names(&results), ["d_k", "d_q", "d_v", "entropy", "out", "temperature"]);
    results["d_q"].assert_is(&[1, 1], &[0.880797 * 0.119203], 1e-3);
    let printed = sandbox.on_gpu("validate in.safetensors --target-entropy 0.365334");
    assert!(printed.stdout.contains(" d_q ") && !printed.stdout.contains("d_temperature"));
}

/// Three tokens of two heads, whose scores are all 0: each key gets a third of each query's
/// `d_out`, and each score `d_out (v - 2) / 3`.
#[test]
fn the_layout_holds_for_d_out_and_for_the_gradients_of_q_k_and_v() {
    let by_token = |values: [f64; 6]| Tensor::f32(&[3, 2, 1], values);
    let sandbox = Sandbox::new();
    let tensors = [
        ("q", by_token([0.0, 1.0, 0.0, 1.0, 0.0, 1.0])),
        ("k", by_token([0.0, 0.0, 0.0, 0.0, 3.0, 0.0])),
        ("v", by_token([1.0, 1.0, 2.0, 2.0, 3.0, 3.0])),
        ("d_out", by_token([1.0, 10.0, 2.0, 20.0, 3.0, 30.0])),
        ("d_entropy", Tensor::f32(&[2, 3], [1.0; 6])),
    ];
    sandbox.save("in.npz", &tensors);
    let results = sandbox.results("run in.npz --layout bnhd");
    results["d_q"].assert_is(&[3, 2, 1], &[1.0, 0.0, 2.0, 0.0, 3.0, 0.0], 1e-4);
    results["d_k"].assert_is(&[3, 2, 1], &[0.0, -20.0, 0.0, 0.0, 0.0, 20.0], 6e-4);
    results["d_v"].assert_is(&[3, 2, 1], &[2.0, 20.0, 2.0, 20.0, 2.0, 20.0], 6e-4);
}

#[test]
fn gradients_have_the_type_of_their_tensors() {
    let sandbox = two_keys(Dtype::BF16, &[("d_out", one(&[1, 1])), ("temperature", one(&[1]))]);
    let results = sandbox.results("run in.safetensors");
    let types = ["d_q", "d_k", "d_v", "d_temperature"].map(|name| results[name].dtype);
    assert_eq!(types, [Dtype::BF16, Dtype::BF16, Dtype::BF16, Dtype::F32]);
    results["d_v"].assert_is(&[2, 1], &[HIGH, LOW], 1.0 / 256.0);
}

#[test]
fn without_v_the_statistics_still_have_gradients() {
    let (sandbox, half) = (Sandbox::new(), |x| Tensor::new(Dtype::BF16, &[1, 1], [x]));
    sandbox.save("in.safetensors", &[("q", half(2.0)), ("k", half(3.0)), ("d_lse", one(&[1]))]);
    let results = sandbox.results("run in.safetensors --stats none");
    assert_eq!(names(&results), ["d_k", "d_q"]);
    assert_eq!((results["d_q"].values[0], results["d_k"].values[0]), (3.0, 2.0));
    sandbox.refuses("run in.safetensors --out result.npz", &["bf16"]);
}

#[test]
fn softmax_prints_and_writes_d_scores() {
    let sandbox = Sandbox::new();
    sandbox.save("d.npz", &[("d_weights", Tensor::f32(&[2], [1.0, 0.0])), ("d_lse", one(&[]))]);
    let printed = sandbox.on_gpu("softmax --values 1,0 d.npz --out result.npz");
    assert_near(printed.number("1", 2), LOW - BOTH, 1e-4);
    assert_near(printed.number("d_scores", 2), HIGH + BOTH, 1e-4);
    sandbox.load("result.npz")["d_scores"].assert_is(&[2], &[HIGH + BOTH, LOW - BOTH], 3e-5);

    let scores = Tensor::f32(&[2, 2], [1.0, 0.0, 0.0, 1.0]);
    sandbox.save("in.npz", &[("scores", scores), ("d_entropy", Tensor::f32(&[2], [1.0, 2.0]))]);
    let d_scores = [-BOTH, BOTH, 2.0 * BOTH, -2.0 * BOTH];
    sandbox.results("softmax in.npz")["d_scores"].assert_is(&[2, 2], &d_scores, 3e-5);
}

#[test]
fn validate_checks_the_gradients_of_its_input() {
    let printed =
        two_keys(Dtype::F32, &[("d_out", one(&[1, 1]))]).on_gpu("validate in.safetensors");
    assert_mentions(&printed.stdout, &[" out ", " d_q ", " d_k ", " d_v ", "passed."]);
}

#[test]
fn tensors_that_a_command_cannot_use_are_named_and_left() {
    let stray = ["d_entropy", "d_lse", "d_out", "d_weights", "saved"].map(|name| (name, one(&[1])));
    let sandbox = Sandbox::with_qkv(&stray);
    for command in ["stream", "report"] {
        let printed = sandbox.on_gpu(&format!("{command} qkv.safetensors"));
        assert_mentions(&printed.stderr, &["unused: `d_entropy`, `d_lse`, `d_out`, `d_weights`"]);
    }
    let printed = Sandbox::with_qkv(&stray[3..]).on_gpu("run qkv.safetensors");
    assert_mentions(&printed.stderr, &["unused: `d_weights`, `saved`"]);
    sandbox.save("d.npz", &stray[2..3]);
    assert_mentions(&sandbox.on_gpu("softmax --values 1,0 d.npz").stderr, &["unused: `d_out`"]);
}

#[test]
fn a_bad_gradient_is_refused_by_name() {
    for (name, tensor, expected) in [
        ("d_out", one(&[1]), "the shape of `out`, [1, 1]"),
        ("d_entropy", Tensor::f32(&[2], [1.0; 2]), "broadcasts"),
        ("d_lse", Tensor::new(Dtype::I64, &[1], [1.0]), "expected f32"),
    ] {
        two_keys(Dtype::F32, &[(name, tensor)]).refuses("run in.safetensors", &[name, expected]);
    }
}
