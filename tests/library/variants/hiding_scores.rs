//! A score function that hides keys, beside a bias that is low enough to hide others.

use crate::cache::{SHAPE, config, feed};
use crate::scenario::Scenario;
use crate::support::backends::default_backends;
use crate::support::runs::run_everywhere;
use attnscope::functions::Table;
use attnscope::ndarray::{Array1, Array2};
use attnscope::{Attention, Inputs, Stats};

/// What a hidden key gets. As a table, it lets every fill share one shader.
const FILL: Table<f32> = Table::floats(0);

/// Each query sees the keys up to its own whose scores are over -1.
fn causal_with_a_threshold() -> Attention {
    Attention::new()
        .score_mod(|score, _, h, i, j| (j.le(i) & score.gt(-1.0)).select(score, FILL.at([h])))
}

/// As ALiBi counted from the end of a long text is.
fn rising(keys: usize) -> Array1<f32> {
    Array1::from_shape_fn(keys, |key| -1000.0 * (keys - 1 - key) as f32)
}

#[test]
fn a_key_that_the_function_masks_sets_no_gap() {
    for fill in [f32::NEG_INFINITY, -1e9] {
        let scenario = Scenario::counting(70, 70).with(|x| x.bias(rising(70)).table_0(vec![fill]));
        let runs = scenario.run(&causal_with_a_threshold());
        runs.each_is("out", |at| at[0] as f64 + 1.0).each_is("argmax", |at| at[0] as f64);
        if fill.is_infinite() {
            runs.each_is("visible_keys", |at| (at[0] + 1).min(9) as f64);
        }
    }
}

#[test]
fn every_kind_of_padding_stays_hidden_when_the_real_keys_score_too_low() {
    for padding in [-1e4, f32::NEG_INFINITY] {
        let scenario = Scenario::counting(3, 3).key(0, -2.0, 1.0);
        scenario
            .with(|x| x.bias(vec![0.0, padding, 0.0]).table_0(vec![f32::NEG_INFINITY]))
            .run(&causal_with_a_threshold())
            .each_is("visible_keys", |at| [0.0, 0.0, 1.0][at[0]])
            .each_is("out", |at| [0.0, 0.0, 3.0][at[0]]);
    }
}

#[test]
fn a_function_that_is_not_finite_at_a_score_of_0_leaves_padding_hidden() {
    let attn = Attention::new().score_mod(|score, _, _, _, _| 1.0 / score + score / score);
    let inputs = Inputs::from_scores(Array2::<f32>::ones((2, 3))).bias(vec![0.0f32, -1e4, 0.0]);
    run_everywhere(&attn.stats(Stats::VISIBLE_KEYS), &inputs).all_are("visible_keys", 2.0);
}

#[test]
fn in_a_cache_too_a_key_that_the_function_masks_sets_no_gap() {
    // The query's own key alone has a high bias, and is hidden.
    let attn = Attention::new()
        .score_mod(|score, _, _, i, j| j.lt(i).select(score, f32::NEG_INFINITY))
        .stats(Stats::VISIBLE_KEYS);
    let inputs = SHAPE(80).qkv().bias(Array1::from_shape_fn(80, |at| -2e4 * f32::from(at < 79)));
    for (name, backend) in default_backends() {
        let results = feed(&*backend, &config(), &attn, &inputs, 1);
        let (_, visible) = results.iter().find(|(name, _)| *name == "visible_keys").unwrap();
        assert!(visible.to_f32().indexed_iter().all(|(at, &keys)| keys == at[2] as f32), "{name}");
    }
}

#[test]
fn a_row_that_the_function_hides_whole_is_padding() {
    let x = Array2::<f32>::zeros((3, 8));
    let inputs = Inputs::from_qk(&x, &x).mask(vec![false, true, true]);
    for (fill, first_sees_a_key) in [(f32::NEG_INFINITY, false), (-1e9, true)] {
        let padding = causal_with_a_threshold().padding(&inputs.clone().table_0(vec![fill]));
        assert!(padding.unwrap().sees_a_key.iter().eq(&[first_sees_a_key, true, true]));
    }
}

#[test]
fn a_row_that_some_scores_would_leave_a_key_is_not_padding() {
    let attn = Attention::new().score_mod(|score, _, _, i, _| {
        let in_band = (score.gt(0.5) & score.lt(5.0)).select(score, f32::NEG_INFINITY);
        (in_band - i.eq(1).select(f32::INFINITY, 0.0)) * 2.0
    });
    let x = Array2::<f32>::ones((3, 4));
    let padding = attn.padding(&Inputs::from_qk(&x, &x)).unwrap();
    assert!(padding.sees_a_key.iter().eq(&[true, false, true]));
}
