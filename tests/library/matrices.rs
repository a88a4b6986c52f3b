//! What is particular to the matrix kernels. The portable kernels must give the same results, so
//! each test holds on an adapter with no matrices too.

use crate::device::{prepare, upload};
use crate::support::Owned;
use crate::support::backends::{adapter, gpu, kernels};
use crate::support::inputs::{FEATURES, Shape, normal, plain};
use crate::support::runs::{assert_close, assert_passes, assert_same_bits};
use attnscope::DType::{self, BF16, F16};
use attnscope::half::f16;
use attnscope::ndarray::{ArrayD, s};
use attnscope::{
    Attention, CacheConfig, Expected, Gpu, Inputs, Mask, Output, Rope, Stats, Stream, Tensor, wgpu,
};

const QUERIES: usize = 70;
const KEYS: usize = 200;

fn has_matrices(gpu: &Gpu) -> bool {
    gpu.kernels().into_iter().any(|kernel| kernel.uses_matrices())
}

/// The matrix kernels, or else the default one.
fn subjects(attn: &Attention, inputs: &Owned) -> Vec<(String, Gpu)> {
    let mut all = kernels(gpu(), attn, inputs);
    if has_matrices(gpu()) {
        all.retain(|(name, _)| name.contains("matrix-"));
        assert!(!all.is_empty(), "no matrix kernel takes this call");
    } else {
        all.truncate(1);
    }
    all
}

#[track_caller]
fn accurate(attn: &Attention, inputs: &Owned) -> Vec<Output> {
    let expected = Expected::strict(attn, inputs).unwrap();
    let run = |(name, gpu): (String, Gpu)| {
        let output = attn.run(&gpu, inputs).unwrap();
        assert_passes(&name, &output, &expected);
        output
    };
    subjects(attn, inputs).into_iter().map(run).collect()
}

/// Two heads' unit-normal `q`, `k`, `v` and `d_out`, after `change`.
fn tensors(dtype: DType, change: impl FnOnce(&mut [ArrayD<f32>; 4])) -> Owned {
    let mut seeds = 0..;
    let mut all = [QUERIES, KEYS, KEYS, QUERIES]
        .map(|tokens| normal(seeds.next().unwrap(), &[1, 2, tokens, FEATURES]));
    change(&mut all);
    let [q, k, v, d_out] = all.map(|x| Tensor::from(x).cast(dtype));
    Inputs::new(q, k, v).d_out(d_out)
}

/// Each logit is about `slope` more than the one before.
fn rising(slope: f32) -> impl FnOnce(&mut [ArrayD<f32>; 4]) {
    move |[q, k, ..]| {
        q.slice_mut(s![.., .., .., 0]).fill(4.0 * slope);
        (0..KEYS).for_each(|key| k.slice_mut(s![.., .., key, 0]).fill(key as f32 - KEYS as f32));
    }
}

fn with_key_mass() -> Attention {
    Attention::new().stats(Stats::all().per_row() | Stats::KEY_MASS)
}

#[test]
fn logits_that_rise_slowly_quickly_or_fall_are_right_in_every_pass() {
    for dtype in [F16, BF16] {
        for slope in [0.02, 0.5, -0.5] {
            for mask in [Mask::none(), Mask::causal().window(90).keep_first(2)] {
                accurate(&with_key_mass().mask(mask), &tensors(dtype, rising(slope)));
            }
        }
    }
}

/// So cold that a logit which differed in its last bit between two passes would lose its weight.
#[test]
fn every_pass_gets_the_very_same_logits() {
    for dtype in [F16, BF16] {
        let inputs = tensors(dtype, |[.., d_out]| d_out.fill(1.0));
        for (name, gpu) in subjects(&with_key_mass(), &inputs) {
            let output = with_key_mass().temperature(1e-12).run(&gpu, &inputs).unwrap();
            let (mass, d_v) = (output.key_mass().unwrap(), output.get("d_v").unwrap().to_f32());
            assert_eq!(mass.sum(), 2.0 * QUERIES as f32, "{name}");
            assert_eq!(d_v.slice(s![.., .., .., 0]).into_dyn(), mass, "{name}");
        }
    }
}

#[test]
fn bf16_is_scaled_exactly() {
    let of_size = |exponent: i32| {
        tensors(BF16, |[q, k, v, d_out]| {
            *q *= 2f32.powi(exponent);
            *k *= 2f32.powi(-exponent);
            *v *= 2f32.powi(-exponent);
            *d_out *= 2f32.powi(exponent);
        })
    };
    let [unit, far] = [0, 22].map(|exponent| accurate(&with_key_mass(), &of_size(exponent)));
    for (unit, far) in unit.iter().zip(&far) {
        for (name, exponent) in
            [("entropy", 0), ("out", -22), ("d_q", -22), ("d_k", 22), ("d_v", 22)]
        {
            let [unit, far] = [unit, far].map(|output| output.get(name).unwrap().to_f32());
            assert_eq!(unit * 2f32.powi(exponent), far, "{name}");
        }
    }
}

#[test]
fn a_bf16_head_that_f16_cannot_hold_runs_in_f32() {
    let wide_features = tensors(BF16, |[q, k, ..]| {
        q.slice_mut(s![.., 1, .., 3]).mapv_inplace(|x| x * 1e20);
        k.slice_mut(s![.., 1, .., 3]).mapv_inplace(|x| x * 1e-20);
    });
    // A weight of about 1e-13, which f16 cannot hold, on a value that makes it count.
    let huge_value = tensors(BF16, |[q, k, v, _]| {
        q.slice_mut(s![.., 0, .., 0]).fill(4.0);
        k.slice_mut(s![.., 0, .., 0]).fill(0.0);
        k[[0, 0, 77, 0]] = -25.0;
        v.slice_mut(s![.., 0, .., ..]).mapv_inplace(|x| 1024.0 * x.round());
        v[[0, 0, 77, 0]] = 2f32.powi(48);
    });
    accurate(&with_key_mass(), &wide_features);
    accurate(&with_key_mass(), &huge_value);
}

#[test]
fn gradients_far_below_and_above_the_range_of_f16_keep_their_digits() {
    let attn = with_key_mass().mask(Mask::causal());
    let gradients = |factor: f32| accurate(&attn, &tensors(BF16, |[.., d_out]| *d_out *= factor));
    let unit = gradients(1.0);
    for factor in [2f32.powi(-60), 2f32.powi(60)] {
        for (unit, scaled) in unit.iter().zip(gradients(factor)) {
            for name in ["d_q", "d_k", "d_v"] {
                let [a, b] = [unit, &scaled].map(|output| output.get(name).unwrap().to_f32());
                assert_eq!(a * factor, b, "{name} of {}", unit.kernel());
            }
        }
    }
}

#[test]
fn what_a_hidden_key_holds_changes_no_bit() {
    // Key 100 lies just before the first row's window, in the same tile.
    let attn = with_key_mass().mask(Mask::causal().window(30).query_offset(130));
    for dtype in [F16, BF16] {
        let [clean, spoilt] = [0.0, f32::NAN].map(|filler| {
            let inputs = tensors(dtype, |[_, k, v, _]| {
                for tensor in [k, v] {
                    tensor.slice_mut(s![.., .., 100, ..]).fill(filler);
                    tensor.slice_mut(s![.., .., 195.., ..]).fill(filler);
                }
            });
            accurate(&attn, &inputs.key_lengths(vec![195]))
        });
        clean.iter().zip(&spoilt).for_each(|(a, b)| assert_same_bits(a.kernel(), a, b));
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_only_the_rows_that_see_it() {
    let mut inputs = tensors(F16, |[q, k, v, _]| {
        v[[0, 0, 170, 2]] = f32::INFINITY;
        v[[0, 0, 181, 5]] = f32::NAN;
        // A logit of -inf hides this key from every row, in an interior tile.
        q.slice_mut(s![.., 1, .., 0]).fill(1.0);
        k[[0, 1, 20, 0]] = f32::NEG_INFINITY;
        v.slice_mut(s![.., 1, 20, ..]).fill(f32::NAN);
    });
    accurate(&with_key_mass().mask(Mask::causal()), &inputs);
    inputs.d_out = None;
    accurate(&plain().mask(Mask::causal()), &inputs);
}

#[test]
fn a_backward_pass_that_matrices_cannot_run_does_not_use_their_records() {
    let hardware = has_matrices(gpu()).then(|| {
        let matrix = gpu().kernels().into_iter().rfind(|kernel| kernel.uses_matrices()).unwrap();
        let (mut tuning, forward) =
            (attnscope::Tuning::new(gpu()), Shape::new(QUERIES, KEYS).dtype(F16));
        tuning
            .prefer(&plain().save_for_backward(), &forward.qkv().map(Tensor::layout), Some(matrix))
            .unwrap();
        gpu().with_tuning(&tuning).unwrap()
    });
    let gpu = hardware.as_ref().unwrap_or(gpu());
    let (mut inputs, attn) = (tensors(F16, |_| {}), plain().temperature(1e-12));
    inputs.d_out = None;
    let (plan, outputs, bound) =
        prepare(gpu, &attn.clone().save_for_backward(), &upload(gpu, &inputs));
    gpu.submit(&bound).unwrap();
    assert_eq!(plan.kernel().starts_with("matrix-"), hardware.is_some());

    // In f32, which f16 matrices would round.
    let inputs = inputs.d_out(ArrayD::<f32>::ones(vec![1, 2, QUERIES, FEATURES]));
    let (plan, outputs, bound) =
        prepare(gpu, &attn, &upload(gpu, &inputs).saved(outputs.saved.unwrap()));
    gpu.submit(&bound).unwrap();
    assert!(!plan.kernel().starts_with("matrix-"));
    let d_v = plan.read(&outputs).unwrap().get("d_v").unwrap().to_f32();
    assert_eq!(d_v.sum(), (2 * QUERIES * FEATURES) as f32);
}

#[test]
fn a_borrowed_device_gets_matrices_or_says_what_it_lacks() {
    let adapter = adapter();
    let borrow = |required_features| {
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: adapter.limits(),
            // SAFETY: no kernel runs on this device.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
        Gpu::from_wgpu(device, queue).unwrap()
    };
    let whole = borrow(Gpu::useful_features(&adapter));
    assert_eq!((whole.kernels(), whole.passed_over()), (gpu().kernels(), vec![]));
    assert!(!has_matrices(&whole.without_matrices()));

    let lacking = borrow(Gpu::useful_features(&adapter) - wgpu::Features::SHADER_F16);
    let said = lacking.passed_over().iter().any(|failure| failure.reason.contains("shader_f16"));
    assert_eq!((has_matrices(&lacking), said), (false, has_matrices(gpu())));
}

#[test]
fn rounded_weights_still_add_up_to_1() {
    let inputs = tensors(F16, |[q, _, v, _]| {
        *q *= 2.0;
        v.fill(0.9);
    });
    for output in accurate(&with_key_mass().mask(Mask::causal()), &inputs) {
        let out = output.out::<f16>().unwrap();
        assert!(out.iter().all(|&x| x == f16::from_f32(0.9)), "{}", output.kernel());
    }
}

/// As under loss scaling, which would magnify what a sum in another order leaves over.
#[test]
fn rows_with_all_their_weight_on_one_key_give_no_gradient_to_their_logits() {
    for dtype in [F16, BF16] {
        let inputs = tensors(dtype, |[q, k, _, d_out]| {
            q.slice_mut(s![.., .., .., 0]).fill(4.0);
            k.slice_mut(s![.., .., 0, 0]).fill(60.0);
            *d_out *= 1000.0;
        });
        accurate(&with_key_mass().mask(Mask::causal()), &inputs);
    }
}

#[test]
fn a_cache_keeps_the_digits_and_range_of_its_rotated_queries() {
    let mut inputs = tensors(F16, |[q, k, ..]| {
        q.mapv_inplace(|x| (30_000.0 * x).clamp(-65_000.0, 65_000.0));
        *k /= 4000.0;
    });
    let tokens = |tensor: &Tensor<'_>| tensor.view().slice(2, 0..QUERIES).unwrap().into_owned();
    inputs.d_out = None;
    let (inputs, config) =
        (inputs.map(tokens), CacheConfig::new(F16, 2, FEATURES).rope(Rope::new(100.0)));
    let lse = |gpu: &Gpu| {
        let output = Stream::new(gpu, &config).unwrap().push(&plain(), &inputs).unwrap();
        output.get("lse").unwrap().into_owned()
    };
    // A portable kernel rounds the rotated keys alike, and keeps the queries in f32.
    let portable = lse(&gpu().without_matrices()).to_f32().mapv(f64::from);
    for (name, gpu) in subjects(&plain(), &inputs) {
        assert_close(&name, &lse(&gpu), &portable, 3e-6);
    }
}

#[test]
fn an_infinite_value_stays_infinite_under_a_weight_too_small_for_f16() {
    for dtype in [F16, BF16] {
        let mut inputs = tensors(dtype, |[q, k, v, _]| {
            q.slice_mut(s![.., .., .., 0]).fill(4.0);
            k.slice_mut(s![.., .., 20, 0]).fill(-40.0);
            v.slice_mut(s![.., .., 20, 3]).fill(f32::INFINITY);
        });
        inputs.d_out = None;
        for output in accurate(&plain(), &inputs) {
            let out = output.get("out").unwrap().to_f32();
            assert!(out.slice(s![.., .., .., 3]).iter().all(|&x| x == f32::INFINITY));
        }
    }
}
