//! Opening devices, threads, and what is kept between steps.

use crate::common::*;
use crate::plain::Plain;
use attnscope::Attention;
use attnscope_burn::{AttentionInput, Error, attention};
use burn::tensor::{Device, Tensor};

fn self_attention(x: &Tensor<4>) -> Tensor<4> {
    attention(&Attention::new(), AttentionInput::new(x.clone(), x.clone(), x.clone())).unwrap().out
}

#[track_caller]
fn assert_is_self_attention(found: &Tensor<4>, seed: u64) {
    let x = random(found.dims(), seed, &cpu());
    let (expected, _, _) = Plain::default().attend(x.clone(), x.clone(), x);
    assert_close("out", &values(found), &values(&expected), TOLERANCE);
}

#[test]
fn the_default_device_opens_once() {
    assert_eq!(attnscope_burn::device().unwrap(), gpu());
    let error = attnscope_burn::device_with(Device::wgpu_options()).unwrap_err();
    assert!(matches!(error, Error::Open { .. }), "{error}");
    assert!(error.to_string().contains("before any other use"), "{error}");
}

#[test]
fn steps_on_ones_own_device_compile_nothing_and_leak_nothing() {
    let setup = own_setup();
    let device = attnscope_burn::device_from_setup(setup.clone()).unwrap().autodiff();
    let core = attnscope_burn::gpu(&device).unwrap();
    assert_eq!(*core.device(), setup.device);

    let x = random([2, 4, 19, 8], 0, &device).require_grad();
    assert_is_self_attention(&self_attention(&x), 0);
    let step = || {
        let gradient = values(&x.grad(&self_attention(&x).backward()).unwrap());
        device.sync().unwrap();
        (gradient, core.pipelines_compiled(), device.memory_pool_usage().unwrap().bytes_in_use)
    };
    let (gradient, compiled, bytes) = step();
    for _ in 0..20 {
        let later = step();
        assert_eq!((&later.0, later.1), (&gradient, compiled));
        assert!(later.2 <= bytes, "{} bytes in use, up from {bytes}", later.2);
    }
}

#[test]
fn queued_calls_outlive_their_place_in_the_cache_of_plans() {
    let device = gpu().without_autodiff();
    let lengths = (17..60).chain([17]);
    let outs: Vec<_> = lengths.map(|n| self_attention(&random([2, 4, n, 8], 1, &device))).collect();
    outs.iter().for_each(|out| assert_is_self_attention(out, 1));
}

#[test]
fn tensors_can_come_from_another_thread() {
    let make = || random([2, 4, 19, 8], 2, &gpu()) * 2.0 * 0.5;
    let x = std::thread::spawn(make).join().unwrap();
    let out = std::thread::spawn(move || self_attention(&x)).join().unwrap();
    assert_is_self_attention(&out, 2);
}

#[test]
fn burns_device_gets_every_kernel_of_its_adapter_tensor_cores_included() {
    let burns = attnscope_burn::gpu(&attnscope_burn::device().unwrap()).unwrap();
    let mut adapters = attnscope::Gpu::adapters().into_iter();
    let adapter = adapters.find(|adapter| adapter.get_info() == *burns.info()).unwrap();
    assert_eq!(burns.kernels(), attnscope::Gpu::from_adapter(&adapter).unwrap().kernels());
    assert_eq!(burns.passed_over(), []);
}
