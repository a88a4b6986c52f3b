//! A lost device and a lack of memory are errors, and a new `Gpu` works afterwards.

use crate::device::{prepare, upload};
use crate::support::backends::borrowed_gpu;
use crate::support::inputs::{FEATURES, Shape, normal, plain};
use crate::support::runs::assert_passes;
use attnscope::ndarray::Array4;
use attnscope::{
    Attention, CacheConfig, Cpu, DType, DeviceTensor, Error, Expected, Gpu, Inputs, KvCache,
    Layout, Measure, Stats, Stream, wgpu,
};

fn assert_works(gpu: &Gpu) {
    let inputs = Shape::new(40, 70).qkv();
    let output = plain().run(gpu, &inputs).unwrap();
    assert_passes("a sound device", &output, &Expected::strict(&plain(), &inputs).unwrap());
}

#[track_caller]
fn assert_is_lost<T>(result: Result<T, Error>) {
    assert!(matches!(result, Err(Error::Device { .. })), "{:?}", result.err());
}

#[test]
fn every_call_on_a_destroyed_device_is_an_error() {
    let (gpu, inputs) = (Gpu::new().unwrap(), Shape::new(40, 40).qkv());
    let on_device = upload(&gpu, &inputs);
    let (plan, outputs, bound) = prepare(&gpu, &plain(), &on_device);
    let config = CacheConfig::new(DType::F32, 1, FEATURES);
    let mut stream = Stream::new(&gpu, &config).unwrap();
    let part = plain().partial(&gpu, &inputs, 0, 40).unwrap();
    gpu.device().destroy();

    assert_is_lost(plain().run(&gpu, &inputs));
    // These need shaders that it has not compiled yet.
    assert_is_lost(
        plain().softcap(9.0).run(&gpu, &inputs.clone().d_out(normal(1, &[1, 1, 40, FEATURES]))),
    );
    assert_is_lost(plain().measure(&gpu, &inputs, &Measure::PooledWeights { rows: 2, columns: 2 }));
    assert_is_lost(attnscope::finish(&gpu, &[part]));
    assert_is_lost(stream.push(&plain(), &inputs));
    assert_is_lost(gpu.submit(&bound).and_then(|()| plan.read(&outputs)));
    assert_is_lost(gpu.download(on_device.q.as_ref().unwrap()));
    assert_works(&Gpu::new().unwrap());
}

#[test]
fn a_device_destroyed_under_running_calls_gives_right_results_or_errors() {
    let (gpu, inputs) = (Gpu::new().unwrap(), Shape::new(300, 700).qkv());
    let (expected, started) =
        (Expected::strict(&plain(), &inputs).unwrap(), std::sync::Barrier::new(4));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut result = plain().run(&gpu, &inputs);
                started.wait();
                while let Ok(output) = &result {
                    assert_passes("before the loss", output, &expected);
                    result = plain().run(&gpu, &inputs);
                }
                assert_is_lost(result);
            });
        }
        started.wait();
        gpu.device().destroy();
    });
    assert_works(&Gpu::new().unwrap());
}

#[test]
fn a_tensor_past_the_largest_buffer_names_the_limit_and_harms_nothing() {
    let gpu = borrowed_gpu(wgpu::Limits {
        max_buffer_size: 1 << 20,
        max_storage_buffer_binding_size: 1 << 20,
        ..Default::default()
    });
    let too_many_keys = plain().run(&gpu, &Shape::new(1, 20_000).qkv());
    let too_many_weights = plain().stats(Stats::WEIGHTS).run(&gpu, &Shape::new(600, 600).qkv());
    for result in [too_many_keys, too_many_weights] {
        assert!(matches!(result, Err(Error::Limit { limit: "max_buffer_size", .. })), "{result:?}");
    }
    assert_works(&gpu);
}

#[test]
fn a_device_below_webgpus_limits_is_refused() {
    let adapter = Gpu::adapters().remove(0);
    let required_limits =
        wgpu::Limits { max_storage_buffers_per_shader_stage: 4, ..Default::default() };
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    let result = Gpu::from_wgpu(device, queue);
    let limit = "max_storage_buffers_per_shader_stage";
    assert!(
        matches!(result, Err(Error::Limit { limit: named, .. }) if named == limit),
        "{result:?}"
    );
}

/// wgpu can refuse what would take a Vulkan device past a percentage of its memory. The first
/// percentage that lets the device open leaves no room for a large tensor.
#[cfg(target_os = "linux")]
#[test]
fn a_device_with_no_room_is_out_of_memory() {
    let allocate_within = |percent: u8| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        descriptor.memory_budget_thresholds.for_resource_creation = Some(percent);
        let instance = wgpu::Instance::new(descriptor);
        let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
        let gpu = Gpu::from_adapter(&adapters[0])?;
        let bytes = gpu.device().limits().max_buffer_size.min(4 << 30);
        gpu.zeros(Layout::new(DType::F32, &[bytes as usize / 4])).map(drop)
    };
    let is_out_of_memory = |percent| match allocate_within(percent) {
        Err(Error::OutOfMemory { what, .. }) => what.contains("the device has no room"),
        Ok(()) | Err(Error::Device { .. }) => false,
        Err(error) => panic!("{error}"),
    };
    assert!((1..=100).any(is_out_of_memory));
    assert_works(&Gpu::new().unwrap());
}

#[test]
fn a_result_that_no_host_could_hold_is_out_of_memory() {
    let one = Array4::<f32>::zeros((1, 1, 1, 1));
    let long = one.broadcast((1, 1, 1 << 28, 1)).unwrap();
    let result = Attention::new().stats(Stats::WEIGHTS).run(&Cpu, &Inputs::from_qk(long, long));
    assert!(matches!(result, Err(Error::OutOfMemory { .. })), "{result:?}");
}

#[test]
fn what_lies_on_another_gpu_is_refused() {
    let borrowed = || borrowed_gpu(Default::default());
    refuses_the_others(Gpu::new().unwrap(), borrowed());
    refuses_the_others(borrowed(), borrowed());
}

fn refuses_the_others(old: Gpu, new: Gpu) {
    let inputs = Shape::new(3, 3).qkv();
    let (stale, fresh) = (upload(&old, &inputs), upload(&new, &inputs));
    let (_, stale_outputs, stale_bound) = prepare(&old, &plain(), &stale);
    let (plan, outputs, _) = prepare(&new, &plain(), &fresh);
    let cache = KvCache::new(&new, &CacheConfig::new(DType::F32, 1, FEATURES)).unwrap();
    let view = stale.q.as_ref().unwrap().slice(2, 1..2).unwrap();
    for (named, error) in [
        ("tensor", new.download(&view).err()),
        ("q", plan.bind(&stale, &outputs).err()),
        ("out", plan.bind(&fresh, &stale_outputs).err()),
        ("tensor", plan.read(&stale_outputs).err()),
        ("bound", new.submit(&stale_bound).err()),
        ("q", cache.bind(&plain(), &stale, &outputs).err()),
    ] {
        assert!(matches!(error, Some(Error::Argument { name, .. }) if name == named), "{error:?}");
    }

    let twin = Gpu::from_wgpu(old.device().clone(), old.queue().clone()).unwrap();
    assert_eq!(twin.download(&view).unwrap().to_f32(), old.download(&view).unwrap().to_f32());
    twin.submit(&stale_bound).unwrap();
    twin.check_jobs().unwrap();
}

#[test]
fn a_step_that_failed_as_the_cache_grew_can_be_submitted_again() {
    let (gpu, attn) = (Gpu::new().unwrap(), Attention::new());
    let mut cache = KvCache::new(&gpu, &CacheConfig::new(DType::F32, 1, 4)).unwrap();
    let ones = gpu.upload(Array4::<f32>::ones((1, 1, 64, 4))).unwrap();
    let prompt = Inputs::new(&ones, &ones, &ones);
    let outputs = cache.allocate_outputs(&attn, &prompt).unwrap();
    cache.submit(&mut cache.bind(&attn, &prompt, &outputs).unwrap()).unwrap();

    // Zeros, which no submission may use until they are unmapped.
    let buffer = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 16,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: true,
    });
    let zeros = DeviceTensor::new(buffer, 0, Layout::new(DType::F32, &[1, 1, 1, 4])).unwrap();
    let token = Inputs::new(&zeros, &zeros, &zeros);
    let mut step =
        cache.bind(&attn, &token, &cache.allocate_outputs(&attn, &token).unwrap()).unwrap();
    cache.submit(&mut step).unwrap_err();
    zeros.buffer().unmap();
    cache.submit(&mut step).unwrap();
    let out = step.read().unwrap().out::<f32>().unwrap()[[0, 0, 0, 0]];
    assert!((out - 64.0 / 65.0).abs() < 1e-5, "{out}");
}

/// Of the backends that the tests run on, only Vulkan counts its allocations.
#[cfg(target_os = "linux")]
#[test]
fn a_call_that_fails_after_its_uploads_frees_them() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 1 << 16, ..Default::default() };
    let gpu = borrowed_gpu(limits);
    let row = Array4::<f32>::zeros((1, 1, 1, 1 << 20));
    let inputs = Inputs::from_scores(&row).d_weights(&row);
    let allocated = || gpu.device().generate_allocator_report().unwrap().total_allocated_bytes;
    let before = allocated();
    for _ in 0..4 {
        let result = Attention::new().run(&gpu, &inputs);
        assert!(matches!(result, Err(Error::Limit { .. })), "{result:?}");
    }
    assert!(allocated() < before + (1 << 20), "{before} grew to {}", allocated());
}
