//! Causal attention on tensors of real models, against the f64 results stored with them.

mod support;

use attnscope::ndarray::Axis;
use attnscope::{Attention, DType, Inputs, Mask, Tensor};
use support::Owned;
use support::files::{read_f32, read_f64};
use support::inputs::WITH_WEIGHTS;
use support::runs::{assert_accurate, assert_close, run_everywhere};

const GPT2: &str = "assets/gpt2_layer5.safetensors";
const SMOLLM2: &str = "assets/smollm2-135m_layer20.safetensors";
const BOUND: f64 = 1e-4;

fn causal() -> Attention {
    Attention::new().mask(Mask::causal()).stats(WITH_WEIGHTS)
}

fn capture(file: &str) -> Owned {
    Inputs::new(read_f32(file, "q"), read_f32(file, "k"), read_f32(file, "v"))
}

fn assert_matches_stored_results(file: &str) {
    let runs = run_everywhere(&causal(), &capture(file));
    for name in ["out", "entropy", "lse", "max_weight"] {
        for (label, found) in runs.results(name) {
            assert_close(&format!("`{name}` of {label}"), &found, &read_f64(file, name), BOUND);
        }
    }
    for (label, weights) in runs.results("weights") {
        let key_mass = Tensor::from(weights.to_f32().sum_axis(Axis(2)));
        assert_close(label, &key_mass, &read_f64(file, "key_mass"), BOUND);
    }
}

#[test]
fn gpt2_matches_its_stored_results() {
    assert_matches_stored_results(GPT2);
}

#[test]
fn smollm2_with_grouped_heads_matches_its_stored_results() {
    assert_matches_stored_results(SMOLLM2);
}

#[test]
fn decoding_one_token_gives_that_row_of_the_stored_results() {
    for file in [GPT2, SMOLLM2] {
        for token in [0, 64, 127] {
            let whole = capture(file);
            let so_far = whole.try_map(|name, tensor| {
                tensor.view().slice(2, if name == "q" { token } else { 0 }..token + 1)
            });
            let runs = run_everywhere(&causal(), &so_far.unwrap());
            for name in ["out", "entropy", "lse"] {
                let row = read_f64(file, name).select(Axis(2), &[token]);
                for (label, found) in runs.results(name) {
                    assert_close(&format!("`{name}` of {label}"), &found, &row, BOUND);
                }
            }
        }
    }
}

#[test]
fn a_capture_rounded_to_f16_stays_within_that_types_bounds() {
    assert_accurate(&causal(), &capture(SMOLLM2).map(|tensor| tensor.cast(DType::F16)));
}
