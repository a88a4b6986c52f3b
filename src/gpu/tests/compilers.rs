//! Plants in shaders what a compiler or driver is free to do, which must change no result.

use super::trials::{FAULT, inputs, posing, run_and_check, with_matrices};
use crate::{Attention, DType, Gpu, Inputs, Stats, Tensor};
use ndarray::{Array1, Array2, s};

/// As fast math may: every test of a computed value finds it finite.
const FOLDS_TESTS: [&str; 2] =
    ["return bitcast<vec4u>(x) & vec4u(0x7fffffffu);", "return vec4u(0u);"];

fn has_text(gpu: &Gpu, inputs: &Inputs<Tensor<'_>>, text: &str) -> bool {
    let plan = gpu.plan(&Attention::new(), &inputs.map(Tensor::layout)).unwrap();
    plan.wgsl().iter().any(|(_, wgsl)| wgsl.contains(text))
}

/// NaN and infinities in two masked keys, and in the padded queries.
fn with_rubbish_hidden(dtype: DType) -> Inputs<Tensor<'static>> {
    let mut inputs = inputs(DType::F32, true);
    let fill = |tensor: &mut Option<Tensor<'static>>, tokens: &[usize]| {
        let mut array = tensor.as_ref().unwrap().as_array::<f32>().unwrap().to_owned();
        for (&token, rubbish) in tokens.iter().zip([f32::NAN, f32::NEG_INFINITY]) {
            array.slice_mut(s![.., token, ..]).fill(rubbish);
        }
        *tensor = Some(Tensor::from(array).cast(dtype));
    };
    fill(&mut inputs.q, &[68, 69]);
    fill(&mut inputs.d_out, &[68, 69]);
    fill(&mut inputs.k, &[5, 70]);
    fill(&mut inputs.v, &[5, 70]);
    inputs.mask = Some(Array1::from_shape_fn(90, |key| key != 5 && key != 70).into());
    inputs.query_lengths = Some(Array1::from_elem(1, 68).into());
    inputs
}

#[test]
fn what_padding_holds_stays_out_when_tests_of_computed_values_are_folded() {
    FAULT.set(Some(FOLDS_TESTS));
    let gpu = posing(|hardware| hardware.is_software = false);
    let mut inputs = with_rubbish_hidden(DType::F32);
    for kernel in ["prefill", "rows", "decode"] {
        let gpu = gpu.with_kernel(kernel.parse().unwrap());
        inputs.d_out.take_if(|_| kernel == "decode");
        assert!(has_text(&gpu, &inputs, FOLDS_TESTS[0]));
        run_and_check(&gpu, Stats::empty(), &inputs);
    }
    let Some(gpu) = with_matrices() else { return };
    let output = run_and_check(&gpu, Stats::empty(), &with_rubbish_hidden(DType::F16));
    assert!(output.kernel().starts_with("matrix-"), "{:?}", output.passed_over());
}

#[test]
fn subgroups_may_be_part_full_or_hold_any_threads() {
    let half_full = ["in_subgroup, subgroup_size);", "in_subgroup, 2u * subgroup_size);"];
    let out_of_line =
        ["open_subgroups(local_index,", "open_subgroups((local_index + 3u) % THREADS,"];
    let as_they_are = ["open_subgroups("; 2];
    let scores = Array2::from_shape_fn((5, 3000), |(row, key)| ((row + key * key) as f32).sin());
    for (numbered, fault) in
        [(true, half_full), (false, half_full), (false, out_of_line), (false, as_they_are)]
    {
        FAULT.set(Some(fault));
        let gpu = posing(|hardware| {
            (hardware.is_software, hardware.numbers_subgroups) = (false, numbered)
        });
        for keys in [100, 3000] {
            let inputs = Inputs::from_scores(scores.slice(s![.., ..keys]).to_owned());
            let has_subgroups = gpu.device().features().contains(wgpu::Features::SUBGROUP);
            assert!(has_text(&gpu, &inputs, fault[0]) || !has_subgroups);
            let output = run_and_check(&gpu, Stats::ARGMAX, &inputs);
            assert_eq!(output.passed_over(), []);
        }
    }
}

#[test]
fn matrices_are_passed_over_unless_subgroups_are_full() {
    FAULT.set(Some(["(subgroups, subgroup_size);", "(subgroups, 2u * subgroup_size);"]));
    let Some(gpu) = with_matrices() else { return };
    let output = run_and_check(&gpu, Stats::empty(), &inputs(DType::F16, false));
    assert_eq!((output.kernel(), output.passed_over().len()), ("prefill", 1));
}
