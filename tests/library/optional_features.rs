//! Each optional feature changes the shaders and keeps the results. The shaders are left in
//! `target/tmp/wgsl`, where CI has naga translate them for Metal and DirectX.

use crate::device::{prepare, upload};
use crate::support::backends::{gpu, gpu_with};
use crate::support::inputs::{Shape, every_option};
use crate::support::runs::assert_passes;
use attnscope::{Attention, DType, Expected, Plan, Stats, Tensor, wgpu::Features};
use std::{fs, path::Path};

#[test]
fn each_optional_feature_is_used_and_keeps_the_results() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wgsl");
    fs::create_dir_all(&folder).unwrap();
    let shape = Shape::new(5, 68).heads(2, 1);
    for (feature, word, kernel, inputs) in [
        (Features::SUBGROUP, "subgroupShuffleXor", "softmax", shape.scores()),
        (Features::SHADER_F16, "vec4h", "prefill", shape.dtype(DType::F16).qkv()),
        (Features::SHADER_INT64, "u64", "row", shape.qkv()),
    ] {
        let gpu = gpu_with(feature).with_kernel(kernel.parse().unwrap());
        let (plan, outputs, bound) = prepare(&gpu, &every_option(), &upload(&gpu, &inputs));
        gpu.submit(&bound).unwrap();
        let expected = Expected::strict(&every_option(), &inputs).unwrap();
        assert_passes(word, &plan.read(&outputs).unwrap(), &expected);

        let helps = feature != Features::SHADER_INT64 || gpu.is_software();
        let is_used = plan.wgsl().iter().any(|(_, text)| text.contains(word));
        assert_eq!(is_used, helps && gpu.device().features().contains(feature), "{word}");
        for (index, (name, text)) in plan.wgsl().into_iter().enumerate() {
            fs::write(folder.join(format!("{word}-{index}-{name}.wgsl")), text).unwrap();
        }
    }
}

/// Metal gets the same text as lavapipe's 8 x 8 kernels, at other tile sizes.
#[test]
fn the_8_x_8_matrix_kernels_are_left_for_translation() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wgsl");
    fs::create_dir_all(&folder).unwrap();
    let mut inputs = Shape::new(70, 200).dtype(DType::BF16).qkv().map(Tensor::layout);
    inputs.d_out = inputs.q.clone();
    let attn = Attention::new().stats(Stats::all().per_row() | Stats::KEY_MASS);
    let kernel = "matrix-8".parse().unwrap();
    let plan = gpu().with_kernel(kernel).plan(&attn, &inputs);
    assert_eq!(plan.is_ok(), gpu().kernels().contains(&kernel), "{:?}", plan.err());
    for (index, (name, text)) in plan.iter().flat_map(Plan::wgsl).enumerate() {
        fs::write(folder.join(format!("matrices-{index}-{name}.wgsl")), text).unwrap();
    }
}
