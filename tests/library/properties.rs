//! Random shapes and mixes of options, from a fixed seed.

use crate::support::inputs::{Shape, WITH_WEIGHTS, every_option};
use crate::support::runs::run_everywhere;
use attnscope::ndarray::Axis;
use attnscope::{Attention, DType, Expected, Mask, Stats};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Default::default()
    }
}

prop_compose! {
    pub fn shapes()(
        (queries, keys) in prop_oneof![(1..20usize, 1..20usize), (1..150usize, 1..300usize), (1..4usize, 500..1500usize)],
        batch in 1..3usize,
        kv_heads in 1..3usize,
        group in 1..4usize,
        seed: u64,
    ) -> Shape {
        Shape::new(queries, keys).batch(batch).heads(kv_heads * group, kv_heads).seed(seed)
    }
}

prop_compose! {
    pub fn masks()(
        lookahead in option::of(prop_oneof![Just(0), 0..70usize]),
        window in option::of(1..200usize),
        keep_first in 0..40usize,
        offset in option::weighted(0.3, -50..300i64),
    ) -> Mask {
        let mask = Mask::none().keep_first(keep_first);
        let mask = lookahead.map_or(mask, |keys| mask.lookahead(keys));
        let mask = window.map_or(mask, |keys| mask.window(keys));
        offset.map_or(mask, |offset| mask.query_offset(offset))
    }
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn any_shape_and_mask_matches_the_reference(
        shape in shapes(),
        mask in masks(),
        prefix in 0..200usize,
        from_scores: bool,
        with_every_option: bool,
    ) {
        let main = if from_scores { shape.scores() } else { shape.qkv() };
        let (attn, inputs) = match with_every_option {
            true => (every_option(), shape.with_every_tensor(main)),
            false => (Attention::new().stats(WITH_WEIGHTS), main),
        };
        let attn = attn.mask(mask).prefix(prefix);
        run_everywhere(&attn, &inputs).pass(&Expected::strict(&attn, &inputs).unwrap());
    }

    #[test]
    fn weights_and_sink_sum_to_one_and_bound_the_entropy(shape in shapes(), mask in masks()) {
        for (label, output) in run_everywhere(&every_option().mask(mask), &shape.every_tensor()).0 {
            let weights = output.weights().unwrap().mapv(f64::from);
            let total = weights.sum_axis(Axis(3)) + output.sink_mass().unwrap().mapv(f64::from);
            prop_assert!(total.iter().all(|total| (total - 1.0).abs() < 3e-5), "{label}");
            let most = (shape.keys as f32 + 1.0).ln() + 3e-5;
            prop_assert!(output.entropy().unwrap().iter().all(|h| (0.0..=most).contains(h)), "{label}");
        }
    }
}

proptest! {
    // Few, since each case compiles its own shaders.
    #![proptest_config(config(6))]

    #[test]
    fn any_mix_of_options_matches_the_reference(
        shape in shapes(),
        mask in masks(),
        (head_dim, value_dim) in (1..70usize, 1..70usize),
        dtype in prop::sample::select(&[DType::F32, DType::F16, DType::BF16][..]),
        stats in any::<u32>().prop_map(|bits| Stats::from_bits_truncate(bits) & WITH_WEIGHTS),
        softcap in option::of(1.0..30.0f32),
        dropped: [bool; 7],
    ) {
        let mut inputs = shape.features(head_dim, value_dim).dtype(dtype).every_tensor();
        let names = ["mask", "bias", "temperature", "sink", "alibi", "key_lengths", "query_lengths"];
        for (name, dropped) in names.into_iter().zip(dropped) {
            inputs.field_mut(name).unwrap().take_if(|_| dropped);
        }
        let attn = Attention::new().mask(mask).stats(stats);
        let attn = softcap.map_or(attn.clone(), |cap| attn.softcap(cap));
        run_everywhere(&attn, &inputs).pass(&Expected::strict(&attn, &inputs).unwrap());
    }
}
