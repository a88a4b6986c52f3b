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
fn uniform_attention_has_no_sink() {
    let causal = Mask::causal();
    let short = (1..=9).flat_map(|keys| {
        [
            causal.window(keys),
            causal.window(keys).keep_first(1),
            Mask::none().window(keys).lookahead(1),
        ]
    });
    let per_key = Stats::KEY_MASS | Stats::VISIBLE_QUERIES;
    for mask in short.chain([causal, Mask::none()]) {
        for keys in (1..=12).chain([40]) {
            for queries in [1, keys / 2, keys] {
                let attention = attention(mask);
                for attention in [attention.clone().stats(per_key), attention.softmax_1()] {
                    let scores = Array2::<f32>::zeros((queries, keys));
                    let output = attention.softmax(&Reference, scores).unwrap();
                    let found = [sink_heads(&output, 0.3), find_sinks(&output, &SinkRule::new())];
                    assert_eq!(found.map(listed), [[]; 2], "{queries} x {keys}, {attention:?}");
                }
            }
        }
    }
}

#[test]
fn a_sink_stands_out_under_a_short_window() {
    // Key 0 gets 1 from the first query, 3/4 from the second, and 3/5 from the other 38.
    let mut scores = Array2::<f32>::zeros((40, 40));
    scores.column_mut(0).fill(3f32.ln());
    let output = softmax(Mask::causal().window(2).keep_first(1), scores);
    assert_eq!(listed(sink_heads(&output, 0.3)), [(0, 0, 614, 40)]);
}

/// Sequences of 30 keys with these many of padding. Head 0 looks at the first real key, and head 1
/// at the third.
fn left_padded(queries: usize, paddings: [usize; 2]) -> Inputs<Tensor<'static>> {
    let score = |(sequence, head, _, key): (usize, usize, usize, usize)| {
        if key == paddings[sequence] + 2 * head { 50f32 } else { 0.0 }
    };
    let mask =
        Array4::from_shape_fn((2, 1, 1, 30), |(sequence, .., key)| key >= paddings[sequence]);
    Inputs::from_scores(Array4::from_shape_fn((2, 2, queries, 30), score)).mask(mask)
}

#[test]
fn keys_count_from_the_end_of_each_sequences_padding() {
    for (queries, paddings, viewers) in
        [(30, [3, 10], [47, 43]), (4, [3, 10], [8, 8]), (1, [0, 10], [2, 2])]
    {
        let inputs = left_padded(queries, paddings);
        let output = attention(Mask::causal()).run(&Reference, &inputs).unwrap();
        let expected = [(0, 0, 1000, viewers[0]), (1, 2, 1000, viewers[1])];
        assert_eq!(listed(sink_heads(&output, 0.3)), expected[..1]);
        assert_eq!(listed(find_sinks(&output, &SinkRule::new())), expected);
    }
}

#[test]
fn keys_behind_a_window_are_not_padding() {
    for queries in [1, 4] {
        let mut scores = Array2::<f32>::zeros((queries, 30));
        scores.column_mut(25).fill(50.0);
        scores[[0, 23 - queries]] = 49.0;
        let output = softmax(Mask::causal().window(8), scores);
        assert_eq!(listed(sink_heads(&output, 0.2)), []);
        assert_eq!(find_sinks(&output, &SinkRule::new()).unwrap()[0].key, 25);
    }
}

#[test]
fn a_rule_takes_the_padding_of_a_call() {
    let (attention, inputs) = (attention(Mask::causal()), left_padded(1, [3, 10]));
    let padding = attention.padding(&inputs).unwrap();
    assert_eq!(padding.left, [3, 10]);
    let output = attention.run(&Reference, &inputs).unwrap();
    let rule = SinkRule::new().left_padding(padding.left);
    assert_eq!(listed(find_sinks(&output, &rule)), [(0, 0, 1000, 2), (1, 2, 1000, 2)]);
    assert_refused(find_sinks(&output, &SinkRule::new().left_padding([3])), "left_padding");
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
