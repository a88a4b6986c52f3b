//! What a call costs beyond its tensors: compiled pipelines and device memory.

use crate::device::prepare;
use crate::support::backends::{borrowed_gpu, gpu, kernels, scratch_cap};
use crate::support::inputs::{FEATURES, Shape, plain};
use attnscope::{DType, Inputs, Layout, Mask, wgpu};

#[test]
fn a_new_length_offset_or_temperature_compiles_nothing() {
    // Its own device, so that no other test adds to the count.
    let gpu = borrowed_gpu(wgpu::Limits::default());
    let attn = |offset, temperature| {
        plain().mask(Mask::causal().query_offset(offset)).temperature(temperature)
    };
    let first = Shape::new(40, 40).heads(4, 2).qkv();
    for (name, gpu) in kernels(&gpu, &attn(0, 0.5), &first) {
        attn(0, 0.5).run(&gpu, &first).unwrap();
        if ["Kernel(decode)", "Kernel(rows)"].contains(&name.as_str()) {
            // A lone query has a lower tile.
            attn(0, 0.5).run(&gpu, &Shape::new(1, 7).heads(4, 2).qkv()).unwrap();
        }
        let compiled = gpu.pipelines_compiled();
        assert!(compiled > 0, "{name}");
        for (queries, keys, offset, temperature) in [
            (40, 40, -7, 1.0),
            (41, 97, 3, 2.0),
            (300, 300, 0, 0.1),
            (1, 41, 40, 1.0),
            (1, 9000, 8999, 3.0),
        ] {
            attn(offset, temperature)
                .run(&gpu, &Shape::new(queries, keys).heads(4, 2).qkv())
                .unwrap();
            assert_eq!(
                gpu.pipelines_compiled(),
                compiled,
                "{name}, {queries} queries, {keys} keys"
            );
        }
    }
}

/// The scores of 32,768 tokens in 8 heads would take 32 GiB.
#[test]
fn extra_device_memory_stays_under_the_cap_at_any_length() {
    let attn = plain().mask(Mask::causal());
    for (queries, keys) in [(1024, 1024), (32_768, 32_768), (1, 32_768)] {
        let zeros =
            |tokens| gpu().zeros(Layout::new(DType::F32, &[1, 8, tokens, FEATURES])).unwrap();
        let inputs = Inputs::new(zeros(queries), zeros(keys), zeros(keys));
        for kernel in gpu().kernels_for(&attn, &inputs).unwrap() {
            let (.., bound) = prepare(&gpu().with_kernel(kernel), &attn, &inputs);
            let extra = bound.extra_bytes();
            assert!(
                extra <= scratch_cap(),
                "{kernel:?}, {queries} queries, {keys} keys: {extra} bytes"
            );
        }
    }
}

#[test]
fn key_mass_adds_eight_bytes_a_row_to_the_cap() {
    let zeros = gpu().zeros(Layout::new(DType::F32, &[1, 8, 32_768, FEATURES])).unwrap();
    let attn = plain().stats(attnscope::Stats::KEY_MASS);
    let (.., bound) = prepare(gpu(), &attn, &Inputs::new(&zeros, &zeros, &zeros));
    assert!(bound.extra_bytes() <= scratch_cap() + 8 * 8 * 32_768, "{}", bound.extra_bytes());
}
