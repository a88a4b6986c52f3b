//! Tensors past the device's binding limit are split. A tiny limit stands in for huge tensors.

use crate::support::backends::{borrowed_gpu, kernels};
use crate::support::inputs::{FEATURES, Shape, every_option, normal, weights};
use crate::support::runs::assert_passes;
use attnscope::{Attention, Expected, Gpu, Inputs, Mask, Tensor, wgpu};
use std::sync::LazyLock;

/// 1,024 tokens of one f32 head.
const LIMIT: u64 = 64 << 10;

pub fn limited_gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| {
        borrowed_gpu(wgpu::Limits { max_storage_buffer_binding_size: LIMIT, ..Default::default() })
    });
    &GPU
}

#[track_caller]
pub fn assert_splits(attn: &Attention, inputs: &Inputs<Tensor<'_>>) {
    assert!(inputs.iter().any(|(_, tensor)| tensor.layout().bytes() > LIMIT), "nothing to split");
    let expected = Expected::strict(attn, inputs).unwrap();
    for (name, gpu) in kernels(limited_gpu(), attn, inputs) {
        let output = attn.run(&gpu, inputs).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_passes(&name, &output, &expected);
    }
}

#[test]
fn over_sequences() {
    assert_splits(&every_option(), &Shape::new(30, 41).batch(37).heads(2, 1).every_tensor());
}

#[test]
fn over_heads_and_within_a_group() {
    assert_splits(&every_option(), &Shape::new(50, 201).heads(42, 14).every_tensor());
    assert_splits(&every_option(), &Shape::new(300, 21).heads(14, 2).every_tensor());
}

#[test]
fn over_queries() {
    let attn = every_option().mask(Mask::none().lookahead(1500).window(900));
    assert_splits(&attn, &Shape::new(2500, 21).batch(2).every_tensor());
}

#[test]
fn over_keys() {
    let attn = every_option().mask(Mask::causal().window(2500).keep_first(4)).prefix(1500);
    assert_splits(&attn, &Shape::new(3, 3500).batch(2).heads(2, 1).every_tensor());
}

#[test]
fn over_queries_and_keys_stored_tokens_before_heads() {
    let mut inputs = Shape::new(600, 700).heads(2, 2).every_tensor();
    [inputs.q, inputs.k, inputs.v] = [(1, 600), (2, 700), (3, 700)].map(|(seed, tokens)| {
        Tensor::from(normal(seed, &[1, tokens, 2, FEATURES])).permute(&[0, 2, 1, 3]).ok()
    });
    assert_splits(&every_option(), &inputs);
}

#[test]
fn softmax_and_row_entropy_over_rows_and_within_one() {
    for (rows, keys) in [(300, 101), (2, 40_001)] {
        let shape = Shape::new(rows, keys);
        assert_splits(
            &every_option().mask(Mask::causal()),
            &shape.with_every_tensor(shape.scores()),
        );
        assert_splits(&Attention::new(), &Inputs::from_weights(weights(1, &[rows, keys], 0.9)));
    }
}
