//! What a stream gives, against attention over the tokens that it should hold.

use super::{SHAPE, chunk, config, feed, streams};
use crate::support::Owned;
use crate::support::backends::{backends, default_backends};
use crate::support::inputs::{FEATURES, normal, plain};
use crate::support::runs::assert_close;
use attnscope::ndarray::{Array2, Array4, Axis, Ix4, s};
use attnscope::{
    Attention, Backend, CacheConfig, DType, Expected, Inputs, Mask, Reference, Rope, Stats, Tensor,
};

/// Window and kept tokens.
const POLICIES: [(Option<usize>, usize); 4] =
    [(None, 0), (Some(13), 0), (Some(13), 3), (Some(1), 70)];

fn with_policy(config: CacheConfig, (window, kept): (Option<usize>, usize)) -> CacheConfig {
    window.map_or(config.clone(), |window| config.window(window)).keep_first(kept)
}

#[test]
fn without_positions_a_stream_is_a_mask_in_chunks_of_any_size() {
    let inputs = SHAPE(100)
        .qkv()
        .sink(normal(1, &[4]))
        .temperature(normal(2, &[2, 4, 100]).mapv(|x| 1.5 + x.tanh()));
    let attn = plain().prefix(20);
    for (window, kept) in POLICIES {
        let masked = attn.clone().mask(
            window.map_or(Mask::causal(), |window| Mask::causal().window(window).keep_first(kept)),
        );
        let expected = Expected::strict(&masked, &inputs).unwrap();
        for (name, backend) in backends(&attn, &inputs) {
            for size in [1, 7, 100] {
                let validation = expected
                    .check(feed(
                        &*backend,
                        &with_policy(config(), (window, kept)),
                        &attn,
                        &inputs,
                        size,
                    ))
                    .unwrap();
                assert!(
                    validation.passed(),
                    "{name}, {window:?} + {kept}, chunks of {size}\n{validation}"
                );
            }
        }
    }
}

/// Each pair's features and frequency.
type Pairs = Vec<(usize, usize, f64)>;

fn halves(theta: f64) -> Pairs {
    (0..FEATURES / 2)
        .map(|f| (f, f + FEATURES / 2, theta.powf(-2.0 * f as f64 / FEATURES as f64)))
        .collect()
}

/// The tokens that a cache holds once `token` has arrived, rotated by their slots.
fn as_held(
    inputs: &Owned,
    token: usize,
    (window, kept): (Option<usize>, usize),
    pairs: &Pairs,
) -> Owned {
    let held: Vec<_> = (0..=token)
        .filter(|&j| j < kept || window.is_none_or(|window| j + window > token))
        .collect();
    let pick = |tensor: &Option<Tensor<'_>>,
                tokens: &[usize],
                first_slot: usize,
                pairs: &[(usize, usize, f64)]| {
        let tensor = tensor.as_ref().unwrap();
        let before: Array4<f32> =
            tensor.to_f32().select(Axis(2), tokens).into_dimensionality::<Ix4>().unwrap();
        let mut after = before.clone();
        for ((b, h, slot, f), x) in after.indexed_iter_mut() {
            for &(first, second, frequency) in
                pairs.iter().filter(|pair| pair.0 == f || pair.1 == f)
            {
                let (sin, cos) = ((first_slot + slot) as f64 * frequency).sin_cos();
                let [u, w] = [first, second].map(|f| f64::from(before[[b, h, slot, f]]));
                *x = if f == first { u * cos - w * sin } else { u * sin + w * cos } as f32;
            }
        }
        Some(Tensor::from(after).cast(tensor.dtype()))
    };
    let mut plain = inputs.clone();
    (plain.q, plain.k) =
        (pick(&inputs.q, &[token], held.len() - 1, pairs), pick(&inputs.k, &held, 0, pairs));
    plain.v = pick(&inputs.v, &held, 0, &[]);
    plain
}

fn positional() -> Attention {
    Attention::new().softmax_1().softcap(3.0).stats(Stats::ENTROPY | Stats::LSE | Stats::SINK_MASS)
}

#[test]
fn rope_and_alibi_count_slots() {
    let inputs = SHAPE(90).qkv().alibi(vec![0.5f32, 0.1, 0.02, 0.0]);
    let own = vec![(0, 1, 7.5), (2, 3, -0.01)];
    let cases = POLICIES.map(|policy| (policy, Rope::new(100.0), halves(100.0)));
    let adjacent = (POLICIES[2], Rope::from_frequencies(vec![7.5, -0.01]).adjacent_pairs(), own);
    let part = (POLICIES[2], Rope::new(9.0).rotated(4), vec![(0, 2, 1.0), (1, 3, 1.0 / 3.0)]);
    for (policy, rope, pairs) in cases.into_iter().chain([adjacent, part]) {
        let config = with_policy(config(), policy).rope(rope);
        for (name, backend) in default_backends() {
            for size in [1, 90] {
                let results = feed(&*backend, &config, &positional(), &inputs, size);
                for token in [0, 2, 3, 15, 16, 24, 47, 72, 89] {
                    let held = as_held(&inputs, token, policy, &pairs);
                    let rows = results
                        .iter()
                        .map(|(name, all)| (*name, all.view().slice(2, token..token + 1).unwrap()));
                    let validation =
                        Expected::strict(&positional(), &held).unwrap().check(rows).unwrap();
                    assert!(
                        validation.passed(),
                        "{name}, {config:?}, chunks of {size}, token {token}\n{validation}"
                    );
                }
            }
        }
    }
}

#[test]
fn half_types_lose_at_most_twice_what_the_plain_route_does() {
    for dtype in [DType::F16, DType::BF16] {
        let (inputs, attn) = (SHAPE(60).dtype(dtype).qkv(), Attention::new());
        let config = |dtype| {
            with_policy(
                CacheConfig::new(dtype, 2, FEATURES).batch(2).tokens_at_once(24),
                POLICIES[2],
            )
            .rope(Rope::new(100.0))
        };
        let widened = inputs.map(|tensor| tensor.cast(DType::F32));
        let exact = feed(&Reference, &config(DType::F32), &attn, &widened, 60).remove(0).1.to_f32();
        let error = |found: Tensor<'_>, tokens: std::ops::Range<usize>| {
            (found.to_f32() - exact.slice(s![.., .., tokens, ..]))
                .abs()
                .fold(0.0f32, |most, &x| most.max(x))
        };
        let plain_route = (0..60).map(|token| {
            let output = attn
                .run(&Reference, &as_held(&inputs, token, POLICIES[2], &halves(100.0)))
                .unwrap();
            error(output.get("out").unwrap(), token..token + 1)
        });
        let bound = 2.0 * plain_route.fold(0.0, f32::max);
        // With rotary embedding, the matrix kernels take only f16.
        let all = if dtype == DType::F16 { backends(&attn, &inputs) } else { default_backends() };
        for (name, backend) in all {
            let found =
                error(feed(&*backend, &config(dtype), &attn, &inputs, 31).remove(0).1, 0..60);
            assert!(found <= bound, "{name}, {dtype}: {found} is over {bound}");
        }
    }
}

/// Rotating takes the large one of `q` and `k` past the end of its type, and the logits stay near 1.
#[test]
fn features_at_the_end_of_their_type_survive_rotation() {
    for (dtype, large, small, scale, bound) in [
        (DType::F16, 65_504.0, 1e-3, 1e-3, 2e-3),
        (DType::BF16, 3.38e38, 1e-30, 2e-10, 2e-2),
        (DType::F32, 3.4e38, 1e-30, 2e-10, 1e-5),
    ] {
        let config = CacheConfig::new(dtype, 2, FEATURES).batch(2).tokens_at_once(24);
        let config = with_policy(config, POLICIES[2]).rope(Rope::new(100.0));
        let attn = Attention::new().scale(scale);
        for [q_size, k_size] in [[small, large], [large, small]] {
            let mut inputs = SHAPE(31).dtype(dtype).qkv();
            for (tensor, size) in [(&mut inputs.q, q_size), (&mut inputs.k, k_size)] {
                let sized = tensor.take().unwrap().to_f32().mapv(|x| f32::copysign(size, x));
                *tensor = Some(Tensor::from(sized).cast(dtype));
            }
            let run =
                |backend: &dyn Backend| feed(backend, &config, &attn, &inputs, 31).remove(0).1;
            let exact = run(&Reference).to_f32().mapv(f64::from);
            assert!(exact.iter().all(|x| x.is_finite()));
            let all =
                if dtype == DType::F16 { backends(&attn, &inputs) } else { default_backends() };
            for (name, backend) in all {
                let label = format!("{name}, {dtype}, keys of {k_size}");
                assert_close(&label, &run(&*backend), &exact, bound);
            }
        }
    }
}

#[test]
fn sequences_have_their_own_lengths_and_are_reset_alone() {
    // Every score is 0, so `out` is the mean of the values held.
    let tokens = |values: [[f32; 3]; 2], lengths: [i32; 2]| {
        let v = Array4::from_shape_fn((2, 2, 3, FEATURES), |(b, _, token, _)| values[b][token]);
        Inputs::<Tensor>::new(Array4::<f32>::zeros((2, 4, 3, FEATURES)), v.clone(), v)
            .query_lengths(lengths.to_vec())
    };
    let nan = f32::NAN;
    for (name, mut stream) in streams(&config().window(2).keep_first(1)) {
        let push = |stream: &mut attnscope::Stream, values, lengths, means: [[f64; 3]; 2]| {
            let output = stream.push(&plain(), &tokens(values, lengths)).unwrap();
            let expected =
                Array4::from_shape_fn((2, 4, 3, FEATURES), |(b, _, token, _)| means[b][token]);
            assert_close(&name, &output.get("out").unwrap(), &expected.into_dyn(), 1e-5);
        };
        push(
            &mut stream,
            [[3.0, 5.0, 7.0], [2.0, nan, nan]],
            [3, 1],
            [[3.0, 4.0, 5.0], [2.0, 0.0, 0.0]],
        );
        push(&mut stream, [[nan; 3], [4.0, 6.0, 10.0]], [0, 3], [[0.0; 3], [3.0, 4.0, 6.0]]);
        stream.reset(1).unwrap();
        push(
            &mut stream,
            [[8.0, 1.0, nan], [9.0, 1.0, nan]],
            [2, 2],
            [[6.0, 4.0, 0.0], [9.0, 5.0, 0.0]],
        );
    }
}

#[test]
fn a_nan_is_forgotten_once_it_is_evicted() {
    let x = Array2::<f32>::zeros((8, FEATURES));
    let v =
        Array2::from_shape_fn((8, FEATURES), |(token, _)| if token == 2 { f32::NAN } else { 1.0 });
    for (name, mut stream) in streams(&CacheConfig::new(DType::F32, 1, FEATURES).window(2)) {
        let output = stream.push(&plain(), &Inputs::new(&x, &x, &v)).unwrap();
        let expected =
            Array2::from_shape_fn(
                (8, FEATURES),
                |(token, _)| if token / 2 == 1 { f64::NAN } else { 1.0 },
            );
        assert_close(&name, &output.get("out").unwrap(), &expected.into_dyn(), 1e-5);
    }
}

#[test]
fn bad_input_is_named_and_leaves_the_cache_as_it_was() {
    use crate::errors::assert_names;
    let (inputs, config) = (SHAPE(30).qkv(), config().window(13).keep_first(3));
    let masked = plain().mask(Mask::causal().window(13).keep_first(3));
    let whole = masked.run(&Reference, &inputs).unwrap().out::<f32>().unwrap().mapv(f64::from);
    for (name, mut stream) in streams(&config) {
        stream.push(&plain(), &chunk(&inputs, 0..20)).unwrap();
        let mut error = |attn: &Attention, inputs: Owned| stream.push(attn, &inputs).unwrap_err();
        assert_names(&error(&plain(), SHAPE(2).dtype(DType::F16).qkv()), "k", "f16");
        assert_names(&error(&plain(), SHAPE(2).batch(3).qkv()), "k", "[3, 2, 2, 16]");
        assert_names(&error(&plain(), SHAPE(2).features(16, 8).qkv()), "v", "[2, 2, 2, 8]");
        assert_names(&error(&plain(), SHAPE(2).qk()), "v", "none");
        assert_names(
            &error(&plain(), SHAPE(2).qkv().key_lengths(vec![1, 1])),
            "key_lengths",
            "i32",
        );
        assert_names(
            &error(&plain(), SHAPE(2).qkv().query_lengths(vec![3, 1])),
            "query_lengths",
            "3",
        );
        assert_names(&error(&masked, SHAPE(2).qkv()), "mask", "13");
        assert_names(&error(&plain().stats(Stats::WEIGHTS), SHAPE(2).qkv()), "stats", "weights");
        assert_names(&stream.reset(2).unwrap_err(), "sequence", "2");
        stream.push(&plain(), &chunk(&inputs, 20..20)).unwrap();

        let output = stream.push(&plain(), &chunk(&inputs, 20..30)).unwrap();
        assert_close(
            &name,
            &output.get("out").unwrap(),
            &whole.slice(s![.., .., 20.., ..]).to_owned().into_dyn(),
            1e-5,
        );
    }
    for (bad, name) in [
        (config.clone().window(0), "window"),
        (config.clone().rope(Rope::new(-1.0)), "rope"),
        (config.clone().rope(Rope::new(10.0).rotated(5)), "rope"),
        (config.rope(Rope::from_frequencies(vec![1.0; 9])), "rope"),
    ] {
        assert_names(&attnscope::Stream::new(&Reference, &bad).unwrap_err(), name, "");
    }
}
