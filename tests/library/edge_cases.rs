//! The table of edge cases in `docs/semantics.md`, with its literal values.

use crate::scenario::{LENGTHS, Scenario};
use crate::support::inputs::{FEATURES, WITH_WEIGHTS, plain};
use crate::support::runs::{Runs, run_everywhere};
use attnscope::ndarray::Array2;
use attnscope::{Attention, DType, Inputs, Mask, Stats, Tensor};
use std::f64::consts::LN_2;

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

/// `visible` for the key at the end of `index` if it is one of `keys`, else 0.
fn weight_on(keys: &[usize], visible: f64) -> impl Fn(&[usize]) -> f64 {
    move |index| if keys.contains(&index[1]) { visible } else { 0.0 }
}

#[track_caller]
fn assert_no_key_is_seen(runs: &Runs, sink: Option<f64>) {
    for name in ["weights", "entropy", "max_weight", "prefix_mass"] {
        runs.all_are(name, 0.0);
    }
    runs.all_are("lse", sink.unwrap_or(f64::NEG_INFINITY))
        .all_are("sink_mass", f64::from(sink.is_some()))
        .all_are("max_logit", f64::NEG_INFINITY)
        .all_are("argmax", -1.0);
}

/// Each rule, set to hide every key from every query.
fn ways_to_hide_all(queries: usize, keys: usize) -> Vec<(Mask, Scenario)> {
    let scenario = || Scenario::new(queries, keys, 7.0);
    vec![
        (Mask::causal().query_offset(-(queries as i64)), scenario()),
        (Mask::none().window(1).query_offset(keys as i64), scenario()),
        (Mask::none(), scenario().only(&[])),
        (Mask::none(), scenario().with(|inputs| inputs.bias(vec![-1e38f32; keys]))),
        (Mask::none(), scenario().with(|inputs| inputs.bias(vec![-INFINITY]))),
        (Mask::none(), scenario().with(|inputs| inputs.key_lengths(vec![0]))),
        (Mask::none(), scenario().with(|inputs| inputs.query_lengths(vec![0]))),
    ]
}

#[test]
fn every_key_hidden_by_any_rule_gives_zero() {
    for (queries, keys) in LENGTHS {
        for (mask, scenario) in ways_to_hide_all(queries, keys) {
            let runs = scenario.run(&Attention::new().mask(mask));
            assert_no_key_is_seen(runs.all_are("out", 0.0), None);
        }
    }
}

#[test]
fn with_every_key_hidden_the_sink_takes_all() {
    for (queries, keys) in LENGTHS {
        let hidden = Scenario::new(queries, keys, 7.0).only(&[]);
        assert_no_key_is_seen(
            hidden.run(&Attention::new().softmax_1()).all_are("out", 0.0),
            Some(0.0),
        );
        let runs = hidden.with(|inputs| inputs.sink(vec![-200.0f32])).run(&Attention::new());
        assert_no_key_is_seen(runs.all_are("out", 0.0), Some(-200.0));
    }
}

#[test]
fn only_the_last_key_visible_gives_its_value() {
    for (queries, keys) in LENGTHS.into_iter().chain([(1, 256)]) {
        let last = keys - 1;
        Scenario::new(queries, keys, -3.0)
            .key(last, 0.0, 7.0)
            .only(&[last])
            .run(&Attention::new())
            .all_are("out", 7.0)
            .all_are("entropy", 0.0)
            .all_are("argmax", last as f64)
            .each_is("weights", weight_on(&[last], 1.0));
    }
}

#[test]
fn causal_lines_the_last_query_up_with_the_last_key() {
    let out = |keys, mask| Scenario::counting(1, keys).run(&Attention::new().mask(mask));
    for (keys, mean) in [(3, 2.0), (129, 65.0), (1025, 513.0), (8193, 4097.0)] {
        out(keys, Mask::causal()).all_are("out", mean);
        out(keys, Mask::causal().query_offset(0)).all_are("out", 1.0);
    }
}

#[test]
fn a_window_counts_the_querys_own_key() {
    for (_, keys) in LENGTHS {
        Scenario::new(1, keys, 1.0)
            .key(keys - 2, 0.0, 2.0)
            .key(keys - 1, 0.0, 3.0)
            .run(&Attention::new().mask(Mask::causal().window(2)))
            .all_are("out", 2.5)
            .all_are("entropy", LN_2);
    }
}

#[test]
fn no_mask_constant_outranks_a_real_logit() {
    for (queries, keys) in LENGTHS.into_iter().chain([(1, 2)]) {
        Scenario::new(queries, keys, 9.0)
            .key(0, -60_000.0, 1.0)
            .key(keys - 1, -60_001.0, 0.0)
            .only(&[0, keys - 1])
            .run(&Attention::new())
            .all_are("out", 0.731059)
            .all_are("max_weight", 0.731059)
            .all_are("entropy", 0.582203)
            .all_are("max_logit", -60_000.0);
    }
}

/// `lse - sum p z` would cancel here, and weights from an f32 `lse` would be off by up to 0.8%.
#[test]
fn logits_of_180_000_keep_entropy_and_weights_exact() {
    for (queries, keys) in LENGTHS {
        let last = keys - 1;
        let weight = |index: &[usize]| {
            weight_on(&[0], 0.268941)(index) + weight_on(&[last], 0.731059)(index)
        };
        Scenario::new(queries, keys, 9.0)
            .key(0, 179_999.0, 0.0)
            .key(last, 180_000.0, 1.0)
            .run(&Attention::new())
            .all_are("out", 0.731059)
            .all_are("entropy", 0.582203)
            .each_is("weights", weight);
    }
}

#[test]
fn a_given_score_at_or_below_minus_1e8_hides_its_key_before_any_softcap() {
    for (queries, keys) in LENGTHS.into_iter().chain([(1, 2)]) {
        for attn in [Attention::new(), Attention::new().softcap(50.0)] {
            for score in [-INFINITY, -1e8] {
                let inputs = Inputs::from_scores(Array2::from_elem((queries, keys), score));
                assert_no_key_is_seen(
                    &run_everywhere(&attn.clone().stats(WITH_WEIGHTS), &inputs),
                    None,
                );
            }
        }
    }
}

#[test]
fn the_sink_counts_once_however_the_keys_are_split() {
    for (queries, keys) in LENGTHS {
        Scenario::new(queries, keys, 1.0)
            .only(&[keys - 1])
            .run(&Attention::new().softmax_1())
            .all_are("out", 0.5)
            .all_are("sink_mass", 0.5)
            .all_are("entropy", LN_2)
            .all_are("lse", LN_2)
            .each_is("weights", weight_on(&[keys - 1], 0.5));
    }
}

#[test]
fn padding_is_never_read_into_a_result() {
    for (queries, keys) in LENGTHS.into_iter().chain([(1, 2)]) {
        for length in [1, keys - 1] {
            let mut scenario = Scenario::new(queries, keys, 5.0);
            scenario.scores[length..].fill(NAN);
            scenario.values[length..].fill(NAN);
            scenario
                .with(|inputs| inputs.key_lengths(vec![length as i32]))
                .run(&Attention::new())
                .all_are("out", 5.0)
                .all_are("entropy", (length as f64).ln());
        }
    }
}

#[test]
fn nan_or_infinity_in_the_k_or_v_of_a_hidden_key_has_no_effect() {
    for (queries, keys) in LENGTHS {
        for poison in [NAN, INFINITY] {
            let scenario = || Scenario::new(queries, keys, 5.0).key(keys / 2, poison, poison);
            let mut bias = vec![0.0f32; keys];
            bias[keys / 2] = -1e38;
            let mask: Vec<bool> = bias.iter().map(|&bias| bias == 0.0).collect();
            for hidden in [scenario().with(|x| x.mask(mask)), scenario().with(|x| x.bias(bias))] {
                hidden
                    .run(&Attention::new())
                    .all_are("out", 5.0)
                    .all_are("entropy", ((keys - 1) as f64).ln());
            }
        }
    }
}

/// Rows for which `is_nan` holds are NaN throughout. The others spread evenly over `seen` keys.
#[track_caller]
fn assert_nan_rows(runs: &Runs, is_nan: impl Fn(usize) -> bool, seen: impl Fn(usize) -> usize) {
    let unless_nan = |row: usize, value: f64| if is_nan(row) { f64::NAN } else { value };
    let share = |row: usize| 1.0 / seen(row) as f64;
    runs.each_is("out", |at| unless_nan(at[0], 5.0))
        .each_is("entropy", |at| unless_nan(at[0], -share(at[0]).ln()))
        .each_is("lse", |at| unless_nan(at[0], -share(at[0]).ln()))
        .each_is("max_weight", |at| unless_nan(at[0], share(at[0])))
        .each_is("prefix_mass", |at| unless_nan(at[0], share(at[0])))
        .each_is("max_logit", |at| unless_nan(at[0], 0.0))
        .each_is("sink_mass", |at| unless_nan(at[0], 0.0))
        .each_is("argmax", |at| if is_nan(at[0]) { -1.0 } else { 0.0 })
        .each_is("weights", |at| unless_nan(at[0], f64::from(at[1] < seen(at[0])) * share(at[0])));
}

#[test]
fn a_nan_key_spoils_only_the_rows_that_see_it() {
    for (queries, keys) in [(2, 3), (9, 65), (129, 129), (2, 1025), (2, 8193)] {
        let first_spoiled = queries / 2;
        let seen = |row: usize| keys - queries + row + 1;
        let runs = Scenario::new(queries, keys, 5.0)
            .key(seen(first_spoiled) - 1, NAN, NAN)
            .run(&Attention::new().mask(Mask::causal()));
        assert_nan_rows(&runs, |row| row >= first_spoiled, seen);
    }
}

#[test]
fn a_nan_bias_stays_visible_and_spoils_only_its_row() {
    for (queries, keys) in LENGTHS {
        // Before and after every other logit: `max` with a NaN depends on the order.
        for key in [0, keys - 1] {
            let mut bias = Array2::<f32>::zeros((queries, keys));
            bias[[queries / 2, key]] = NAN;
            let scenario = Scenario::new(queries, keys, 5.0).with(|inputs| inputs.bias(bias));
            assert_nan_rows(&scenario.run(&Attention::new()), |row| row == queries / 2, |_| keys);
        }
    }
}

#[test]
fn a_softcap_does_not_hide_a_nan() {
    for (queries, keys) in LENGTHS {
        let scenario = Scenario::new(queries, keys, 5.0).key(keys / 2, NAN, 5.0);
        assert_nan_rows(&scenario.run(&Attention::new().softcap(50.0)), |_| true, |_| keys);
    }
}

#[test]
fn statistics_without_v_keep_the_same_edges() {
    for (queries, keys) in LENGTHS {
        let run = |visible: &[usize]| {
            let scenario = Scenario::new(queries, keys, 0.0).key(1, NAN, 0.0).only(visible);
            let mut inputs = scenario.qkv(DType::F32);
            inputs.v = None;
            run_everywhere(&Attention::new().stats(WITH_WEIGHTS), &inputs)
        };
        assert_no_key_is_seen(&run(&[]), None);
        run(&[0, keys - 1])
            .all_are("entropy", LN_2)
            .each_is("weights", weight_on(&[0, keys - 1], 0.5));
        run(&[0, 1])
            .all_are("entropy", f64::NAN)
            .all_are("weights", f64::NAN)
            .all_are("argmax", -1.0);
    }
}

#[test]
fn dispatches_go_past_65_535_workgroups() {
    let rows = 65_537;
    let scores = Inputs::from_scores(Array2::<f32>::zeros((rows, 2)));
    run_everywhere(&Attention::new().stats(WITH_WEIGHTS), &scores).all_are("weights", 0.5);

    let weights = Inputs::from_weights(Array2::from_elem((rows, 2), 0.5f32));
    run_everywhere(&Attention::new(), &weights).all_are("entropy", LN_2);

    // As sequences, since the queries of one head would share workgroups.
    let one = Scenario::new(1, 2, 0.0).key(0, 0.0, 1.0).qkv(DType::F32).map(Tensor::to_f32);
    let inputs =
        one.map(|x| Tensor::from(x.broadcast(&[rows, 1, x.shape()[0], FEATURES][..]).unwrap()));
    run_everywhere(&plain().stats(WITH_WEIGHTS), &inputs)
        .all_are("out", 0.5)
        .all_are("weights", 0.5);
}

#[test]
fn f16_scores_past_its_range_do_not_overflow() {
    for (queries, keys) in LENGTHS.into_iter().chain([(1, 2)]) {
        Scenario::new(queries, keys, 9.0)
            .key(0, 80_000.0, 1.0)
            .key(keys - 1, 80_000.0, 3.0)
            .run(&Attention::new())
            .all_are("out", 2.0)
            .all_are("max_logit", 80_000.0);
    }
}

#[test]
fn a_softcap_saturates_where_some_drivers_tanh_gives_nan() {
    for (queries, keys) in LENGTHS {
        let attn = Attention::new().softcap(50.0);
        let mut scenario = Scenario::new(queries, keys, 9.0);
        scenario.scores.fill(-5000.0);
        scenario.run(&attn).all_are("max_logit", -50.0).all_are("out", 9.0);
        scenario
            .key(keys - 1, 5000.0, 1.0)
            .run(&attn)
            .all_are("max_logit", 50.0)
            .all_are("out", 1.0);
    }
}

#[test]
fn argmax_is_the_lowest_index_on_a_tie() {
    for (queries, keys) in LENGTHS {
        for first in [1, keys / 2] {
            let mut scenario = Scenario::new(queries, keys, 0.0);
            scenario.scores[first..].fill(2.0);
            scenario.run(&Attention::new()).all_are("argmax", first as f64);
        }
    }
}

#[test]
fn a_logit_of_minus_infinity_weighs_nothing_even_alone() {
    let [q, k, v] = [1.0, -INFINITY, 3.0].map(|x| Array2::from_elem((1, 1), x));
    let runs = run_everywhere(&Attention::new().stats(Stats::LSE), &Inputs::new(q, k, v));
    runs.all_are("out", 0.0).all_are("lse", f64::NEG_INFINITY);
}

#[test]
fn the_largest_softcap_changes_nothing() {
    let inputs = Inputs::from_scores(vec![0.1f32, 0.5]);
    run_everywhere(&Attention::new().softcap(1e38), &inputs)
        .are("weights", &[0.401_312, 0.598_688]);
}

#[test]
fn countless_rows_of_no_keys_cost_nothing() {
    let shape = [1 << 40, 1, 1, 1, 0];
    let inputs = Inputs::from_scores(attnscope::ndarray::ArrayD::<f32>::zeros(&shape[..]));
    for (label, weights) in run_everywhere(&Attention::new(), &inputs).results("weights") {
        assert_eq!(weights.shape(), shape, "{label}");
    }
}
