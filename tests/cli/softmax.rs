//! `softmax`, against figures computed with NumPy.

use crate::sandbox::Sandbox;
use crate::tensors::{Tensor, assert_near};
use safetensors::Dtype;

/// The figures and the printed numbers are both rounded to four decimals.
const TOLERANCE: f64 = 1.5e-4;

#[test]
fn temperature_sharpens_and_flattens() {
    for (temperature, largest, entropy) in [
        (0.001, 1.0, 0.0),
        (0.2, 0.9860, 0.0824),
        (0.5, 0.7527, 0.8642),
        (1.0, 0.4565, 1.5729),
        (2.0, 0.2753, 1.9230),
        (5.0, 0.1783, 2.0523),
        (20.0, 0.1373, 2.0777),
        (1000.0, 0.1252, 2.0794),
    ] {
        let line =
            format!("softmax --values 3,2.1,1.5,0.4,-0.2,1.8,-0.8,0.9 --temperature {temperature}");
        let printed = Sandbox::new().on_gpu(&line);
        assert_near(printed.number("0", 1), largest, TOLERANCE);
        assert_near(printed.number("entropy", 0), entropy, TOLERANCE);
    }
}

#[test]
fn softmax_1_leaves_a_share_to_the_sink() {
    for (scale, sink_mass) in [(1.0, 0.1653), (0.3, 0.1665), (0.05, 0.1667)] {
        let flags = format!("--softmax1 --stats sink_mass --scale {scale}");
        let printed =
            Sandbox::new().on_gpu(&format!("softmax --values 0.2,-0.1,0,0.1,-0.2 {flags}"));
        assert_near(printed.number("sink_mass", 0), sink_mass, 0.5e-4);
    }
}

#[test]
fn the_first_two_keys_of_a_sink_take_half_the_weight() {
    let sandbox = Sandbox::with_copy_of("tests/data/sink_scores_24.safetensors");
    let printed =
        sandbox.on_gpu("softmax input.safetensors --causal --stats prefix_mass --prefix 2");
    assert_near(printed.number("0", 0), 0.4821, TOLERANCE);
}

#[test]
fn hidden_scores_give_zero_weights_and_no_argmax() {
    let results = Sandbox::new().results("softmax --values -inf,-inf --stats argmax,lse");
    results["weights"].assert_is(&[2], &[0.0, 0.0], 0.0);
    results["lse"].assert_is(&[], &[f64::NEG_INFINITY], 0.0);
    results["argmax"].assert_is(&[], &[-1.0], 0.0);
    assert_eq!(results["argmax"].dtype, Dtype::I32);
}

#[test]
fn a_lone_npy_file_needs_no_name() {
    let sandbox = Sandbox::new();
    sandbox.save("row.npy", &[("", Tensor::f32(&[2], [-60_000.0, -60_001.0]))]);
    sandbox.on_gpu("softmax row.npy --out result.npz");
    let results = sandbox.load("result.npz");
    results["weights"].assert_is(&[2], &[0.731059, 0.268941], 1e-5);
    results["entropy"].assert_is(&[], &[0.582203], 3e-5);
}

#[test]
fn malformed_values_are_refused() {
    Sandbox::new().refuses("softmax --values 1,two,3", &["\"two\"", "not a number"]);
    Sandbox::new().refuses("softmax --values 1,,3", &["missing"]);
}

#[test]
fn typed_values_get_bars_as_long_as_their_weights() {
    // Weights of 1/4, 3/4 and 0, where a weight of 1 is 48 blocks.
    let printed = Sandbox::new().on_gpu("softmax --values 0,1.0986123,-inf");
    assert_eq!(printed.row("0")[1..], ["0.2500", &"█".repeat(12)]);
    assert_eq!(printed.row("1")[1..], ["0.7500", &"█".repeat(36)]);
    assert_eq!(printed.row("2")[1..], ["0.0000"]);
}
