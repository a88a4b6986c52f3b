//! Masks as models write them: finite biases, and padding on the left.

use crate::scenario::Scenario;
use crate::support::Owned;
use crate::support::backends::default_backends;
use crate::support::inputs::{Shape, WITH_WEIGHTS};
use crate::support::runs::{assert_close, run_everywhere};
use attnscope::half::f16;
use attnscope::ndarray::{Array1, Array2, ArrayD, Axis, s};
use attnscope::{Attention, Inputs, Mask, Measure, Reference, Stats, Tensor};

const FILLS: [f32; 5] = [-1e4, -65_504.0, -1e9, f32::MIN, f32::NEG_INFINITY];

fn with_bias(scenario: Scenario, bias: impl Fn(usize) -> f32) -> Scenario {
    let bias = Array1::from_shape_fn(scenario.scores.len(), bias);
    scenario.with(|inputs| inputs.bias(bias))
}

#[test]
fn every_usual_fill_hides_its_key_whatever_that_holds() {
    for (fill, (queries, keys)) in FILLS.into_iter().zip([(9, 65), (2, 20_000)].iter().cycle()) {
        // The hidden key's score would outweigh a fill of -1e4.
        let scenario = Scenario::new(*queries, *keys, 3.0).key(1, 20_000.0, f32::NAN);
        with_bias(scenario, |key| if [0, keys - 1].contains(&key) { 0.0 } else { fill })
            .run(&Attention::new())
            .all_are("out", 3.0)
            .all_are("visible_keys", 2.0)
            .all_are("entropy", 2f64.ln());
    }
}

#[test]
fn the_gap_is_9000_under_the_largest_bias_of_any_size() {
    for (largest, just_seen, just_hidden) in
        [(0.0, -8999.0, -9000.0), (-46_000.0, -54_999.0, -55_000.0), (1e12, 1e12, 0.999_999_9e12)]
    {
        with_bias(Scenario::new(3, 3, 1.0), |key| [just_hidden, largest, just_seen][key])
            .run(&Attention::new())
            .all_are("visible_keys", 2.0);
    }
}

/// As ALiBi counted from the end of a long text is.
#[test]
fn a_low_row_is_judged_by_the_keys_that_it_otherwise_sees() {
    with_bias(Scenario::counting(40, 40), |key| -1000.0 * (39 - key) as f32)
        .run(&Attention::new().mask(Mask::causal()))
        .each_is("visible_keys", |at| (at[0] + 1).min(9) as f64)
        .each_is("out", |at| at[0] as f64 + 1.0);
}

#[test]
fn the_lowest_biases_hide_even_a_whole_row() {
    for (fill, seen) in [(-1e8, 0.0), (-0.99e8, 5.0), (-65_504.0, 5.0)] {
        with_bias(Scenario::new(3, 5, 1.0), |_| fill)
            .run(&Attention::new())
            .all_are("visible_keys", seen);
    }
    let (attn, lowest) =
        (Attention::new().stats(WITH_WEIGHTS), Array2::from_elem((3, 5), f16::MIN));
    for inputs in [Inputs::from_scores(&lowest), Shape::new(3, 5).scores().bias(&lowest)] {
        run_everywhere(&attn, &inputs).all_are("visible_keys", 0.0).all_are("weights", 0.0);
    }
}

#[test]
fn a_key_that_its_score_hides_sets_no_gap() {
    let scores = Array2::from_shape_fn((2, 3), |(_, key)| [-1e9f32, 0.0, 0.0][key]);
    let inputs = Inputs::from_scores(scores).bias(vec![0.0f32, -2e4, -2e4]);
    run_everywhere(&Attention::new().stats(WITH_WEIGHTS), &inputs).all_are("visible_keys", 2.0);
}

#[test]
fn a_target_entropy_puts_no_weight_behind_a_finite_mask() {
    let bias =
        Array2::from_shape_fn((30, 30), |(query, key)| if key > query { -1e4 } else { 0f32 });
    let (attn, inputs) =
        (Attention::new().stats(WITH_WEIGHTS), Shape::new(30, 30).qkv().bias(bias));
    for (name, backend) in default_backends() {
        let solved = attn.solve_temperature(&*backend, &inputs, 2.5).unwrap();
        // ln 12 is under 2.5, and ln 13 over it.
        assert_eq!(solved.unreached, 12, "{name}");
        let output = attn.run(&Reference, &inputs.clone().temperature(solved.temperature)).unwrap();
        let weights = output.weights().unwrap();
        assert!(weights.indexed_iter().all(|(at, &p)| at[3] <= at[2] || p == 0.0), "{name}");
    }
}

const REAL: usize = 90;
const PADDINGS: [usize; 2] = [70, 3];
const TOKENS: usize = 160;

/// Two sequences with no padding, and the same with some before and the rest after.
fn bare_and_padded() -> [Owned; 2] {
    let shape = |tokens| Shape::new(tokens, tokens).batch(2).heads(2, 1);
    let bare = shape(REAL).qkv();
    let mut padded = shape(TOKENS).seed(1).qkv();
    for (name, tensor) in bare.iter() {
        let slot = padded.field_mut(name).unwrap();
        let mut array = slot.as_ref().unwrap().to_f32();
        for (batch, before) in PADDINGS.into_iter().enumerate() {
            let own = tensor.to_f32().index_axis_move(Axis(0), batch);
            array.slice_mut(s![batch, .., before..before + REAL, ..]).assign(&own);
        }
        *slot = Some(array.into());
    }
    let ends = PADDINGS.map(|before| (before + REAL) as i32).to_vec();
    [bare, padded.key_lengths(ends.clone()).query_lengths(ends)]
}

fn after_padding() -> ArrayD<bool> {
    ArrayD::from_shape_fn(&[2, 1, 1, TOKENS][..], |at| at[3] >= PADDINGS[at[0]])
}

/// Of a result with an element for each token.
fn without_padding(padded: ArrayD<f32>) -> Tensor<'static> {
    let real = |at: attnscope::ndarray::IxDyn| padded[[at[0], at[1], at[2] + PADDINGS[at[0]]]];
    ArrayD::from_shape_fn(&[2, 2, REAL][..], real).into()
}

#[test]
fn left_padding_changes_no_result_and_no_summary() {
    let [bare, padded] = bare_and_padded();
    let stats = Stats::all().per_row() | Stats::HEAD_SUMMARY | Stats::WIDTH_BY_POSITION;
    let streaming = Mask::causal().window(11).keep_first(4);
    let attn = Attention::new().mask(streaming).prefix(2).stats(stats | Stats::KEY_MASS);
    let expected = attn.run(&Reference, &bare).unwrap();
    let bias = after_padding().mapv(|is_real| if is_real { 0.0 } else { -1e9f32 });
    for inputs in [padded.clone().mask(after_padding()), padded.bias(bias)] {
        for (label, output) in run_everywhere(&attn, &inputs).0 {
            let found = |name| output.get(name).unwrap();
            let mut results = vec![
                ("head_summary", found("head_summary")),
                ("width_by_position", found("width_by_position").slice(1, 0..REAL).unwrap()),
            ];
            let per_token = ["entropy", "prefix_mass", "visible_keys", "key_mass"];
            results.extend(per_token.map(|name| (name, without_padding(found(name).to_f32()))));
            for (name, found) in results {
                let expected = expected.get(name).unwrap().to_f32().mapv(f64::from);
                assert_close(&format!("`{name}` of {label}"), &found, &expected, 1e-5);
            }
        }
    }
}

#[test]
fn a_smaller_cache_keeps_the_first_keys_after_the_padding() {
    let [bare, padded] = bare_and_padded();
    let (full, padded) = (Attention::new().mask(Mask::causal()), padded.mask(after_padding()));
    let cost = Measure::TotalVariation(full.clone().mask(Mask::causal().window(11).keep_first(4)));
    let expected = full.measure(&Reference, &bare, &cost).unwrap().mapv(f64::from);
    for (name, backend) in default_backends() {
        let found = without_padding(full.measure(&*backend, &padded, &cost).unwrap());
        assert_close(&name, &found, &expected, 1e-5);
    }
}

#[test]
fn a_single_query_finds_its_sink_after_the_padding() {
    let scores = Array2::from_shape_fn((1, 30), |(_, key)| if key == 10 { 9.0f32 } else { 0.0 });
    let inputs = Inputs::from_scores(scores).mask(Array1::from_shape_fn(30, |key| key >= 10));
    let attn = Attention::new().stats(Stats::KEY_MASS | Stats::VISIBLE_QUERIES);
    let output = attn.run(&attnscope::Cpu, &inputs).unwrap();
    let [sink] = attnscope::analysis::sink_heads(&output, 0.3).unwrap()[..] else {
        panic!("no sink")
    };
    // e^9 / (e^9 + 19)
    assert!(sink.key == 0 && (sink.mean_weight - 0.997_661).abs() < 1e-5, "{sink:?}");
}
