//! Every kernel's gradients against the reference's.

use super::both_operations;
use crate::batches::is_split_alike_in_a_batch;
use crate::support::backends::backends;
use crate::support::gradients::{keeping_gradients, with_gradients, with_gradients_times};
use crate::support::inputs::{FEATURES, Shape, every_option, normal, plain};
use crate::support::runs::{assert_accurate, assert_passes, assert_same_bits, run_everywhere};
use attnscope::{Attention, DType, Expected, Inputs, Mask, Tensor};

#[test]
fn lengths_around_the_edges_of_tiles() {
    for (queries, keys) in [
        (1, 1),
        (3, 5),
        (4, 4),
        (5, 3),
        (31, 33),
        (32, 32),
        (33, 63),
        (64, 64),
        (65, 129),
        (130, 31),
    ] {
        let inputs = with_gradients(Shape::new(queries, keys).qkv());
        for mask in [Mask::none(), Mask::causal()] {
            assert_accurate(&plain().mask(mask), &inputs);
        }
    }
}

#[test]
fn lengths_around_the_edges_of_splits() {
    for long in [2047, 2048, 2049, 4096, 4097, 8200] {
        assert_accurate(&plain(), &with_gradients_times(Shape::new(3, long).qkv(), 1024.0));
        assert_accurate(&plain(), &with_gradients(Shape::new(long, 3).qkv()));
    }
    // With a group, a key's rows pass the edge before any one head's queries do.
    assert_accurate(&plain(), &with_gradients(Shape::new(1400, 9).heads(3, 1).qkv()));
    let banded = plain().mask(Mask::causal().window(70).keep_first(3));
    assert_accurate(&banded, &with_gradients(Shape::new(4200, 4200).qkv()));
}

#[test]
fn position_rules_leave_out_no_query_of_a_key() {
    let inputs = with_gradients(Shape::new(150, 200).heads(3, 1).qkv());
    for mask in [
        Mask::causal().query_offset(-70),
        Mask::causal().query_offset(0).window(1),
        Mask::causal().window(33).keep_first(5),
        Mask::causal().window(2).keep_first(70),
        Mask::none().window(20).query_offset(120),
        Mask::none().lookahead(64).window(64).query_offset(-100),
    ] {
        assert_accurate(&plain().mask(mask), &inputs);
    }
}

#[test]
fn grouped_heads_sum_into_their_kv_head() {
    for (heads, kv_heads) in [(2, 2), (4, 1), (6, 2), (70, 1)] {
        for queries in [1, 37] {
            let shape = Shape::new(queries, 41).batch(2).heads(heads, kv_heads);
            assert_accurate(&plain().mask(Mask::causal()), &with_gradients(shape.qkv()));
        }
    }
}

#[test]
fn every_option_at_once() {
    for (queries, keys) in [(131, 203), (1, 71), (2, 9001), (4201, 7)] {
        for inputs in both_operations(Shape::new(queries, keys).batch(2).heads(4, 2)) {
            assert_accurate(&every_option(), &inputs);
        }
    }
}

#[test]
fn softmax_1_and_a_constant_temperature_get_no_gradient() {
    let (attn, shape) = (plain().softmax_1().temperature(0.6), Shape::new(37, 41).heads(2, 1));
    for inputs in [shape.qkv(), shape.scores()].map(with_gradients) {
        let runs = run_everywhere(&attn, &inputs);
        runs.pass(&Expected::strict(&attn, &inputs).unwrap());
        for (label, output) in &runs.0 {
            assert!(output.d_sink().is_err() && output.d_temperature().is_err(), "{label}");
        }
    }
}

#[test]
fn f16_with_every_option() {
    for inputs in both_operations(Shape::new(67, 131).batch(2).heads(4, 2).dtype(DType::F16)) {
        assert_accurate(&every_option(), &inputs);
    }
}

/// Rows share words. The second and third shapes sum their splits before rounding.
#[test]
fn bf16_with_odd_head_sizes() {
    for (queries, keys) in [(37, 71), (1, 4201), (4201, 3)] {
        let shape = Shape::new(queries, keys).heads(3, 1).features(7, 5).dtype(DType::BF16);
        assert_accurate(&plain(), &with_gradients_times(shape.qkv(), 256.0));
    }
}

#[test]
fn large_head_sizes() {
    for (head_dim, value_dim) in [(512, 512), (131, 70)] {
        let shape = Shape::new(37, 70).heads(2, 1).features(head_dim, value_dim);
        assert_accurate(&plain().mask(Mask::causal()), &with_gradients(shape.qkv()));
    }
}

#[test]
fn statistics_have_gradients_without_v_and_without_being_asked_for() {
    let inputs = with_gradients(Shape::new(37, 71).heads(2, 1).qk());
    assert_accurate(&Attention::new().mask(Mask::causal()), &inputs);
}

#[test]
fn each_incoming_gradient_works_alone() {
    let shape = Shape::new(37, 71).heads(2, 1);
    let (attention, softmax) = (with_gradients(shape.qkv()), with_gradients(shape.scores()));
    for (inputs, kept) in [(&attention, "d_out"), (&softmax, "d_weights"), (&softmax, "d_lse")] {
        assert_accurate(&plain(), &keeping_gradients(inputs, &[kept]));
    }
    let inputs = keeping_gradients(&attention, &["d_entropy"]);
    let runs = run_everywhere(&plain(), &inputs);
    runs.pass(&Expected::strict(&plain(), &inputs).unwrap());
    runs.give("d_v", |d_v| d_v.abs().sum(), 0.0, 0.0);
}

/// As the backward pass of a sum hands them over.
#[test]
fn incoming_gradients_may_repeat_one_value_and_have_another_type() {
    let (qkv, one) = (Shape::new(37, 71).batch(2).heads(2, 1).qkv(), normal(1, &[1]));
    let d_out = one.broadcast(&[2, 2, 37, FEATURES][..]).unwrap();
    let d_entropy = Tensor::from(normal(2, &[2, 1])).cast(DType::F16);
    let d_lse = Tensor::from(normal(3, &[])).cast(DType::BF16);
    let inputs = qkv.map(Tensor::view).d_out(d_out).d_entropy(&d_entropy).d_lse(&d_lse);
    assert_accurate(&plain(), &inputs);
}

#[test]
fn d_temperature_has_each_shape_that_temperature_can() {
    let shapes: [&[usize]; 9] =
        [&[], &[1], &[37], &[4, 1], &[4, 37], &[1, 1, 1], &[3, 1, 1], &[3, 4, 1], &[3, 1, 37]];
    for inputs in both_operations(Shape::new(37, 41).batch(3).heads(4, 2)) {
        for shape in shapes {
            let temperature = normal(9, shape).mapv(|x| 0.7 + x.abs());
            assert_accurate(&every_option(), &inputs.clone().temperature(temperature));
        }
    }
}

#[test]
fn gradients_keep_the_rank_of_their_inputs() {
    let qkv = |q: &[usize], kv: &[usize]| Inputs::new(normal(1, q), normal(2, kv), normal(3, kv));
    let scores = |shape: &[usize]| Inputs::from_scores(normal(4, shape));
    for inputs in [
        qkv(&[37, FEATURES], &[41, FEATURES]),
        qkv(&[4, 37, FEATURES], &[2, 41, FEATURES]),
        scores(&[41]),
        scores(&[2, 3, 2, 5, 41]),
        scores(&[2, 3, 2, 5, 41])
            .temperature(normal(5, &[2, 1, 2, 1]).mapv(|x| 0.7 + x.abs()))
            .sink(normal(6, &[2])),
    ] {
        assert_accurate(&plain().mask(Mask::causal()), &with_gradients(inputs));
    }
}

#[test]
fn axes_of_length_zero() {
    let shape = Shape::new(3, 5).heads(2, 1);
    let (no_queries, no_keys) = (Shape { queries: 0, ..shape }, Shape { keys: 0, ..shape });
    for shape in [no_queries, no_keys, shape.batch(0), shape.heads(0, 1)] {
        for inputs in both_operations(shape) {
            assert_accurate(&every_option(), &inputs);
        }
    }
}

#[test]
fn a_batch_of_unequal_lengths_equals_single_calls() {
    let attn = every_option();
    let requests = [(5, 5), (1, 1101), (0, 9), (130, 131), (3, 0), (1, 4201), (2201, 3)]
        .map(|(queries, keys)| Shape::new(queries, keys).heads(4, 2).seed(keys as u64))
        .map(both_operations);
    for operation in [0, 1] {
        let batch = requests.each_ref().map(|both| both[operation].clone());
        for (name, backend) in backends(&attn, &batch[0]) {
            let outputs = attn.run_batch(&*backend, &batch).unwrap();
            assert_eq!(outputs.len(), batch.len(), "{name}");
            for (index, (inputs, output)) in batch.iter().zip(&outputs).enumerate() {
                let label = format!("{name}, request {index}");
                assert_passes(&label, output, &Expected::strict(&attn, inputs).unwrap());
                if is_split_alike_in_a_batch(output, inputs) {
                    assert_same_bits(&label, output, &attn.run(&*backend, inputs).unwrap());
                }
            }
        }
    }
}

#[test]
fn every_run_gives_the_same_bits_even_beside_other_threads() {
    let attn = every_option();
    for (queries, keys) in [(131, 203), (2, 9001), (4201, 7)] {
        for inputs in both_operations(Shape::new(queries, keys).heads(4, 2)) {
            let inputs = inputs.temperature(normal(1, &[4, 1]).mapv(|x| 0.7 + x.abs()));
            for (name, backend) in backends(&attn, &inputs) {
                let run = || attn.run(&*backend, &inputs).unwrap();
                let first = run();
                std::thread::scope(|scope| {
                    for _ in 0..3 {
                        scope.spawn(|| assert_same_bits(&name, &run(), &first));
                    }
                });
            }
        }
    }
}
