//! Figures that show what each option does to attention, all computed with NumPy.

use crate::support::files::read_f32;
use crate::support::inputs::normal;
use crate::support::runs::{Runs, run_everywhere};
use attnscope::ndarray::{ArrayD, Axis, s};
use attnscope::{Attention, Inputs, Mask, Stats, Tensor};

/// Half a unit in the fourth decimal, and the accuracy table's bound for a statistic.
const FOUR_DECIMALS: f64 = 5e-5 + 3e-5;

fn softmax<'a>(attn: Attention, scores: impl Into<Tensor<'a>>) -> Runs {
    run_everywhere(&attn.stats(Stats::all()), &Inputs::from_scores(scores))
}

fn mean(values: ArrayD<f64>) -> f64 {
    values.mean().unwrap()
}

#[test]
fn temperature_takes_a_row_from_one_hot_to_uniform() {
    let scores = [3.0f32, 2.1, 1.5, 0.4, -0.2, 1.8, -0.8, 0.9];
    for (temperature, max_weight, entropy) in [
        (0.001, 1.0, 0.0),
        (0.2, 0.9860, 0.0824),
        (0.5, 0.7527, 0.8642),
        (1.0, 0.4565, 1.5729),
        (2.0, 0.2753, 1.9230),
        (5.0, 0.1783, 2.0523),
        (20.0, 0.1373, 2.0777),
        (1000.0, 0.1252, 2.0794),
    ] {
        softmax(Attention::new().temperature(temperature), &scores[..])
            .give("max_weight", mean, max_weight, FOUR_DECIMALS)
            .give("entropy", mean, entropy, FOUR_DECIMALS);
    }
}

#[test]
fn entropy_of_given_weights_gives_the_effective_width() {
    for (weights, entropy, width) in [
        ([0.0f32, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0], 0.0, 1.0),
        ([0.125; 8], 2.0794, 8.0),
        ([0.7, 0.15, 0.05, 0.03, 0.02, 0.02, 0.02, 0.01], 1.0700, 2.915),
    ] {
        run_everywhere(&Attention::new(), &Inputs::from_weights(&weights[..]))
            .give("entropy", mean, entropy, FOUR_DECIMALS)
            .give("entropy", |entropy| mean(entropy).exp(), width, 1e-3);
    }
}

#[test]
fn the_default_scale_keeps_entropy_steady_as_heads_grow() {
    // The figures and these draws each have a standard error under 0.01.
    let (draws, bound) = (4000, 0.04);
    for (features, unscaled, scaled) in
        [(4, 1.760, 2.378), (16, 0.903, 2.367), (64, 0.409, 2.356), (256, 0.188, 2.354)]
    {
        let inputs =
            Inputs::from_qk(normal(1, &[draws, 1, features]), normal(2, &[draws, 16, features]));
        let attn = Attention::new().stats(Stats::ENTROPY);
        run_everywhere(&attn, &inputs).give("entropy", mean, scaled, bound);
        run_everywhere(&attn.scale(1.0), &inputs).give("entropy", mean, unscaled, bound);
    }
}

#[test]
fn more_keys_dilute_the_largest_weight() {
    softmax(Attention::new(), normal(3, &[4000, 8])).give("max_weight", mean, 0.362, 0.01);
    softmax(Attention::new(), normal(4, &[500, 1024])).give("max_weight", mean, 0.016, 0.002);
}

#[test]
fn softmax_1_gives_the_sink_one_share_of_weak_scores() {
    for (scale, sink_mass) in [(1.0, 0.1653), (0.3, 0.1665), (0.05, 0.1667)] {
        softmax(Attention::new().softmax_1().scale(scale), vec![0.2f32, -0.1, 0.0, 0.1, -0.2])
            .give("sink_mass", mean, sink_mass, FOUR_DECIMALS);
    }
}

#[test]
fn the_first_keys_draw_half_of_the_weight() {
    let scores = read_f32("tests/data/sink_scores_24.safetensors", "scores");
    let runs = softmax(Attention::new().mask(Mask::causal()).prefix(2), scores);
    runs.give("prefix_mass", mean, 0.4821, FOUR_DECIMALS);
    for (key, share) in [(0, 0.4117), (1, 0.0705), (10, 0.0318)] {
        runs.give("weights", |p| mean(p.select(Axis(1), &[key])), share, FOUR_DECIMALS);
    }
}

#[test]
fn keeping_the_first_keys_brings_a_window_closer_to_full_attention() {
    let scores = read_f32("tests/data/sink_scores_40.safetensors", "scores");
    let full = softmax(Attention::new().mask(Mask::causal()), &scores);
    let full = full.results("weights")[0].1.to_f32().mapv(f64::from);
    let variation = |p: ArrayD<f64>| (p - &full).slice(s![8.., ..]).abs().sum() / 2.0 / 32.0;
    for (kept, expected) in [(0, 0.3804), (2, 0.2156)] {
        softmax(Attention::new().mask(Mask::causal().window(8).keep_first(kept)), &scores).give(
            "weights",
            variation,
            expected,
            FOUR_DECIMALS,
        );
    }
}

/// Zhai et al. (2023): of 8 logits with a 2-norm of 3, one high and seven low have the least entropy.
#[test]
fn the_sharpest_logits_of_a_given_norm_reach_the_entropy_floor() {
    let mut scores = vec![-3.0 / 56f32.sqrt(); 8];
    scores[0] *= -7.0;
    softmax(Attention::new(), scores).all_are("entropy", 0.957457);
}
