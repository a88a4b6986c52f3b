//! Sink detection.

use super::assert_refused;
use crate::support::files::read_f32;
use crate::support::runs::run_everywhere;
use attnscope::analysis::{Sink, SinkRule, find_sinks, sink_heads};
use attnscope::ndarray::{Array2, Array3, Array4, s};
use attnscope::{Attention, Inputs, Mask, Output, Reference, Result, Stats, Tensor};

fn attention(mask: Mask) -> Attention {
    let stats = Stats::all().per_row() | Stats::KEY_MASS | Stats::VISIBLE_QUERIES;
    Attention::new().mask(mask).stats(stats)
}

fn softmax<'a>(mask: Mask, scores: impl Into<Tensor<'a>>) -> Output {
    attention(mask).run(&Reference, &Inputs::from_scores(scores)).unwrap()
}

/// Each sink's head, key, mean weight in thousandths, and queries. NaN is -1.
fn listed(sinks: Result<Vec<Sink>>) -> Vec<(usize, usize, i32, usize)> {
    let thousandths = |x: f32| if x.is_nan() { -1 } else { (x * 1000.0).round() as i32 };
    sinks.unwrap().iter().map(|s| (s.head, s.key, thousandths(s.mean_weight), s.queries)).collect()
}

/// One head in which every query looks at its own key alone.
fn diagonal(batch: usize, tokens: usize) -> Array4<f32> {
    Array4::from_shape_fn((batch, 1, tokens, tokens), |(.., i, j)| if i == j { 50.0 } else { 0.0 })
}

#[test]
fn every_backend_finds_the_favoured_first_key() {
    let scores = read_f32("tests/data/sink_scores_24.safetensors", "scores");
    let runs = run_everywhere(&attention(Mask::causal()), &Inputs::from_scores(scores));
    for (label, output) in &runs.0 {
        // NumPy gives 0.4117.
        assert_eq!(listed(sink_heads(output, 0.3)), [(0, 0, 412, 24)], "{label}");
        assert_eq!(listed(find_sinks(output, &SinkRule::new())), [(0, 0, 412, 24)], "{label}");
        assert_eq!(listed(sink_heads(output, 0.42)), [], "{label}");
    }
}

#[test]
fn sinks_at_any_key_come_strongest_first() {
    // Against 19 scores of 0, a score of ln(19 x) has the weight x / (1 + x).
    let mut scores = Array3::<f32>::zeros((3, 20, 20));
    scores.slice_mut(s![0, .., 0]).fill(19f32.ln());
    scores.slice_mut(s![2, .., 13]).fill(57f32.ln());
    let output = softmax(Mask::none(), scores);
    assert_eq!(listed(find_sinks(&output, &SinkRule::new())), [(2, 13, 750, 20), (0, 0, 500, 20)]);
    assert_eq!(listed(find_sinks(&output, &SinkRule::new().threshold(0.6))), [(2, 13, 750, 20)]);
    assert_eq!(listed(sink_heads(&output, 0.3)), [(0, 0, 500, 20)]);
}

#[test]
fn a_late_sink_is_judged_by_the_queries_that_see_it() {
    let mut scores = Array2::<f32>::zeros((100, 100));
    scores.column_mut(80).fill(50.0);
    let output = softmax(Mask::causal(), scores);
    assert_eq!(listed(find_sinks(&output, &SinkRule::new())), [(0, 80, 1000, 20)]);
    assert_eq!(listed(find_sinks(&output, &SinkRule::new().fewest_queries(21))), []);
}

#[test]
fn the_batch_is_pooled_by_query_without_its_padding() {
    // Head 1 looks at key 0 from the 30 queries of one sequence, and not from the 10 of the other.
    let mut scores = Array4::<f32>::zeros((2, 2, 30, 30));
    scores.slice_mut(s![0, 1, .., 0]).fill(50.0);
    scores.slice_mut(s![1, 1, .., 0]).fill(-50.0);
    let inputs = Inputs::from_scores(scores).query_lengths(vec![30, 10]);
    let output = attention(Mask::none()).run(&Reference, &inputs).unwrap();
    assert_eq!(listed(sink_heads(&output, 0.3)), [(1, 0, 750, 40)]);
    assert_eq!(listed(find_sinks(&output, &SinkRule::new())), [(1, 0, 750, 40)]);
}

#[test]
fn the_last_keys_of_a_causal_text_are_no_sinks() {
    for (batch, tokens) in [(1, 4), (1, 6), (1, 64), (40, 24)] {
        for mask in [Mask::causal(), Mask::causal().window(8)] {
            let output = softmax(mask, diagonal(batch, tokens));
            assert_eq!(listed(find_sinks(&output, &SinkRule::new())), [], "{batch} x {tokens}");
        }
    }
    let output = softmax(Mask::causal(), diagonal(1, 64));
    assert_eq!(listed(find_sinks(&output, &SinkRule::new().threshold(0.05))), []);
    assert_eq!(
        listed(find_sinks(&output, &SinkRule::new().fewest_queries(1))),
        [(0, 63, 1000, 1), (0, 62, 500, 2), (0, 61, 333, 3)]
    );
}

#[test]
fn short_texts_still_show_their_sinks() {
    for (queries, keys, key) in [(2, 2, 0), (3, 3, 0), (8, 8, 0), (1, 50, 7)] {
        let mut scores = Array2::<f32>::zeros((queries, keys));
        scores.column_mut(key).fill(50.0);
        let output = softmax(Mask::causal(), scores);
        assert_eq!(listed(find_sinks(&output, &SinkRule::new())), [(0, key, 1000, queries)]);
    }
}

#[test]
fn a_head_with_nan_comes_first_and_once() {
    let mut scores = Array3::<f32>::zeros((2, 40, 40));
    scores.slice_mut(s![0, .., 0]).fill(50.0);
    scores[[1, 39, 39]] = -f32::NAN;
    let output = softmax(Mask::causal(), &scores);
    let expected = [(1, 0, -1, 40), (0, 0, 1000, 40)];
    assert_eq!(listed(sink_heads(&output, 0.3)), expected);
    assert_eq!(listed(find_sinks(&output, &SinkRule::new())), expected);

    let too_few = SinkRule::new().fewest_queries(41);
    assert_eq!(listed(find_sinks(&output, &too_few)), [(1, 0, -1, 40)]);
}

#[test]
fn no_queries_or_keys_give_no_sinks() {
    for shape in [(0, 4, 4), (2, 0, 4), (2, 4, 0)] {
        let output = softmax(Mask::none(), Array3::<f32>::zeros(shape));
        assert_eq!(listed(sink_heads(&output, 0.0)), []);
        assert_eq!(listed(find_sinks(&output, &SinkRule::new().threshold(0.0))), []);
    }
}

#[test]
fn bad_arguments_are_named() {
    let output = softmax(Mask::none(), diagonal(1, 4));
    for threshold in [-0.1, 1.1, f32::NAN] {
        assert_refused(sink_heads(&output, threshold), "threshold");
        assert_refused(find_sinks(&output, &SinkRule::new().threshold(threshold)), "threshold");
    }
    assert_refused(find_sinks(&output, &SinkRule::new().fewest_queries(0)), "fewest_queries");
    let bare = Attention::new().run(&Reference, &Inputs::from_scores(diagonal(1, 4))).unwrap();
    assert_refused(sink_heads(&bare, 0.3), "key_mass");
}
