//! Sizes, ranks, types and choices of results, against the reference.

use crate::support::Owned;
use crate::support::inputs::{FEATURES, Shape, WITH_WEIGHTS, every_option, normal, plain, weights};
use crate::support::runs::{assert_accurate, run_everywhere};
use attnscope::ndarray::{Array2, ArrayD, Axis, array};
use attnscope::{Attention, DType, Inputs, Mask, Stats, Tensor};

#[test]
fn lengths_on_both_sides_of_every_tile_edge() {
    let lengths = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257];
    for (&queries, &keys) in
        lengths.iter().zip(lengths.iter().rev()).chain(lengths.iter().zip(&lengths))
    {
        for mask in [Mask::none(), Mask::causal()] {
            assert_accurate(
                &plain().mask(mask).stats(WITH_WEIGHTS),
                &Shape::new(queries, keys).qkv(),
            );
        }
    }
}

#[test]
fn lengths_on_both_sides_of_every_split_edge() {
    for keys in [511, 512, 513, 1023, 1024, 2049, 4095, 4096, 4097, 8191, 8192, 8193] {
        let (attn, shape) = (Attention::new().stats(WITH_WEIGHTS), Shape::new(3, keys).heads(2, 1));
        assert_accurate(&attn, &shape.qkv());
        assert_accurate(&attn, &shape.scores());
    }
}

#[test]
fn small_and_odd_head_sizes() {
    for (head_dim, value_dim) in [(1, 1), (7, 33), (80, 5)] {
        assert_accurate(
            &plain(),
            &Shape::new(37, 70).heads(2, 1).features(head_dim, value_dim).qkv(),
        );
    }
}

#[test]
fn large_head_sizes() {
    for (head_dim, value_dim) in [(192, 128), (511, 2), (3, 512)] {
        assert_accurate(
            &plain(),
            &Shape::new(37, 70).heads(2, 1).features(head_dim, value_dim).qkv(),
        );
    }
}

#[test]
fn any_number_of_heads_shares_a_kv_head() {
    for (heads, kv_heads) in [(3, 3), (6, 2), (7, 1), (40, 2)] {
        for (queries, keys) in [(1, 600), (19, 45)] {
            let shape = Shape::new(queries, keys).batch(2).heads(heads, kv_heads);
            assert_accurate(&every_option(), &shape.every_tensor());
        }
    }
}

#[test]
fn f16_with_every_option() {
    for (queries, keys) in [(131, 203), (1, 1025)] {
        let shape = Shape::new(queries, keys).batch(2).heads(4, 2).dtype(DType::F16);
        assert_accurate(&every_option(), &shape.every_tensor());
        assert_accurate(&every_option(), &shape.with_every_tensor(shape.scores()));
    }
}

/// With odd sizes two rows of a 16-bit type share a word.
#[test]
fn bf16_with_odd_head_sizes() {
    for (queries, keys) in [(131, 203), (1, 1025)] {
        let shape = Shape::new(queries, keys).heads(3, 1).features(5, 3).dtype(DType::BF16);
        assert_accurate(&Attention::new().stats(WITH_WEIGHTS), &shape.qkv());
        assert_accurate(&Attention::new().stats(WITH_WEIGHTS), &shape.scores());
    }
}

#[test]
fn optional_tensors_may_have_types_of_their_own() {
    let inputs = Shape::new(20, 41).batch(2).heads(3, 1).every_tensor();
    let retyped = inputs.try_map(|name, tensor| {
        Ok::<_, ()>(tensor.cast(match name {
            "mask" => DType::I32,
            "bias" | "sink" => DType::BF16,
            "temperature" | "alibi" => DType::F16,
            _ => tensor.dtype(),
        }))
    });
    assert_accurate(&every_option(), &retyped.unwrap());
}

#[test]
fn statistics_and_weights_need_no_v() {
    for (queries, keys) in [(131, 203), (2, 1025)] {
        let shape = Shape::new(queries, keys).batch(2).heads(4, 2);
        assert_accurate(&every_option(), &shape.with_every_tensor(shape.qk()));
    }
}

#[test]
fn only_what_is_asked_for_is_returned() {
    let shape = Shape::new(5, 600);
    let cases: [(Owned, Stats, &[&str]); 5] = [
        (shape.qkv(), Stats::empty(), &["out"]),
        (shape.qkv(), Stats::ARGMAX | Stats::LSE, &["out", "lse", "argmax"]),
        (shape.qk(), Stats::WEIGHTS, &["weights"]),
        (shape.scores(), Stats::empty(), &["weights"]),
        (shape.scores(), Stats::PREFIX_MASS, &["prefix_mass", "weights"]),
    ];
    for (inputs, stats, names) in cases {
        let attn = Attention::new().stats(stats);
        assert_accurate(&attn, &inputs);
        for (label, output) in run_everywhere(&attn, &inputs).0 {
            assert_eq!(output.iter().map(|(name, _)| name).collect::<Vec<_>>(), names, "{label}");
        }
    }
}

#[track_caller]
fn assert_result_shapes(attn: &Attention, inputs: &Owned, shapes: &[(&str, &[usize])]) {
    assert_accurate(attn, inputs);
    let runs = run_everywhere(attn, inputs);
    for &(name, shape) in shapes {
        for (label, result) in runs.results(name) {
            assert_eq!(result.shape(), shape, "`{name}` of {label}");
        }
    }
}

#[test]
fn results_keep_the_rank_of_q() {
    let without_first_axis = |x: &Tensor| Tensor::from(x.to_f32().index_axis_move(Axis(0), 0));
    let attn = Attention::new().stats(WITH_WEIGHTS);
    let rank_3 = Shape::new(5, 9).heads(4, 2).qkv().map(without_first_axis);
    assert_result_shapes(
        &attn,
        &rank_3,
        &[("out", &[4, 5, 16]), ("lse", &[4, 5]), ("weights", &[4, 5, 9])],
    );
    let rank_2 = rank_3.map(without_first_axis);
    assert_result_shapes(&attn, &rank_2, &[("out", &[5, 16]), ("lse", &[5]), ("weights", &[5, 9])]);
}

#[test]
fn scores_and_weights_have_any_rank() {
    let attn = Attention::new().stats(WITH_WEIGHTS);
    for shape in [&[1][..], &[9], &[3, 5, 9], &[2, 3, 2, 5, 9]] {
        let rows = &shape[..shape.len() - 1];
        let scores = Inputs::from_scores(normal(1, shape));
        assert_result_shapes(&attn, &scores, &[("weights", shape), ("lse", rows)]);
        let given = Inputs::from_weights(weights(2, shape, 0.9));
        assert_result_shapes(&Attention::new(), &given, &[("entropy", rows)]);
    }
}

#[test]
fn scores_of_rank_5_broadcast_over_each_batch_axis() {
    let mut inputs = Shape::new(5, 9).batch(6).heads(2, 2).with_every_tensor(Inputs::default());
    inputs.scores = Some(normal(1, &[2, 3, 2, 5, 9]).into());
    let inputs = inputs
        .mask(normal(2, &[2, 1, 1, 5, 9]).mapv(|x| x > -1.0))
        .bias(normal(3, &[3, 1, 1, 9]))
        .temperature(array![0.5f32, 2.0].into_shape_with_order((2, 1, 1, 1)).unwrap());
    assert_accurate(&every_option(), &inputs);
}

#[test]
fn any_axis_may_be_empty() {
    for [batch, heads, queries, keys] in
        [[0, 2, 3, 4], [2, 0, 3, 4], [2, 2, 0, 4], [2, 2, 3, 0], [0; 4]]
    {
        let shape = Shape::new(queries, keys).batch(batch).heads(heads, heads);
        let (rows, pairs) = ([batch, heads, queries], [batch, heads, queries, keys]);
        let out = [batch, heads, queries, FEATURES];
        let shapes = [("lse", &rows[..]), ("weights", &pairs), ("out", &out)];
        assert_result_shapes(&every_option(), &shape.every_tensor(), &shapes);
        assert_result_shapes(
            &every_option(),
            &shape.with_every_tensor(shape.scores()),
            &shapes[..2],
        );
        let given = Inputs::from_weights(ArrayD::<f32>::zeros(&pairs[..]));
        assert_result_shapes(&Attention::new(), &given, &[("entropy", &rows)]);
    }
}

#[test]
fn rows_with_no_keys_at_all_are_zero() {
    run_everywhere(&plain(), &Shape::new(3, 0).qkv())
        .all_are("out", 0.0)
        .all_are("entropy", 0.0)
        .all_are("lse", f64::NEG_INFINITY)
        .all_are("argmax", -1.0);
}

#[test]
fn the_one_line_call_gives_out_in_the_inputs_rank() {
    let (q, k) = (Array2::<f32>::zeros((1, 4)), Array2::<f32>::ones((2, 4)));
    assert_eq!(attnscope::attention(&q, &k, &array![[1.0], [3.0]]).unwrap(), array![[2.0]]);
}
