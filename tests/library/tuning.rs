//! The paths that exist for speed alone give the same results as the others.

use crate::support::backends::{gpu, gpu_with, kernels};
use crate::support::inputs::{Shape, plain};
use crate::support::runs::{assert_accurate, assert_passes};
use attnscope::ndarray::Array2;
use attnscope::{Attention, DType, Error, Expected, Inputs, Kernel, Stats, Tensor, wgpu};

#[test]
fn tiles_that_a_mask_hides_are_skipped_and_no_others() {
    // Blocks of 64 keys are hidden whole, but for one key that one query sees.
    let mut mask = Array2::from_shape_fn((70, 400), |(_, key)| key / 64 % 2 == 1);
    mask[[69, 191]] = true;
    for dtype in [DType::F32, DType::F16] {
        assert_accurate(&plain(), &Shape::new(70, 400).dtype(dtype).qkv().mask(mask.clone()));
    }
}

#[test]
fn other_tile_sizes_are_right_or_refused() {
    let inputs = Shape::new(37, 150).heads(4, 2).qkv();
    let expected = Expected::strict(&plain(), &inputs).unwrap();
    let run = |name: &str| plain().run(&gpu().with_kernel(name.parse().unwrap()), &inputs);
    for name in ["prefill/16", "decode/1", "decode/8"] {
        assert_passes(name, &run(name).unwrap(), &expected);
    }
    for name in ["prefill/0", "prefill/48", "decode/3", "rows/99"] {
        assert!(matches!(run(name), Err(Error::Argument { name: "kernel", .. })), "{name}");
    }
    assert!("prefill/tall".parse::<Kernel>().is_err());
}

#[test]
fn decode_computes_no_spare_rows_for_a_lone_query() {
    let gpu = gpu().with_kernel("decode".parse().unwrap());
    for (queries, heads, rows) in [(1, 2, 1), (1, 4, 2), (1, 8, 4), (2, 2, 4), (9, 2, 4)] {
        let inputs = Shape::new(queries, 150).heads(heads, 2).qkv();
        let text = &gpu.plan(&plain(), &inputs.map(Tensor::layout)).unwrap().wgsl()[0].1;
        assert!(text.contains(&format!("const TILE_ROWS = {rows}u;")), "{queries} by {heads}");
        let expected = Expected::strict(&plain(), &inputs).unwrap();
        assert_passes("decode", &plain().run(&gpu, &inputs).unwrap(), &expected);
    }
}

/// Hardware reads f16 so. A software driver would read pairs of words, were it given `SHADER_INT64`.
#[test]
fn native_f16_reads_are_right() {
    let (gpu, inputs) =
        (gpu_with(wgpu::Features::SHADER_F16), Shape::new(37, 150).dtype(DType::F16).qkv());
    let expected = Expected::strict(&plain(), &inputs).unwrap();
    for (name, gpu) in kernels(&gpu, &plain(), &inputs) {
        let text = &gpu.plan(&plain(), &inputs.map(Tensor::layout)).unwrap().wgsl()[0].1;
        assert_eq!(
            text.contains("array<vec4h>"),
            gpu.device().features().contains(wgpu::Features::SHADER_F16)
        );
        assert_passes(&name, &plain().run(&gpu, &inputs).unwrap(), &expected);
    }
}

#[test]
fn a_softmax_of_a_new_length_compiles_nothing() {
    let (gpu, attn) = (gpu_with(wgpu::Features::empty()), Attention::new().stats(Stats::ENTROPY));
    let gpu = gpu.with_kernel("softmax".parse().unwrap());
    let compiled_after = |keys| {
        gpu.plan(&attn, &Shape::new(2, keys).scores().map(Tensor::layout)).unwrap();
        gpu.pipelines_compiled()
    };
    let first = compiled_after(7);
    assert_eq!([8, 9000, 9001].map(compiled_after), [first; 3]);
}

/// One key takes nearly all of a tile's weight, and the rest are each below f16's range.
#[test]
fn weights_too_small_for_f16_still_count() {
    let keys = 4000;
    let k = Array2::from_shape_fn((keys, 16), |(key, f)| f32::from(key == 0 && f == 0) * 72.0);
    let v = Array2::from_shape_fn((keys, 16), |(key, _)| if key == 0 { 0.0 } else { 10_000.0 });
    let [q, k, v] = [Array2::ones((40, 16)), k, v].map(|x| Tensor::from(x).cast(DType::F16));
    let rest = (keys - 1) as f64 * (-18f64).exp();
    crate::support::runs::run_everywhere(&plain(), &Inputs::new(q, k, v))
        .all_are("out", 10_000.0 * rest / (1.0 + rest));
}
