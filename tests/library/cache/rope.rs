//! Rotary tables built from a model's settings.

use super::{SHAPE, config, feed};
use crate::support::backends::default_backends;
use crate::support::inputs::{FEATURES, plain};
use crate::support::runs::assert_close;
use attnscope::{Error, Llama3Scaling, Reference, Rope, Stream, YarnScaling};

/// Qwen2.5's settings, for heads of 16 features.
const QWEN_FREQUENCIES: [f64; 8] =
    [1.0, 0.1778279, 0.03162278, 0.00421756, 0.0005, 4.445699e-5, 7.905694e-6, 1.405853e-6];
const QWEN_SCORE_FACTOR: f64 = 1.296477;

fn qwen() -> Rope {
    Rope::new(1e6).yarn(YarnScaling::new(4.0, 32_768))
}

/// The expected values are from `ROPE_INIT_FUNCTIONS` of transformers 5.27, which works in f32.
#[test]
fn frequencies_and_score_factors_match_transformers() {
    let yarn = YarnScaling::new;
    let cases = [
        (
            qwen().linear(4.0),
            [
                0.25,
                0.04445698,
                0.007905694,
                0.001405853,
                2.5e-4,
                4.445699e-5,
                7.905694e-6,
                1.405853e-6,
            ],
            1.0,
        ),
        (
            Rope::new(5e5).llama3(Llama3Scaling::new(8.0, 8192)),
            [
                1.0,
                0.1939228,
                0.03760603,
                0.007292665,
                5.24846e-4,
                3.428102e-5,
                6.64787e-6,
                1.289173e-6,
            ],
            1.0,
        ),
        (
            Rope::new(1e4)
                .llama3(Llama3Scaling::new(32.0, 2048).low_freq_factor(2.0).high_freq_factor(50.0)),
            [
                1.0,
                0.3162278,
                0.06487259,
                0.006290176,
                5.666945e-4,
                9.882118e-5,
                3.125e-5,
                9.882118e-6,
            ],
            1.0,
        ),
        (qwen(), QWEN_FREQUENCIES, QWEN_SCORE_FACTOR),
        (
            Rope::new(1.5e5).yarn(yarn(32.0, 4096).truncate(false)),
            [
                1.0,
                0.225418,
                0.05081327,
                0.006794959,
                4.564839e-4,
                1.818834e-5,
                4.099978e-6,
                9.24209e-7,
            ],
            1.8132604,
        ),
        (
            Rope::new(1e4).yarn(yarn(40.0, 4096).beta_fast(8.0).beta_slow(2.0).mscale(1.0, 0.707)),
            [1.0, 0.3162278, 0.1, 0.03162278, 0.006749999, 0.001106797, 2.5e-5, 7.905694e-6],
            1.1788018,
        ),
        // The blended range would start before the first pair.
        (
            Rope::new(1e4).yarn(yarn(2.0, 64).mscale(3.0, 0.0)),
            [1.0, 0.2635231, 0.06666666, 0.01581139, 0.005, 0.001581139, 0.0005, 1.581139e-4],
            1.143434,
        ),
        // It would end past the last feature.
        (
            Rope::new(4.0).yarn(yarn(2.0, 256).attention_factor(1.5).mscale(3.0, 1.0)),
            [1.0, 0.8408964, 0.6818529, 0.5521319, 0.4464286, 0.3603842, 0.2904189, 0.2335942],
            2.25,
        ),
        // It is empty, and the factor shrinks the context.
        (
            Rope::new(1e4).yarn(yarn(0.5, 4096).beta_fast(4.0).beta_slow(4.0).truncate(false)),
            [1.0, 0.3162278, 0.1, 0.03162278, 0.01, 0.006324556, 0.002, 6.324556e-4],
            1.0,
        ),
    ];
    for (rope, frequencies, score_factor) in cases {
        let found = [rope.frequencies(16).unwrap(), vec![rope.score_factor()]].concat();
        let expected = [&frequencies[..], &[score_factor]].concat();
        assert_eq!(found.len(), expected.len());
        let is_close = |(found, expected): (&f64, &f64)| (found / expected - 1.0).abs() < 2e-6;
        assert!(found.iter().zip(&expected).all(is_close), "{rope:?}: {found:?}");
    }
    // The table is that of the rotated features, not of the head.
    let partly = Rope::new(1e6).yarn(YarnScaling::new(4.0, 32_768).attention_factor(1.0));
    assert_eq!(partly.rotated(16).frequencies(64), qwen().frequencies(16));
}

#[test]
fn a_cache_multiplies_its_scores_by_yarns_factor() {
    let (inputs, scale) = (SHAPE(30).qkv(), QWEN_SCORE_FACTOR / (FEATURES as f64).sqrt());
    let policy = config().window(13).keep_first(3);
    let given = policy.clone().rope(Rope::from_frequencies(QWEN_FREQUENCIES.to_vec()));
    let expected = feed(&Reference, &given, &plain().scale(scale as f32), &inputs, 30);
    for (name, backend) in default_backends() {
        let found = feed(&*backend, &policy.clone().rope(qwen()), &plain(), &inputs, 7);
        assert_close(&name, &found[0].1, &expected[0].1.to_f32().mapv(f64::from), 1e-4);
    }
}

#[test]
fn a_cache_refuses_settings_that_give_no_table() {
    let (plain, yarn) = (|| Rope::new(1e4), YarnScaling::new(4.0, 64));
    let llama3 = Llama3Scaling::new(8.0, 64);
    for (rope, wrong) in [
        (plain().linear(0.0), "factor 0"),
        (plain().linear(1e-320), "a frequency of inf"),
        (plain().llama3(Llama3Scaling::new(f64::NAN, 64)), "factor NaN"),
        (plain().llama3(Llama3Scaling::new(8.0, 0)), "original_max_position_embeddings 0"),
        (plain().llama3(llama3.low_freq_factor(4.0)), "low_freq_factor 4"),
        (plain().yarn(yarn.beta_fast(-1.0)), "beta_fast -1"),
        (plain().yarn(yarn.beta_slow(33.0)), "beta_slow 33"),
        (plain().yarn(yarn.attention_factor(-1.0)), "attention_factor -1"),
        (plain().yarn(yarn.attention_factor(1e30)), "a score factor of 1"),
        (plain().yarn(yarn.mscale(f64::NAN, 1.0)), "attention_factor NaN"),
        (plain().yarn(yarn).rotated(8), "8 rotated features"),
        (Rope::new(1.0).yarn(yarn), "theta 1"),
        (Rope::from_frequencies(vec![1.0; 8]).yarn(yarn), "given frequencies"),
    ] {
        let error = Stream::new(&Reference, &config().rope(rope)).unwrap_err();
        let is_named = matches!(&error, Error::Argument { name: "rope", found, .. } if found.starts_with(wrong));
        assert!(is_named, "{wrong}: {error}");
    }
}
