//! The reference, and with it every kernel, against values that were computed without it.

use crate::scenario::Scenario;
use crate::support::inputs::Shape;
use crate::support::inputs::WITH_WEIGHTS;
use crate::support::runs::run_everywhere;
use attnscope::ndarray::{Array2, ArrayD, array};
use attnscope::{Attention, Inputs, Mask, Stats};

/// Element `n` is `((n * step) % 17 - 8) / 4`, which is exact in any float type.
fn wave(shape: &[usize], step: usize) -> ArrayD<f32> {
    let values = (0..shape.iter().product()).map(|n: usize| ((n * step % 17) as f32 - 8.0) / 4.0);
    ArrayD::from_shape_vec(shape, values.collect()).unwrap()
}

#[test]
fn every_option_at_once_matches_numpy() {
    let inputs =
        Inputs::new(wave(&[2, 4, 3, 3], 3), wave(&[2, 2, 7, 3], 5), wave(&[2, 2, 7, 2], 7))
            .bias(wave(&[3, 7], 11))
            .mask(vec![true, true, true, true, false, true, true])
            .temperature(array![[0.5f32], [1.0], [2.0], [0.75]])
            .sink(vec![0.0f32, 1.5, -1.0, 0.25])
            .alibi(vec![0.5f32, 0.25, 0.125, 0.0])
            .key_lengths(vec![7, 5])
            .query_lengths(vec![3, 2]);
    let mask = Mask::none().lookahead(1).window(2).keep_first(1);
    let attn = Attention::new().mask(mask).scale(0.75).softcap(2.0).prefix(4);
    run_everywhere(&attn.stats(Stats::all().per_row()), &inputs)
        .are("out", &OUT)
        .are("entropy", &ENTROPY)
        .are("lse", &LSE)
        .are("max_weight", &MAX_WEIGHT)
        .are("max_logit", &MAX_LOGIT)
        .are("argmax", &ARGMAX)
        .are("sink_mass", &SINK_MASS)
        .are("prefix_mass", &PREFIX_MASS);
}

#[test]
fn the_default_scale_is_one_over_the_root_of_the_head_size() {
    let ones = || Array2::<f32>::ones((1, 16));
    let attn = Attention::new().stats(WITH_WEIGHTS);
    run_everywhere(&attn, &Inputs::new(ones(), ones(), ones())).all_are("max_logit", 4.0);
    run_everywhere(&attn, &Inputs::from_scores(vec![16.0f32])).all_are("max_logit", 16.0);
}

#[test]
fn a_zero_or_negative_scale_applies_before_the_maximum() {
    let scenario = Scenario::new(1, 2, 0.0).key(1, 2.0, 1.0);
    for inputs in [scenario.qkv(attnscope::DType::F32), scenario.given_scores()] {
        let run =
            |scale| run_everywhere(&Attention::new().scale(scale).stats(WITH_WEIGHTS), &inputs);
        run(0.0).are("weights", &[0.5, 0.5]).all_are("argmax", 0.0);
        run(-0.5).are("weights", &[0.731059, 0.268941]).all_are("argmax", 0.0);
    }
}

/// The key weighs `exp(2 / 2)` and the sink `exp(1)`.
#[test]
fn the_temperature_does_not_divide_the_sink() {
    Scenario::new(1, 2, 0.0)
        .key(1, 2.0, 1.0)
        .only(&[1])
        .with(|inputs| inputs.sink(vec![1.0f32]))
        .run(&Attention::new().temperature(2.0))
        .all_are("out", 0.5)
        .all_are("sink_mass", 0.5)
        .all_are("max_logit", 1.0);
}

#[test]
fn consecutive_heads_share_a_kv_head() {
    let mut inputs = Shape::new(3, 5).heads(6, 2).qkv();
    inputs.v = Some(ArrayD::from_shape_fn(&[1, 2, 5, 16][..], |at| at[1] as f32).into());
    run_everywhere(&Attention::new().stats(WITH_WEIGHTS), &inputs)
        .each_is("out", |at| [0.0, 0.0, 0.0, 1.0, 1.0, 1.0][at[1]]);
}

// From NumPy in f64, with the formulas of `docs/semantics.md` applied to whole arrays.
const NONE: f64 = f64::NEG_INFINITY;
#[rustfmt::skip]
const OUT: [f64; 48] = [
    -0.080084, 0.651538, 1.499659, -0.384722, 1.976456, -0.494233,
    -0.009004, 1.232056, -0.589944, -0.037927, -0.129258, -0.005997,
    -0.163474, 0.127191, 1.437753, -0.944847, 1.016107, -1.183728,
    -0.055936, 0.212335, 1.1635, -1.018563, 0.900402, -1.331172,
    -1.992309, -0.247455, -0.033717, -0.002724, 0.0, 0.0,
    -0.478048, -0.048695, -0.138567, 0.639909, 0.0, 0.0,
    1.28651, -0.958067, 0.674899, -0.625022, 0.0, 0.0,
    1.235681, -1.220252, -0.691028, 0.923505, 0.0, 0.0,
];
#[rustfmt::skip]
const ENTROPY: [f64; 24] = [
    0.856694, 0.625445, 0.064291, 0.638209, 1.26863, 0.997075,
    1.129257, 0.928737, 1.130234, 0.920193, 0.884886, 0.402793,
    0.036672, 0.092116, 0.0, 0.613725, 0.936983, 0.0,
    0.834462, 0.872139, 0.0, 0.146191, 0.272208, 0.0,
];
#[rustfmt::skip]
const LSE: [f64; 24] = [
    0.541404, 2.126073, 4.570046, 2.735041, 2.329162, 2.125331,
    1.061188, 2.058465, 1.119715, 2.467985, 2.312191, 2.481471,
    5.829074, 0.017869, 0.0, 1.781494, 2.088506, 1.5,
    1.956686, 0.959933, -1.0, 4.31169, 2.983832, 0.25,
];
#[rustfmt::skip]
const MAX_WEIGHT: [f64; 24] = [
    0.3675, 0.806023, 0.988838, 0.703723, 0.257027, 0.30168,
    0.581743, 0.63134, 0.584059, 0.587341, 0.69633, 0.881719,
    0.994743, 0.016953, 0.0, 0.232221, 0.333831, 0.0,
    0.704449, 0.659624, 0.0, 0.972295, 0.929908, 0.0,
];
#[rustfmt::skip]
const MAX_LOGIT: [f64; 24] = [
    -0.459626, 1.91043, 4.558821, 2.38367, 0.970589, 0.926943,
    0.519462, 1.598554, 0.581962, 1.935836, 1.95026, 2.355589,
    5.823804, -4.059423, NONE, 0.32143, 0.991386, NONE,
    1.606348, 0.543848, NONE, 4.283594, 2.911162, NONE,
];
#[rustfmt::skip]
const ARGMAX: [f64; 24] = [
    3.0, 6.0, 6.0, 3.0, 5.0, 5.0, 3.0, 5.0, 6.0, 3.0, 0.0, 6.0,
    3.0, 3.0, -1.0, 3.0, 0.0, -1.0, 3.0, 3.0, -1.0, 3.0, 0.0, -1.0,
];
#[rustfmt::skip]
const SINK_MASS: [f64; 24] = [
    0.58193, 0.119305, 0.010357, 0.290823, 0.436415, 0.535084,
    0.127303, 0.04696, 0.120066, 0.108828, 0.127175, 0.10737,
    0.002941, 0.98229, 1.0, 0.754655, 0.555156, 1.0,
    0.051991, 0.140868, 1.0, 0.01722, 0.06497, 1.0,
];
#[rustfmt::skip]
const PREFIX_MASS: [f64; 24] = [
    0.375961, 0.000758, 0.00003, 0.705367, 0.20438, 0.000802,
    0.763544, 0.044831, 0.171466, 0.587937, 0.69633, 0.000821,
    0.997059, 0.01771, 0.0, 0.245345, 0.444844, 0.0,
    0.948009, 0.859132, 0.0, 0.98278, 0.93503, 0.0,
];
