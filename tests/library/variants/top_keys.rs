//! The top keys, on rows whose answers are plain.

use crate::scenario::{LENGTHS, Scenario};
use crate::support::runs::{Runs, run_everywhere};
use attnscope::ndarray::array;
use attnscope::{Attention, DType, Expected, Inputs, Stats};

fn run(scenario: &Scenario) -> Runs {
    let attn = Attention::new().scale(1.0).softmax_1().stats(Stats::TOP_WEIGHTS);
    let all = [scenario.qkv(DType::F32), scenario.qkv(DType::F16), scenario.given_scores()];
    Runs(all.iter().flat_map(|inputs| run_everywhere(&attn, inputs).0).collect())
}

#[track_caller]
fn keys_are(runs: &Runs, expected: [usize; 4]) {
    for (label, keys) in runs.results("top_keys") {
        let keys = keys.as_array::<i32>().unwrap();
        assert!(
            keys.rows().into_iter().all(|row| row.to_vec() == expected.map(|x| x as i32)),
            "{label}"
        );
    }
}

const NONE: usize = usize::MAX;

#[test]
fn they_come_largest_first_and_a_tie_goes_to_the_lowest() {
    for (queries, keys) in LENGTHS.into_iter().skip(1) {
        let (middle, last) = (keys / 2, keys - 1);
        let scenario = Scenario::new(queries, keys, 1.0).key(last, 2.0, 1.0).key(middle, 1.0, 1.0);
        let runs = run(&scenario.key(7, 1.0, 1.0).key(0, -1.0, 1.0));
        keys_are(&runs, [last, 7, middle, 1]);
        let e = 1f64.exp();
        let total = 1.0 + e * e + 2.0 * e + 1.0 / e + (keys - 4) as f64;
        runs.each_is("top_weights", |at| [e * e, e, e, 1.0][at[1]] / total);
    }
}

#[test]
fn a_short_row_is_filled_and_a_nan_row_has_no_keys() {
    let runs = run(&Scenario::new(9, 3, 1.0).key(0, f32::NEG_INFINITY, 1.0));
    keys_are(&runs, [1, 2, NONE, NONE]);
    runs.each_is("top_weights", |at| if at[1] < 2 { 1.0 / 3.0 } else { 0.0 });

    let runs = run(&Scenario::new(9, 65, 1.0).key(30, f32::NAN, 1.0));
    keys_are(&runs, [NONE; 4]);
    runs.all_are("top_weights", f64::NAN);
}

#[test]
fn validation_takes_either_of_two_equals_but_no_key_twice() {
    let inputs = Inputs::from_scores(vec![1.0f32, 3.0, 3.0, 2.0]);
    let attn = Attention::new().stats(Stats::TOP_KEYS).top(3);
    let expected = Expected::strict(&attn, &inputs).unwrap();
    for (keys, passes) in [
        (array![1, 2, 3], true),
        (array![2, 1, 3], true),
        (array![1, 1, 3], false),
        (array![1, 2, 0], false),
        (array![1, 2, -1], false),
    ] {
        let validation = expected.check([("top_keys", (&keys).into())]).unwrap();
        assert_eq!(validation.passed(), passes, "{keys}");
    }
}

#[test]
fn validation_takes_logits_that_round_to_one_f32_as_equals() {
    let inputs = Inputs::from_scores(vec![0.0f32, 1.0, 2.0, -500.0]);
    let masked = Attention::new().score_mod(|score, _, _, _, j| score + j.eq(0).select(0.0, -1e9));
    let expected = Expected::new(&masked.stats(Stats::TOP_KEYS).top(2), &inputs).unwrap();
    for (keys, passes) in [(array![0, 2], true), (array![0, 1], true), (array![0, 3], false)] {
        let validation = expected.check([("top_keys", (&keys).into())]).unwrap();
        assert_eq!(validation.passed(), passes, "{keys}");
    }
}
