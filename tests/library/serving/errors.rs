//! Bad tables, starts, scales and sizes get the same error everywhere, which names the tensor.

use crate::errors::{assert_names, error_everywhere};
use crate::support::Owned;
use crate::support::inputs::{Shape, normal, plain};
use attnscope::ndarray::{Array2, arr0, array};
use attnscope::{DType, Inputs, Stats};

/// Two sequences in a pool of three pages of four.
fn pool() -> Owned {
    Inputs::new(normal(0, &[2, 2, 1, 8]), normal(1, &[3, 1, 4, 8]), normal(2, &[3, 1, 4, 8]))
        .page_table(array![[0, 1], [2, -1]])
        .key_lengths(vec![8, 4])
}

/// Two sequences along six tokens.
fn packed() -> Owned {
    Inputs::new(normal(0, &[2, 6, 8]), normal(1, &[1, 6, 8]), normal(2, &[1, 6, 8]))
        .query_starts(vec![0, 2, 6])
}

fn without(name: &str, mut inputs: Owned) -> Owned {
    inputs.field_mut(name).unwrap().take();
    inputs
}

#[track_caller]
fn assert_each_is_named<const N: usize>(cases: [(Owned, &str, &str); N]) {
    for (inputs, name, found) in cases {
        assert_names(&error_everywhere(&plain(), &inputs), name, found);
    }
}

#[test]
fn a_bad_page_table_is_named() {
    assert_each_is_named([
        (pool().key_lengths(vec![8, 5]), "page_table", "-1 at [1, 1]"),
        (pool().page_table(array![[0, 3], [2, 0]]), "page_table", "3 at [0, 1]"),
        (pool().page_table(array![[0, 1]]), "page_table", "[1, 2]"),
        (pool().page_table(Array2::<f32>::zeros((2, 2))), "page_table", "f32"),
        (pool().key_lengths(vec![9, 4]), "key_lengths", "9"),
        (without("key_lengths", pool()), "key_lengths", "none"),
        (pool().d_out(normal(3, &[2, 2, 1, 8])), "page_table", "i32"),
        (packed().page_table(array![[0], [0]]).key_lengths(vec![1, 1]), "k", "[1, 6, 8]"),
    ]);
}

#[test]
fn bad_starts_are_named() {
    assert_each_is_named([
        (packed().query_starts(vec![1, 2, 6]), "query_starts", "1 at [0]"),
        (packed().query_starts(vec![0, 3, 2]), "query_starts", "2 at [2]"),
        (packed().query_starts(vec![0, 3, 7]), "query_starts", "7 at [2]"),
        (packed().query_starts(Vec::<i32>::new()), "query_starts", "[0]"),
        (packed().key_starts(vec![0, -1, 6]), "key_starts", "-1 at [1]"),
        (packed().key_starts(vec![0, 6]), "key_starts", "[2]"),
        (without("query_starts", packed().key_starts(vec![0, 6])), "key_starts", "[2]"),
        (packed().query_lengths(vec![3, 1]), "query_lengths", "3 at [0]"),
        (packed().key_lengths(vec![2, 5]), "key_lengths", "5 at [1]"),
        (packed().mask(vec![true; 6]), "mask", "bool"),
        (packed().bias(vec![0f32; 6]), "bias", "f32"),
        (Shape::new(6, 6).qkv().query_starts(vec![0, 6]), "q", "[1, 1, 6, 16]"),
    ]);
    assert_names(&error_everywhere(&plain().stats(Stats::WEIGHTS), &packed()), "stats", "weights");
    assert_names(&error_everywhere(&plain().most_keys(3), &packed()), "most_keys", "3");
}

#[test]
fn bad_types_scales_and_head_sizes_are_named() {
    let floats = || Shape::new(2, 3).features(64, 64).qkv();
    let with_keys_in = |dtype| {
        let mut inputs = floats();
        inputs.k = inputs.k.map(|k| k.cast(dtype));
        inputs
    };
    let scaled = || with_keys_in(DType::I8).k_scale(arr0(1f32));
    assert_each_is_named([
        (with_keys_in(DType::I8), "k_scale", "none"),
        (with_keys_in(DType::I32), "k", "i32"),
        (floats().v_scale(arr0(1f32)), "v_scale", "f32"),
        (scaled().k_scale(vec![1f32; 64]), "k_scale", "[64]"),
        (scaled().k_scale(arr0(1)), "k_scale", "i32"),
        (scaled().d_out(normal(3, &[1, 1, 2, 64])), "k_scale", "f32"),
        (Shape::new(2, 3).dtype(DType::FP8).qkv(), "q", "fp8"),
        (Shape::new(2, 3).features(1025, 8).qkv(), "q", "1025"),
        (Shape::new(2, 3).features(8, 1025).qkv(), "v", "1025"),
    ]);
}
