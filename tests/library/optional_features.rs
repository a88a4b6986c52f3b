//! Each optional feature changes the shaders and keeps the results.

use crate::device::{prepare, upload};
use crate::support::backends::gpu_with;
use crate::support::inputs::{Shape, every_option};
use crate::support::runs::assert_passes;
use attnscope::{DType, Expected, wgpu::Features};

#[test]
fn each_optional_feature_is_used_and_keeps_the_results() {
    let shape = Shape::new(5, 68).heads(2, 1);
    for (feature, word, kernel, inputs) in [
        (Features::SUBGROUP, "subgroupShuffleXor", "softmax", shape.scores()),
        (Features::SHADER_F16, "vec4h", "prefill", shape.dtype(DType::F16).qkv()),
        (Features::SHADER_INT64, "u64", "rows", shape.qkv()),
    ] {
        let gpu = gpu_with(feature).with_kernel(kernel.parse().unwrap());
        let (plan, outputs, bound) = prepare(&gpu, &every_option(), &upload(&gpu, &inputs));
        gpu.submit(&bound).unwrap();
        let expected = Expected::strict(&every_option(), &inputs).unwrap();
        assert_passes(word, &plan.read(&outputs).unwrap(), &expected);

        let helps = feature != Features::SHADER_INT64 || gpu.is_software();
        let is_used = plan.wgsl().iter().any(|(_, text)| text.contains(word));
        assert_eq!(is_used, helps && gpu.device().features().contains(feature), "{word}");
    }
}
