//! Schedules calls for devices that are not there.

use crate::gpu::device::Pace;
use crate::gpu::dispatch::Placed;
use crate::gpu::hardware::{Hardware, MatrixType};
use crate::gpu::kernels::preferences;
use crate::gpu::schedule::{self, Task};
use crate::gpu::tensor::OutputKind;
use crate::gpu::{Gpu, Outputs};
use crate::spec::Problem;
use crate::{Attention, DType, Inputs, Layout, Mask, Stats};
use std::ops::Range;
use wgpu::{AdapterInfo, Backend, DeviceType, Features, Limits};

struct Pose {
    hardware: Hardware,
    /// The multiply-adds a second of a slow device of this kind, and of a fast one.
    rates: [f64; 2],
    prefill: &'static str,
}

fn poses() -> [Pose; 3] {
    let hardware = |name: &str, kind, backend, subgroup, limits, sizes: &[usize]| {
        let mut info = AdapterInfo::new(kind, backend);
        (info.name, info.subgroup_max_size) = (name.into(), subgroup);
        let halves = sizes.iter().map(|&size| MatrixType { size, element: DType::F16 });
        Hardware::new(&info, limits, Features::SHADER_F16, halves.collect()).unwrap()
    };
    let native = |memory| Limits {
        max_compute_workgroup_storage_size: memory,
        max_compute_invocations_per_workgroup: 1024,
        max_compute_workgroup_size_x: 1024,
        max_storage_buffer_binding_size: 1 << 31,
        max_buffer_size: 1 << 33,
        ..Limits::default()
    };
    let (integrated, discrete) = (DeviceType::IntegratedGpu, DeviceType::DiscreteGpu);
    let apple = hardware("Apple M1", integrated, Backend::Metal, 64, native(32 << 10), &[8]);
    let browser =
        hardware("", DeviceType::Other, Backend::BrowserWebGpu, 128, Limits::default(), &[]);
    let discrete = hardware("NVIDIA", discrete, Backend::Vulkan, 32, native(48 << 10), &[16]);
    [
        Pose { hardware: apple, rates: [1e11, 5e12], prefill: "matrix" },
        Pose { hardware: browser, rates: [4e10, 1e13], prefill: "prefill" },
        Pose { hardware: discrete, rates: [3e11, 2e13], prefill: "matrix" },
    ]
}

/// Causal, in f16, with 128 features and 8 KV heads.
fn steps(
    hardware: &Hardware,
    [heads, queries, keys]: [usize; 3],
    backward: bool,
) -> Vec<schedule::Step> {
    let layout = |heads, tokens| Layout::new(DType::F16, &[1, heads, tokens, 128]);
    let mut inputs =
        Inputs::<Layout>::new(layout(heads, queries), layout(8, keys), layout(8, keys));
    inputs.d_out = backward.then(|| layout(heads, queries));
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY);
    let problem = Problem::new(&attention, &inputs).unwrap();
    let mut kernels = preferences(hardware, &problem);
    let launcher = kernels.find_map(|kernel| kernel.launcher(hardware, &problem)).unwrap();
    let place = |buffer, layout: &Layout| Placed { buffer, offset: 0, layout: layout.clone() };
    let task = Task {
        mask_tiles: None,
        problem: &problem,
        launcher: &launcher,
        repeats_forward: false,
        inputs: inputs.map(|layout| place(0, layout)),
        outputs: Outputs::of(&problem, &OutputKind::Results).map(|_, layout| place(1, layout)),
    };
    let mut steps = schedule::lower(hardware, &[task], &OutputKind::Results).unwrap().steps;
    let helpers = ["merge", "sum_splits", "row_gradient"];
    steps.retain(|step| !helpers.contains(&step.shader.source.name()));
    steps
}

/// The seconds that a part takes, should it get all the heaviest workgroups.
fn longest(step: &schedule::Step, part: &Range<u32>, rate: f64) -> f64 {
    step.work.total.min(part.len() as u64 * step.work.heaviest) as f64 / rate
}

#[test]
fn every_main_dispatch_of_a_long_prefill_fills_the_device_and_ends_in_time() {
    for Pose { hardware, rates, prefill } in poses() {
        for (tokens, backward) in [(8192, false), (32_768, false), (8192, true), (32_768, true)] {
            let steps = steps(&hardware, [32, tokens, tokens], backward);
            assert_eq!(steps[0].shader.source.name(), prefill);
            let timed = rates.map(|rate| (Pace::at(rate), rate));
            for (pace, rate) in timed.into_iter().chain([(Pace::untimed(&hardware), rates[0])]) {
                for step in &steps {
                    let what = format!("{} at {tokens} and {rate:e}", step.shader.source.name());
                    for part in pace.parts(&hardware, step.groups, step.work) {
                        let seconds = longest(step, &part, rate);
                        assert!(part.len() >= 512 && seconds <= 0.5, "{what}: {part:?}, {seconds}");
                    }
                }
            }
        }
    }
}

#[test]
fn a_short_decode_fills_the_device() {
    for Pose { hardware, .. } in poses() {
        for (heads, kernel) in [(8, "decode"), (32, "decode"), (64, "matrix")] {
            let steps = steps(&hardware, [heads, 1, 1024], false);
            let kernel = if hardware.matrices.is_empty() { "decode" } else { kernel };
            assert_eq!((steps.len(), steps[0].shader.source.name()), (1, kernel));
            assert!(steps[0].groups >= 128, "{} workgroups for {heads} heads", steps[0].groups);
        }
    }
}

#[test]
fn a_causal_call_counts_as_its_triangle() {
    for Pose { hardware, .. } in poses() {
        let work: u64 =
            steps(&hardware, [32, 8192, 8192], false).iter().map(|s| s.work.total).sum();
        // Two products of 128 features for each pair, and 32 for its logit.
        let triangle = 32 * (8192 * 8193 / 2) * (2 * 128 + 32);
        assert!((triangle..triangle * 21 / 20).contains(&work), "{work} for {triangle}");
    }
}

#[test]
fn a_device_too_slow_to_be_filled_still_ends_each_part_in_time() {
    let ([Pose { hardware, .. }, ..], rate) = (poses(), 2e9);
    for step in steps(&hardware, [32, 8192, 8192], false) {
        let parts = Pace::at(rate).parts(&hardware, step.groups, step.work);
        assert!(parts.iter().cloned().flatten().eq(0..step.groups));
        assert!(parts.iter().all(|part| longest(&step, part, rate) <= 0.5));
    }
}

#[test]
fn the_pace_changes_the_parts_and_no_bit_of_the_results() {
    let x = ndarray::Array3::from_shape_fn((2, 300, 8), |(h, i, j)| ((h + i * j) as f32).sin());
    let attention = Attention::new().mask(Mask::causal()).stats(Stats::ENTROPY | Stats::KEY_MASS);
    let [whole, cut] = [1e15, 1e5].map(|rate| {
        let gpu = Gpu::new().unwrap();
        gpu.shared.pace.set(Pace::at(rate)).unwrap();
        let x = gpu.upload(&x).unwrap();
        let inputs = Inputs::new(&x, &x, &x).d_out(&x);
        let plan = gpu.plan(&attention, &inputs).unwrap();
        let outputs = plan.allocate_outputs().unwrap();
        let bound = plan.bind(&inputs, &outputs).unwrap();
        gpu.submit(&bound).unwrap();
        let output = plan.read(&outputs).unwrap();
        (bound.steps(), Vec::from_iter(output.iter().map(|(_, tensor)| tensor.to_f32())))
    });
    assert!(cut.0 > 10 * whole.0, "{} steps and {}", cut.0, whole.0);
    assert_eq!(cut.1, whole.1);
}

#[test]
fn timing_the_device_gives_a_usable_rate() {
    let rate = pollster::block_on(Gpu::new().unwrap().multiply_adds_a_second()).unwrap();
    assert!(rate.is_finite() && rate > 0.0, "{rate}");
}

#[test]
fn a_slow_wait_is_not_taken_for_a_slow_device() {
    for (rate, tick) in [(1e9, 1e-4), (1e12, 1e-4), (1e9, 0.1), (5e11, 0.1)] {
        // The result is seen at the next tick of a timer.
        let run = |[heads, keys]: [usize; 2]| async move {
            let work = (heads * 1024 * keys * 160) as u64;
            let seconds = ((work as f64 / rate / tick).floor() + 1.0) * tick;
            assert!(seconds < 1.5, "a job of {seconds} s");
            Ok((work, std::time::Duration::from_secs_f64(seconds)))
        };
        let found = pollster::block_on(crate::gpu::plan::timing::fastest_rate(run)).unwrap();
        assert!((rate / 2.0..=rate).contains(&found), "{found:e} for {rate:e}");
    }
}
