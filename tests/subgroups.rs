//! The kernels that use subgroups, at row lengths that take from one lane to a whole workgroup.
//! CI runs these at subgroup widths of 4, 8 and 16.

use attnscope::{Attention, Expected, Inputs, wgpu};
use attnscope_test_support::backends::{adapter, gpu, gpu_with, kernels};
use attnscope_test_support::inputs::{Shape, WITH_WEIGHTS, weights};
use attnscope_test_support::runs::{assert_accurate, assert_passes};

const LENGTHS: [usize; 12] = [1, 4, 33, 68, 130, 260, 516, 1025, 4096, 8196, 32_768, 40_001];

#[test]
fn subgroups_are_used_where_offered_and_at_the_width_asked_for() {
    let has_subgroups = |features: wgpu::Features| features.contains(wgpu::Features::SUBGROUP);
    assert_eq!(has_subgroups(gpu().device().features()), has_subgroups(adapter().features()));
    if let Ok(bits) = std::env::var("LP_NATIVE_VECTOR_WIDTH") {
        assert!(has_subgroups(gpu().device().features()));
        assert_eq!(gpu().info().subgroup_max_size * 32, bits.parse::<u32>().unwrap());
    }
}

#[test]
fn softmax_is_right_at_every_row_length() {
    for keys in LENGTHS {
        assert_accurate(&Attention::new().stats(WITH_WEIGHTS), &Shape::new(11, keys).scores());
    }
}

#[test]
fn row_entropy_is_right_at_every_row_length() {
    for keys in LENGTHS {
        assert_accurate(&Attention::new(), &Inputs::from_weights(weights(1, &[11, keys], 0.9)));
    }
}

#[test]
fn softmax_is_right_with_no_subgroups() {
    let (attn, bare) = (Attention::new().stats(WITH_WEIGHTS), gpu_with(wgpu::Features::empty()));
    for keys in LENGTHS {
        let inputs = Shape::new(11, keys).scores();
        let expected = Expected::strict(&attn, &inputs).unwrap();
        for (name, gpu) in kernels(&bare, &attn, &inputs) {
            assert_passes(&name, &attn.run(&gpu, &inputs).unwrap(), &expected);
        }
    }
}
