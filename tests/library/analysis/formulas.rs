//! The entropy floor and the temperature rules.

use super::assert_refused;
use crate::support::inputs::{normal, plain};
use crate::support::runs::run_everywhere;
use attnscope::analysis::{TemperatureRule, entropy_floor};
use attnscope::ndarray::Array2;
use attnscope::{Attention, Inputs, Mask, Reference};

#[test]
fn the_floor_falls_from_uniform_to_nothing() {
    for (keys, norm, expected) in [
        (8, 0.0, 8f32.ln()),
        (8, 3.0, 0.957457),
        (8, f32::MAX, 0.0),
        (1, 3.0, 0.0),
        // Logits of 0.5 and -0.5 have the weights 0.731059 and 0.268941.
        (2, 0.5f32.sqrt(), 0.582203),
    ] {
        let floor = entropy_floor(keys, norm).unwrap();
        assert!((floor - expected).abs() < 1e-6, "{keys} keys of norm {norm}: {floor}");
    }
}

#[test]
fn no_row_has_less_entropy_than_the_floor() {
    for (keys, size) in [(2, 1.0), (3, 4.0), (8, 1.0), (100, 0.3)] {
        let scores = normal(keys as u64, &[500, keys]) * size;
        let output = plain().run(&Reference, &Inputs::from_scores(&scores)).unwrap();
        for (row, &entropy) in scores.rows().into_iter().zip(output.entropy().unwrap()) {
            let floor = entropy_floor(keys, row.dot(&row).sqrt()).unwrap();
            assert!(entropy >= floor - 1e-6, "{row}: {entropy} is below {floor}");
        }
    }
}

#[test]
fn the_rules_cool_only_past_the_trained_length() {
    let yarn = TemperatureRule::yarn(1024).unwrap();
    let log_length = TemperatureRule::log_length(1024).unwrap();
    for keys in [0, 1, 1023, 1024] {
        assert_eq!((yarn.temperature(keys), log_length.temperature(keys)), (1.0, 1.0));
    }
    assert!((yarn.temperature(32 * 1024) - 0.551493).abs() < 1e-6);
    assert!((log_length.temperature(1 << 15) - 10.0 / 15.0).abs() < 1e-6);
    assert!((log_length.temperature(1 << 20) - 0.5).abs() < 1e-6);
}

#[test]
fn each_row_is_scaled_by_the_keys_that_it_sees() {
    // Row `i` sees `i` keys, up to the window.
    let attn = plain().mask(Mask::causal().window(32).query_offset(-1));
    let inputs = Inputs::from_scores(Array2::<f32>::ones((40, 40)));
    let rule = TemperatureRule::log_length(4).unwrap();
    for (_, counts) in run_everywhere(&attn, &inputs).0 {
        let scaled = inputs.clone().temperature(rule.per_row(&counts).unwrap());
        run_everywhere(&attn, &scaled).each_is("max_logit", |row| match row[0] {
            0 => f64::NEG_INFINITY,
            keys => (keys.clamp(4, 32) as f64).log2() / 2.0,
        });
    }
}

#[test]
fn bad_arguments_are_named() {
    assert_refused(entropy_floor(0, 1.0), "keys");
    for norm in [-1.0, f32::NAN, f32::INFINITY] {
        assert_refused(entropy_floor(8, norm), "logit_norm");
    }
    assert_refused(TemperatureRule::yarn(0), "trained_length");
    assert_refused(TemperatureRule::log_length(1), "trained_length");
    let no_counts = Attention::new().run(&Reference, &Inputs::from_scores(vec![0f32])).unwrap();
    assert_refused(TemperatureRule::yarn(8).unwrap().per_row(&no_counts), "visible_keys");
}
