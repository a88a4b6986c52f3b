//! The backward pass. Its shaders are slow to compile, so most tests here use one of two calls:
//! `plain` on `qkv`, or `every_option` on `every_tensor`, each with every incoming gradient.

mod by_hand;
mod device_route;
mod errors;
mod finite_differences;
mod kernels;
mod limits;
mod not_finite;

use crate::support::Owned;
use crate::support::gradients::with_gradients;
use crate::support::inputs::{Shape, WITH_WEIGHTS};
use attnscope::ndarray::ArrayD;
use attnscope::{Attention, Tensor};

/// Attention and the softmax, each with every optional tensor and incoming gradient.
fn both_operations(shape: Shape) -> [Owned; 2] {
    [shape.qkv(), shape.scores()].map(|main| with_gradients(shape.with_every_tensor(main)))
}

/// Options that change nothing, with the statistics of `every_option`.
fn neutral_options() -> Attention {
    Attention::new().stats(WITH_WEIGHTS)
}

/// `main` with all seven optional tensors, at values that change nothing. A test sets those that
/// it is about, and shares its shaders with the others.
fn with_neutral_tensors(shape: Shape, main: Owned) -> Owned {
    let Shape { batch, heads, queries, keys, .. } = shape;
    let filled = |shape: &[usize], value: f32| ArrayD::from_elem(shape, value);
    main.mask(ArrayD::from_elem(&[batch, 1, queries, keys][..], true))
        .bias(filled(&[heads, queries, keys], 0.0))
        .temperature(filled(&[batch, heads, queries], 1.0))
        .sink(filled(&[heads], f32::NEG_INFINITY))
        .alibi(filled(&[heads], 0.0))
        .key_lengths(vec![keys as i32; batch])
        .query_lengths(vec![queries as i32; batch])
}

/// Changes the values of the tensor `name`, if there is one.
fn edit(inputs: &mut Owned, name: &str, change: impl FnOnce(&mut ArrayD<f32>)) {
    if let Some(tensor) = inputs.field_mut(name).unwrap() {
        let mut values = tensor.to_f32();
        change(&mut values);
        *tensor = Tensor::from(values).cast(tensor.dtype());
    }
}
