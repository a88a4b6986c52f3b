//! Causal attention on tensors of real models, against the f64 results stored with them.

use attnscope::ndarray::Axis;
use attnscope::{Attention, Backend, Cpu, DType, Inputs, Mask, Reference, Stats, Tensor};
use attnscope_test_support::Owned;
use attnscope_test_support::backends::gpu;
use attnscope_test_support::files::{read_f32, read_f64};
use attnscope_test_support::inputs::WITH_WEIGHTS;
use attnscope_test_support::runs::{assert_accurate, assert_close, run_everywhere};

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

#[test]
fn a_target_entropy_takes_at_most_eight_passes() {
    // Entropy lingers near the log of a whole number where that many logits nearly tie.
    let near_ties = [2f32, 3.0].into_iter().flat_map(|n| [-0.01, 0.0, 0.01].map(|x| n.ln() + x));
    let targets: Vec<_> = (0..=50).map(|tenths| tenths as f32 / 10.0).chain(near_ties).collect();
    let attn = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
    for file in [GPT2, SMOLLM2] {
        let inputs: Owned = Inputs::from_qk(read_f32(file, "q"), read_f32(file, "k"));
        for backend in [gpu() as &dyn Backend, &Cpu] {
            for &target in &targets {
                let label = format!("{target} nats in {file} on {backend:?}");
                let solved = attn.solve_temperature(backend, &inputs, target).unwrap();
                assert!((2..=8).contains(&solved.passes), "{label}: {} passes", solved.passes);

                let there = inputs.clone().temperature(&solved.temperature);
                let [own, exact] = [backend, &Reference].map(|on| attn.run(on, &there).unwrap());
                let (own, exact) = (own.entropy().unwrap(), exact.entropy().unwrap());
                for ((&own, &exact), &found) in own.iter().zip(&exact).zip(&solved.temperature) {
                    // Colder than this, rounding a logit to f32 moves the entropy measurably.
                    let entropy = if found < 1e-2 { own } else { exact };
                    let end = if entropy < target { 1e4 } else { 1e-4 };
                    let is_solved = (entropy - target).abs() <= 1e-3 || found == end;
                    assert!(is_solved, "{label}: {entropy} nats at {found}");
                }
            }
        }
    }
}
