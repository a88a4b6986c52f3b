//! The statistics of a second pass: per key and per head.

use crate::device::{engine_gpu, prepare, submit, upload};
use crate::support::backends::{borrowed_gpu, kernels};
use crate::support::inputs::{FEATURES, Shape, every_option, normal};
use crate::support::runs::{assert_accurate, assert_passes, run_everywhere};
use attnscope::ndarray::{Array2, Array4, s};
use attnscope::{Attention, DType, Expected, Inputs, Mask, Stats, wgpu};

fn all() -> Attention {
    Attention::new().stats(Stats::all())
}

#[test]
fn equal_keys_under_a_causal_mask_give_harmonic_sums() {
    let n = 70;
    let (x, causal) = (Array2::<f32>::zeros((n, FEATURES)), all().mask(Mask::causal()));
    let ln_factorial: f64 = (1..=n).map(|i| (i as f64).ln()).sum();
    let harmonic = |from: usize| (from + 1..=n).map(|i| 1.0 / i as f64).sum::<f64>();
    let n64 = n as f64;
    for inputs in [Inputs::new(&x, &x, &x), Inputs::from_scores(Array2::<f32>::zeros((n, n)))] {
        run_everywhere(&causal, &inputs)
            .each_is("key_mass", |at| harmonic(at[0]))
            .each_is("visible_queries", |at| (n - at[0]) as f64)
            .each_is("visible_keys", |at| at[0] as f64 + 1.0)
            .each_is("width_by_position", |at| at[1] as f64 + 1.0)
            .are(
                "head_summary",
                &[
                    n64,
                    ln_factorial / n64,
                    0.0,
                    1.0,
                    (n64 + 1.0) / 2.0,
                    0.0,
                    0.0,
                    harmonic(0) / n64,
                ],
            );
    }
}

#[test]
fn every_option_matches_the_reference() {
    let attn = every_option().stats(Stats::all());
    for (queries, keys) in [(131, 203), (2, 2100), (4200, 9), (0, 5), (5, 0)] {
        let shape = Shape::new(queries, keys).batch(2).heads(4, 2);
        assert_accurate(&attn, &shape.every_tensor());
        assert_accurate(&attn, &shape.with_every_tensor(shape.scores()));
    }
}

#[test]
fn position_rules_skip_no_query_that_sees_a_key() {
    let masks = [
        Mask::causal().window(5),
        Mask::causal().window(40).keep_first(33),
        Mask::none().lookahead(31).query_offset(-50),
        Mask::none().window(2).query_offset(90),
    ];
    for mask in masks {
        assert_accurate(&all().mask(mask), &Shape::new(150, 170).qkv());
    }
}

/// A head too large to hold takes the loop that hardware gets.
#[test]
fn odd_f16_heads_need_no_v_and_no_other_statistic() {
    let inputs = Shape::new(70, 45).heads(2, 1).features(67, 1).dtype(DType::F16).qk();
    assert_accurate(&Attention::new().stats(Stats::KEY_MASS), &inputs);
}

/// Dot products of 100,000 round by 0.01, so the two passes must round them alike.
#[test]
fn each_row_adds_one_however_large_its_logits() {
    let [q, k, v] = [1, 2, 3].map(|seed| normal(seed, &[60, FEATURES]) * 300.0);
    run_everywhere(&all(), &Inputs::new(q, k, v)).give("key_mass", |mass| mass.sum(), 60.0, 1e-4);
}

#[test]
fn a_nan_row_spoils_the_keys_that_it_sees_and_its_own_head() {
    let (mut q, k) =
        (Array4::<f32>::zeros((1, 2, 4, FEATURES)), Array4::<f32>::zeros((1, 2, 4, FEATURES)));
    q.slice_mut(s![0, 1, 1, ..]).fill(f32::NAN);
    let (attn, inputs) = (all().mask(Mask::causal()), Inputs::new(&q, &k, &k));
    let runs = run_everywhere(&attn, &inputs);
    let (nan, tail) = (f64::NAN, 1.0 / 3.0 + 0.25);
    runs.are("key_mass", &[1.5 + tail, 0.5 + tail, tail, 0.25, nan, nan, tail, 0.25]);
    for (label, output) in &runs.0 {
        let heads = output.head_summaries().unwrap();
        assert!(
            heads[0].mean_entropy > 0.0 && heads[1].max_logit.is_nan() && heads[1].queries == 4,
            "{label}"
        );
    }
}

#[test]
fn tensors_past_the_binding_limit_are_summed_in_parts() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 64 << 10, ..Default::default() };
    let (gpu, attn) =
        (borrowed_gpu(limits), Attention::new().mask(Mask::causal()).stats(Stats::all().per_key()));
    let inputs = Shape::new(1300, 1500).heads(2, 1).qk();
    let expected = Expected::strict(&attn, &inputs).unwrap();
    assert_passes("split", &attn.run(&gpu, &inputs).unwrap(), &expected);
}

#[test]
fn running_again_at_the_default_limits_does_not_add_to_the_last_run() {
    let (attn, host) = (
        every_option().stats(Stats::all()),
        Shape::new(40, 50).batch(2).heads(4, 2).every_tensor(),
    );
    let expected = Expected::strict(&attn, &host).unwrap();
    let (name, gpu) = kernels(engine_gpu(), &attn, &host).remove(0);
    let (plan, outputs, bound) = prepare(&gpu, &attn, &upload(&gpu, &host));
    submit(&gpu, |encoder| (0..2).for_each(|_| bound.record(encoder)));

    let output = plan.read(&outputs).unwrap();
    assert_passes(&name, &output, &expected);
    assert_eq!(plan.read_head_summaries(&outputs).unwrap(), output.head_summaries().unwrap());
    let column = gpu.download(&plan.statistic(&outputs, Stats::VISIBLE_QUERIES).unwrap()).unwrap();
    assert_eq!(column.to_f32(), output.visible_queries().unwrap());
}

#[test]
fn a_gradient_that_is_not_finite_leaves_the_key_mass_alone() {
    let inputs = Inputs::from_scores(vec![0.0f32; 2]).d_lse(vec![f32::NAN]);
    run_everywhere(&Attention::new().stats(Stats::KEY_MASS), &inputs).all_are("key_mass", 0.5);
}

/// There f32 cannot hold the distances, so only the sum is known: each query gives out 1.
#[test]
fn far_alibi_distances_round_alike_in_both_passes() {
    let mask = Mask::none().query_offset(1_000_000_000).window(999_999_997);
    let inputs = Shape::new(30, 300).qk().alibi(vec![0.5f32]);
    let runs = run_everywhere(&Attention::new().mask(mask).stats(Stats::KEY_MASS), &inputs);
    runs.give("key_mass", |masses| masses.sum(), 30.0, 1e-3);
}
