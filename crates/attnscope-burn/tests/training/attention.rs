//! The function's results and gradients.

use crate::common::*;
use crate::plain::{Plain, Results, results};
use attnscope::analysis::{CollapseMonitor, CollapseRule};
use attnscope::ndarray::ArrayD;
use attnscope::{Attention, Mask, Reference, Stats};
use attnscope_burn::{AttentionInput, attention};
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Device, FloatDType, Int, IntDType, Tensor, module};

const N: usize = 19;
const Q: [usize; 4] = [2, 4, N, 8];
const KV: [usize; 4] = [2, 2, N, 8];
/// Which of `out`, `entropy` and `lse` reach the loss.
const ALL: [bool; 3] = [true; 3];

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

fn fused_causal([q, k, v]: [Tensor<4>; 3]) -> Results {
    results(attention(&causal(), AttentionInput::new(q, k, v)).unwrap())
}

fn plain_causal([q, k, v]: [Tensor<4>; 3]) -> Results {
    let hidden = mask([1, 1, q.dims()[2], k.dims()[2]], &q.device(), |[_, _, i, j]| j > i);
    Plain { hidden: Some(hidden), ..Plain::default() }.attend(q, k, v)
}

/// The results of `model` on seeded leaves, and each leaf's gradient.
fn train<const L: usize>(
    device: &Device,
    shapes: [[usize; 4]; L],
    used: [bool; 3],
    model: impl Fn([Tensor<4>; L]) -> Results,
) -> Vec<(String, Values)> {
    let leaves: [_; L] =
        std::array::from_fn(|i| random(shapes[i], i as u64, device).require_grad());
    let (out, entropy, lse) = model(leaves.clone());
    let mut found = vec![
        ("out".to_string(), values(&out)),
        ("entropy".to_string(), values(&entropy)),
        ("lse".to_string(), values(&lse)),
    ];
    let terms = [weighted_sum(out, 10), weighted_sum(entropy, 11), weighted_sum(lse, 12)];
    let terms = terms.into_iter().zip(used).filter_map(|(term, used)| used.then_some(term));
    let grads = terms.reduce(|a, b| a + b).unwrap().backward();
    for (index, leaf) in leaves.iter().enumerate() {
        let gradient = leaf.grad(&grads).unwrap_or_else(|| leaf.zeros_like());
        found.push((format!("the gradient of leaf {index}"), values(&gradient)));
    }
    found
}

/// Compares causal attention on the `q`, `k` and `v` that `prepare` makes of the leaves.
fn check_causal<const L: usize>(
    device: &Device,
    shapes: [[usize; 4]; L],
    used: [bool; 3],
    prepare: impl Fn([Tensor<4>; L]) -> [Tensor<4>; 3],
) {
    let found = train(device, shapes, used, |leaves| fused_causal(prepare(leaves)));
    let expected = train(&cpu(), shapes, used, |leaves| plain_causal(prepare(leaves)));
    assert_all_close(&found, &expected, TOLERANCE);
}

#[test]
fn grouped_heads_match_plain_operations() {
    check_causal(&gpu(), [Q, KV, KV], ALL, |leaves| leaves);
}

#[test]
fn any_one_result_can_make_the_loss() {
    for used in [[true, false, false], [false, true, false], [false, false, true]] {
        check_causal(&gpu(), [Q, KV, KV], used, |leaves| leaves);
    }
}

#[test]
fn one_tensor_can_be_q_k_and_v() {
    check_causal(&gpu(), [Q], ALL, |[x]| [x.clone(), x.clone(), x]);
}

#[test]
fn transposed_sliced_and_broadcast_inputs_match() {
    let shapes = [[2, N, 4, 8], [2, 2, 8, N], [1, 2, N, 8]];
    check_causal(&gpu(), shapes, ALL, |[q, k, v]| [q.swap_dims(1, 2), k.transpose(), v.expand(KV)]);
    // Burn slices in place at offsets that the device can bind, as these 256 bytes are.
    check_causal(&gpu(), [[2, N, 24, 8]], ALL, |[x]| {
        [0, 8, 16].map(|head| x.clone().narrow(2, head, 8).swap_dims(1, 2))
    });
    check_causal(&gpu(), [[2, 4, N + 3, 11]], ALL, |[x]| {
        [1, 2, 3].map(|start| x.clone().narrow(2, start, N).narrow(3, start, 8))
    });
}

#[test]
fn gradient_checkpointing_recomputes_inputs_between_two_calls() {
    let twice = |attend: fn([Tensor<4>; 3]) -> Results| {
        move |[q, k, v]: [Tensor<4>; 3]| {
            let k = k.tanh();
            let (out, first, _) = attend([q * 2.0, k.clone(), v.clone().exp()]);
            let (out, second, lse) = attend([out.tanh(), k, v]);
            (out, first * second, lse)
        }
    };
    let found = train(&gpu().gradient_checkpointing(), [Q, KV, KV], ALL, twice(fused_causal));
    assert_all_close(&found, &train(&cpu(), [Q, KV, KV], ALL, twice(plain_causal)), TOLERANCE);
}

#[test]
fn inputs_without_autodiff_are_constants() {
    for device in [gpu(), gpu().gradient_checkpointing()] {
        check_causal(&device, [Q, KV, KV], ALL, |[q, k, v]| [q.without_autodiff(), k, v.inner()]);
    }
}

#[test]
fn inference_needs_no_autodiff() {
    let leaves =
        |device: &Device| [random(Q, 0, device), random(KV, 1, device), random(KV, 2, device)];
    let (out, entropy, lse) = plain_causal(leaves(&cpu()));
    for device in [gpu().without_autodiff(), gpu()] {
        let found = fused_causal(leaves(&device));
        assert_eq!(found.1.is_autodiff(), device.is_autodiff());
        assert_close("out", &values(&found.0), &values(&out), TOLERANCE);
        assert_close("entropy", &values(&found.1), &values(&entropy), TOLERANCE);
        assert_close("lse", &values(&found.2), &values(&lse), TOLERANCE);
    }
}

#[test]
fn every_option_at_once_matches() {
    let shapes = [Q, KV, [2, 2, N, 12], [1, 1, 1, 4], [1, 4, N, 1]];
    let (key_lengths, query_lengths, slopes) = ([N, 15], [17, 13], [0.5, 0.25, 0.125, 0.0]);
    let is_masked = |batch: usize, key: usize| key % 5 == batch;
    let found = train(&gpu(), shapes, ALL, |[q, k, v, sink, temperature]| {
        let device = &q.device();
        let lengths =
            |lengths: [usize; 2]| Tensor::<1, Int>::from_ints(lengths.map(|n| n as i32), device);
        let hidden = mask([2, 1, 1, N], device, |[b, _, _, j]| is_masked(b, j));
        let input = AttentionInput::new(q, k, v)
            .mask(hidden.expand([2, 4, N, N]))
            .bias(random([1, 4, N, N], 20, device))
            .alibi(Tensor::from_floats(slopes, device))
            .key_lengths(lengths(key_lengths))
            .query_lengths(lengths(query_lengths).cast(IntDType::U32))
            .summarize(true)
            .sink(sink.reshape([4]))
            .temperature(temperature.exp().squeeze_dim(3));
        let options = Attention::new().mask(Mask::causal().window(6).keep_first(2));
        results(attention(&options.scale(0.9).softcap(2.0), input).unwrap())
    });
    let expected = train(&cpu(), shapes, ALL, |[q, k, v, sink, temperature]| {
        let device = &q.device();
        // Both sequences have 2 more keys than queries.
        let hidden = mask([2, 1, N, N], device, |[b, _, i, j]| {
            let is_padding = i >= query_lengths[b] || j >= key_lengths[b];
            // The mask hides key 0 of sequence 0, so its kept keys start after that.
            let is_kept = j < 2 + usize::from(b == 0);
            is_padding || is_masked(b, j) || j > i + 2 || (j + 6 <= i + 2 && !is_kept)
        });
        let index = Tensor::<1, Int>::arange(0..N as i64, device).float();
        let distance =
            (index.clone().reshape([1, 1, N, 1]) + 2.0 - index.reshape([1, 1, 1, N])).abs();
        let alibi = Tensor::<1>::from_floats(slopes, device).reshape([1, 4, 1, 1]) * distance;
        let plain = Plain {
            hidden: Some(hidden),
            scale: Some(0.9),
            softcap: Some(2.0),
            bias: Some(random([1, 4, N, N], 20, device) - alibi),
            temperature: Some(temperature.exp().squeeze_dim(3)),
            sink: Some(sink.reshape([4])),
        };
        plain.attend(q, k, v)
    });
    assert_all_close(&found, &expected, TOLERANCE);
}

#[test]
fn burns_attention_on_the_same_device_agrees() {
    let out_only = [true, false, false];
    let found = train(&gpu(), [Q; 3], out_only, fused_causal);
    let expected = train(&gpu(), [Q; 3], out_only, |[q, k, v]| {
        let (_, entropy, lse) = fused_causal([&q, &k, &v].map(|x| x.clone().inner()));
        let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
        (module::attention(q, k, v, None, None, options), entropy, lse)
    });
    assert_all_close(&found, &expected, TOLERANCE);
}

#[test]
fn half_precision_trains_where_the_device_has_it() {
    let types = [(FloatDType::F16, 2f32.powi(-10)), (FloatDType::BF16, 2f32.powi(-7))];
    let types: Vec<_> =
        types.into_iter().filter(|(dtype, _)| gpu().supports_dtype(*dtype)).collect();
    assert!(!types.is_empty(), "this test needs a device with f16 or bf16");
    let alike = types.iter().map(|&(dtype, epsilon)| (dtype, dtype, epsilon));
    let under_f32_queries = (FloatDType::F32, types[0].0, types[0].1);
    for (of_q, dtype, epsilon) in alike.chain([under_f32_queries]) {
        let shapes = [Q, KV, KV, [1, 1, 1, 4]];
        let rounded = |[q, k, v, sink]: [Tensor<4>; 4]| {
            [q.cast(of_q), k.cast(dtype), v.cast(dtype), sink.cast(dtype)]
        };
        let found = train(&gpu(), shapes, ALL, |leaves| {
            let [q, k, v, sink] = rounded(leaves);
            let input = AttentionInput::new(q, k, v).sink(sink.reshape([4]));
            let output = attention(&Attention::new(), input).unwrap();
            assert_eq!(output.out.dtype(), of_q.into());
            results(output)
        });
        let expected = train(&cpu(), shapes, ALL, |leaves| {
            let [q, k, v, sink] = rounded(leaves).map(|leaf| leaf.cast(FloatDType::F32));
            Plain { sink: Some(sink.reshape([4])), ..Plain::default() }.attend(q, k, v)
        });
        // Each side rounds its results to the type once.
        for ((name, found), (_, expected)) in found.iter().zip(&expected) {
            let largest = expected.values.iter().fold(1f32, |most, x| most.max(x.abs()));
            assert_close(name, found, expected, epsilon * largest);
        }
    }
}

#[test]
fn no_keys_give_zeros() {
    let device = gpu();
    let (q, none) = (random(Q, 0, &device).require_grad(), Tensor::empty([2, 2, 0, 8], &device));
    let (out, entropy, _) = fused_causal([q.clone(), none.clone(), none]);
    let grads = weighted_sum(out.clone(), 1).backward();
    for found in [values(&out), values(&entropy), values(&q.grad(&grads).unwrap())] {
        assert!(!found.values.is_empty() && found.values.iter().all(|&value| value == 0.0));
    }
}

#[test]
fn summaries_match_the_reference_and_feed_the_monitor() {
    let [q, k, v] = [0, 1, 2].map(|seed| random(Q, seed, &gpu()));
    let options = causal().softmax_1();
    let mut monitor = CollapseMonitor::new(CollapseRule::new()).unwrap();
    for (step, (growth, alerts)) in [(1.0, 0), (1.0, 0), (300.0, 4)].into_iter().enumerate() {
        let q = q.clone() * growth;
        let input = AttentionInput::new(q.clone(), k.clone(), v.clone()).summarize(true);
        let found = attention(&options, input).unwrap().summaries.read().unwrap();
        let raised = monitor.observe(step as u64, 0, &found).unwrap();
        assert_eq!(raised.len(), alerts, "{raised:?}");

        let [q, k, v] =
            [&q, &k, &v].map(|x| ArrayD::from_shape_vec(&Q[..], values(x).values).unwrap());
        let expected = options.clone().stats(Stats::HEAD_SUMMARY).forward(&Reference, &q, &k, &v);
        let expected = expected.unwrap().head_summaries().unwrap();
        let fields = |head: &attnscope::HeadSummary| {
            let attnscope::HeadSummary { mean_entropy, least_entropy, entropy_share, .. } = *head;
            let first = [head.queries as f32, mean_entropy, least_entropy, entropy_share];
            [first, [head.mean_width, head.max_logit, head.sink_mass, head.prefix_mass]].concat()
        };
        assert_eq!(found.len(), 4);
        for (found, expected) in found.iter().flat_map(fields).zip(expected.iter().flat_map(fields))
        {
            assert!((found - expected).abs() <= TOLERANCE * expected.abs().max(1.0));
        }
    }
}
