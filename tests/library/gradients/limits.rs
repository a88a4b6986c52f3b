//! Gradients within a device's limits, and what they cost in memory.

use super::both_operations;
use crate::binding_limit::{assert_splits, limited_gpu};
use crate::device::{engine_gpu, prepare};
use crate::support::backends::{gpu, kernels};
use crate::support::gradients::{with_gradients, with_gradients_times};
use crate::support::inputs::{FEATURES, Shape, every_option, normal, plain};
use crate::support::runs::assert_passes;
use attnscope::{DType, Error, Expected, Inputs, Layout, Mask};

#[test]
fn head_size_512_with_every_option_fits_the_default_limits() {
    let inputs = with_gradients(Shape::new(9, 41).heads(2, 1).features(512, 512).every_tensor());
    let expected = Expected::strict(&every_option(), &inputs).unwrap();
    for (name, gpu) in kernels(engine_gpu(), &every_option(), &inputs) {
        assert_passes(&name, &every_option().run(&gpu, &inputs).unwrap(), &expected);
    }
}

/// One temperature for all, so that every part adds to its gradient, as they do to the sink's.
#[test]
fn tensors_past_the_binding_limit_split_over_sequences_and_heads() {
    for shape in [
        Shape::new(30, 41).batch(37).heads(2, 1),
        Shape::new(50, 201).heads(42, 14),
        Shape::new(280, 21).heads(14, 2),
    ] {
        let inputs = with_gradients(shape.every_tensor());
        assert_splits(&every_option(), &inputs);
        assert_splits(&every_option(), &inputs.temperature(normal(1, &[]).mapv(f32::exp)));
    }
}

#[test]
fn tensors_past_the_binding_limit_split_over_queries_and_keys() {
    let attn = every_option().mask(Mask::none().lookahead(1500).window(2500).keep_first(4));
    for shape in [
        Shape::new(2000, 21).batch(2),
        Shape::new(3, 3501).batch(2).heads(2, 1),
        Shape::new(1100, 1101),
    ] {
        assert_splits(&attn, &with_gradients_times(shape.every_tensor(), 256.0));
    }
}

#[test]
fn scores_past_the_binding_limit_split_over_rows_but_not_within_one() {
    let attn = every_option().mask(Mask::causal());
    let [_, many_rows] = both_operations(Shape::new(300, 101));
    assert_splits(&attn, &many_rows);

    let long_rows = with_gradients(Shape::new(2, 40_001).scores());
    let error = attn.run(limited_gpu(), &long_rows).unwrap_err();
    let limit = matches!(error, Error::Limit { limit: "max_storage_buffer_binding_size", .. });
    assert!(limit && error.to_string().contains("`scores`"), "{error}");
}

/// The scores of 32,768 tokens in 8 heads would take 32 GiB.
#[test]
fn extra_device_memory_is_linear_in_the_length() {
    const BYTES_A_ROW: usize = 4 * (FEATURES + 11);
    // The first scratch buffer, and room for the tables.
    let fixed_bytes: usize = if gpu().is_software() { 25 << 20 } else { 65 << 20 };
    let attn = plain().mask(Mask::causal());
    let zeros = |shape: &[usize]| gpu().zeros(Layout::new(DType::F32, shape)).unwrap();
    for (queries, keys) in [(1024, 1024), (32_768, 32_768), (1, 32_768), (32_768, 1)] {
        let [q, kv] = [queries, keys].map(|tokens| zeros(&[1, 8, tokens, FEATURES]));
        let (qkv, per_row) = (Inputs::new(&q, &kv, &kv), zeros(&[1, 8, queries]));
        let inputs = qkv.clone().d_out(&q).d_entropy(&per_row).d_lse(&per_row);
        for kernel in gpu().kernels_for(&attn, &inputs).unwrap() {
            let gpu = gpu().with_kernel(kernel);
            let (_, results, _) = prepare(&gpu, &attn.clone().save_for_backward(), &qkv);
            let saved = results.saved.unwrap();
            let label = format!("{kernel:?}, {queries} queries, {keys} keys");
            assert!(saved.layout().bytes() as usize <= 2 * 8 * queries * BYTES_A_ROW, "{label}");
            let (.., bound) = prepare(&gpu, &attn, &inputs.clone().saved(saved));
            let extra = bound.extra_bytes() as usize;
            assert!(extra <= fixed_bytes + 8 * queries * BYTES_A_ROW, "{label}: {extra} bytes");
        }
    }
}
