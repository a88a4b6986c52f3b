//! Plants faults in shaders, and runs the matrix kernels as other devices would get them.

use crate::gpu::device::Trials;
use crate::gpu::hardware::{Hardware, MatrixType};
use crate::{Attention, DType, Error, Expected, Gpu, Inputs, Mask, Output, Stats, Tensor};
use ndarray::Array3;
use std::cell::Cell;
use std::io::Write;
use wgpu::Features;

thread_local! {
    /// What to replace in the shaders that this thread compiles.
    pub static FAULT: Cell<Option<[&'static str; 2]>> = const { Cell::new(None) };
}

pub fn with_planted_fault(wgsl: String) -> String {
    FAULT.get().map_or(wgsl.clone(), |[right, wrong]| wgsl.replace(right, wrong))
}

pub fn posing(change: impl FnOnce(&mut Hardware)) -> Gpu {
    let gpu = Gpu::new().unwrap();
    let mut hardware = gpu.shared.hardware.clone();
    change(&mut hardware);
    let (device, queue) = (gpu.device().clone(), gpu.queue().clone());
    Gpu::with_hardware(device, queue, hardware, Trials::default())
}

/// With the defaults of a GPU that has one size of matrices. CI requires lavapipe's.
pub fn with_matrices() -> Option<Gpu> {
    let gpu = posing(|hardware| {
        hardware.is_software = false;
        let smallest = hardware.matrices.iter().map(|offered| offered.size).min();
        hardware.matrices.retain(|offered| Some(offered.size) == smallest);
    });
    if gpu.shared.hardware.matrices.is_empty() {
        // Past the harness, which hides what a passing test prints.
        writeln!(std::io::stderr(), "SKIPPED: this adapter has no cooperative matrices").unwrap();
        return None;
    }
    Some(gpu)
}

pub fn inputs(dtype: DType, with_gradients: bool) -> Inputs<Tensor<'static>> {
    let tensor = |seed: usize, tokens| {
        let wave = |(_, token, feature)| ((seed + token * (feature + 3)) as f32).sin();
        Tensor::from(Array3::from_shape_fn((1, tokens, 12), wave)).cast(dtype)
    };
    let mut inputs = Inputs::new(tensor(0, 70), tensor(1, 90), tensor(2, 90));
    inputs.d_out = with_gradients.then(|| tensor(3, 70));
    inputs
}

#[track_caller]
pub fn run_and_check(gpu: &Gpu, stats: Stats, inputs: &Inputs<Tensor<'_>>) -> Output {
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY | stats);
    let output = attention.run(gpu, inputs).unwrap();
    let validation = Expected::strict(&attention, inputs).unwrap().check(output.iter()).unwrap();
    assert!(validation.passed(), "{validation}");
    output
}

#[test]
fn a_matrix_kernel_with_a_planted_fault_is_passed_over() {
    let forgets_to_rescale =
        ["product_at(chunk_at(thread, i)) * factor;", "product_at(chunk_at(thread, i));"];
    let forgets_the_edge = ["attend_to_tile(is_on_edge(span, first_key)", "attend_to_tile(false"];
    let does_not_compile = ["fn attend_to_tile", "fn misspelt"];
    for (fault, reason) in [
        (forgets_to_rescale, "known problem wrong (out"),
        (forgets_the_edge, "known problem wrong (out"),
        (does_not_compile, "attend_to_tile"),
    ] {
        FAULT.set(Some(fault));
        let (Some(gpu), inputs) = (with_matrices(), inputs(DType::F16, false)) else { return };
        let output = run_and_check(&gpu, Stats::empty(), &inputs);
        let [failure] = output.passed_over() else { panic!("{fault:?}: {output:?}") };
        assert_eq!(output.kernel(), "prefill");
        assert!(
            failure.name.starts_with("matrix-") && failure.reason.contains(reason),
            "{failure}"
        );
        assert_eq!(gpu.check_kernels().unwrap(), output.passed_over());

        let matrix = gpu.kernels().into_iter().find(|kernel| kernel.uses_matrices()).unwrap();
        let able = gpu.kernels_for(&Attention::new(), &inputs.map(Tensor::layout)).unwrap();
        assert!(!able.contains(&matrix));
        let forced = Attention::new().run(&gpu.with_kernel(matrix), &inputs);
        assert!(matches!(forced, Err(Error::Device { .. })), "{forced:?}");
    }
}

#[test]
fn a_fault_in_the_backward_pass_turns_away_only_calls_with_gradients() {
    FAULT.set(Some(["raised > ceiling && !is_first", "false"]));
    let Some(gpu) = with_matrices() else { return };
    let training = run_and_check(&gpu, Stats::empty(), &inputs(DType::F16, true));
    assert_eq!(training.kernel(), "prefill");
    assert!(training.passed_over()[0].name.ends_with("with gradients"));

    let inference = run_and_check(&gpu, Stats::empty(), &inputs(DType::F16, false));
    assert!(inference.kernel().starts_with("matrix-") && inference.passed_over().is_empty());
    let switched_off =
        run_and_check(&gpu.without_matrices(), Stats::empty(), &inputs(DType::F16, false));
    assert!(switched_off.kernel() == "prefill" && switched_off.passed_over().is_empty());
}

#[test]
fn a_faulty_optional_feature_is_left_out() {
    let scores = Inputs::from_scores(inputs(DType::F32, false).k.unwrap());
    for (feature, name, fault, inputs) in [
        (
            Features::SUBGROUP,
            "subgroup",
            ["state.l += subgroupShuffleXor", "state.l -= subgroupShuffleXor"],
            scores,
        ),
        (
            Features::SHADER_F16,
            "shader_f16",
            ["return vec4f(loaded);", "return vec4f(loaded.yxzw);"],
            inputs(DType::F16, false),
        ),
    ] {
        FAULT.set(Some(fault));
        let gpu = posing(|hardware| hardware.is_software = false).without_matrices();
        let output = run_and_check(&gpu, Stats::empty(), &inputs);
        let names: Vec<_> = output.passed_over().iter().map(|failure| &failure.name).collect();
        assert_eq!(
            names,
            Vec::from_iter(gpu.device().features().contains(feature).then_some(name))
        );
    }
}

/// lavapipe runs Metal's f32 matrices, though it does not offer them.
#[test]
fn f32_runs_on_f32_matrices_to_the_accuracy_of_f32() {
    let gpu = posing(|hardware| {
        let is_lavapipe = hardware.is_software && !hardware.matrices.is_empty();
        hardware
            .matrices
            .extend(is_lavapipe.then_some(MatrixType { size: 8, element: DType::F32 }));
    });
    let has_them = gpu.shared.hardware.matrices.iter().any(|offered| offered.element == DType::F32);
    let (attention, inputs) = (Attention::new(), inputs(DType::F32, true));
    let able = gpu.kernels_for(&attention, &inputs.map(Tensor::layout)).unwrap();
    let matrix = able.into_iter().find(|kernel| kernel.uses_matrices());
    assert_eq!(matrix.is_some(), has_them, "{:?}", gpu.passed_over());
    run_and_check(
        &matrix.map_or(gpu.clone(), |kernel| gpu.with_kernel(kernel)),
        Stats::KEY_MASS,
        &inputs,
    );
}

/// NVIDIA's shaders, on lavapipe's narrower subgroups, so that four of those repeat each strip.
#[test]
fn operands_held_in_registers_are_right_on_16_x_16_matrices() {
    let gpu = posing(|hardware| {
        (hardware.is_software, hardware.widest_subgroup) =
            (false, hardware.widest_subgroup.max(32));
        hardware.limits.max_compute_workgroup_storage_size = 32 << 10;
    });
    let output = run_and_check(&gpu, Stats::empty(), &inputs(DType::F16, false));
    let first = gpu.kernels().into_iter().find(|kernel| kernel.uses_matrices());
    assert_eq!(output.kernel(), first.map_or("prefill".into(), |kernel| kernel.to_string()));
}

/// Without the marks, barriers order nothing under Vulkan's memory model.
#[test]
fn every_access_to_workgroup_memory_is_marked_as_shared() {
    use rspirv::binary::Disassemble;
    let Some(gpu) = with_matrices() else { return };
    let plan = gpu.plan(&Attention::new(), &inputs(DType::F16, false).map(Tensor::layout)).unwrap();
    let shader = &plan.shaders[0];
    let words = crate::gpu::shader::spirv::translate(shader, &shader.wgsl()).unwrap();
    let text = rspirv::dr::load_words(words).unwrap().disassemble();
    let lines = |op: &'static str| text.lines().filter(move |line| line.contains(op));

    // Every matrix goes through workgroup memory.
    for op in ["OpCooperativeMatrixLoadKHR", "OpCooperativeMatrixStoreKHR"] {
        assert!(lines(op).count() > 0 && lines(op).all(|line| line.contains("NonPrivatePointer")));
    }
    for op in ["OpLoad", "OpStore"] {
        assert!(lines(op).any(|line| line.contains("NonPrivatePointer")), "{op}");
    }
    // AcquireRelease, WorkgroupMemory, MakeAvailable and MakeVisible, as SPIR-V numbers them.
    let wanted = format!(" {}", 0x8 | 0x100 | 0x2000 | 0x4000);
    let constant = lines("OpConstant").find(|line| line.ends_with(&wanted)).unwrap();
    let id = constant.split_whitespace().next().unwrap();
    assert!(lines("OpControlBarrier").all(|line| line.ends_with(id)) && text.contains("Barrier"));
}
