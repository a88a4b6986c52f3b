use super::*;
use crate::{Attention, CacheConfig, Cpu, DType, Inputs, Mask, Measure, Output, Stats, Stream};
use ndarray::Array4;
use std::task::{Context, Waker};

fn tokens(count: usize) -> Array4<f32> {
    Array4::from_shape_fn((1, 2, count, 8), |(_, head, row, x)| ((head + 3 * row + x) as f32).sin())
}

fn attention() -> Attention {
    Attention::new().mask(Mask::causal().window(9)).stats(Stats::ENTROPY)
}

fn idle(gpu: &Gpu) -> Vec<Buffer> {
    let mut buffers = Vec::from(lock(&gpu.shared.pool.0).clone());
    buffers.sort();
    buffers
}

#[test]
fn calls_of_similar_lengths_make_no_more_buffers() {
    let gpu = Gpu::new().unwrap();
    let mut stream = Stream::new(&gpu, &CacheConfig::new(DType::F32, 2, 8).window(9)).unwrap();
    let mut call = |count| {
        let x = tokens(count);
        attention().forward(&gpu, &x, &x, &x).unwrap();
        stream.push(&Attention::new(), &Inputs::new(&x, &x, &x)).unwrap();
    };
    call(100);
    let first = idle(&gpu);
    let has = |usage| first.iter().any(|buffer| buffer.usage().contains(usage));
    assert!(
        [BufferUsages::STORAGE, BufferUsages::UNIFORM, BufferUsages::MAP_READ].map(has)
            == [true; 3]
    );
    (101..106).for_each(call);
    assert_eq!(idle(&gpu), first);
}

#[test]
fn what_an_earlier_call_left_reaches_no_result() {
    let (gpu, x) = (Gpu::new().unwrap(), tokens(41));
    let inputs = Inputs::new(&x, &x, &x).query_lengths(vec![30]).sink(vec![0.5f32, 1.0]);
    let all = || {
        let tensors = |output: Output| Vec::from_iter(output.iter().map(|(_, x)| x.to_f32()));
        let run = |attn: Attention, inputs| tensors(attn.run(&gpu, inputs).unwrap());
        let mut stream = Stream::new(&gpu, &CacheConfig::new(DType::F32, 2, 8)).unwrap();
        let part = attention().partial(&gpu, &inputs, 0, 41).unwrap();
        let pooled = Measure::PooledWeights { rows: 5, columns: 7 };
        let with_gradients = inputs.clone().d_out(&x);
        [
            run(attention().stats(Stats::WEIGHTS | Stats::KEY_MASS | Stats::HEAD_SUMMARY), &inputs),
            run(attention(), &with_gradients),
            tensors(stream.push(&Attention::new(), &inputs).unwrap()),
            tensors(crate::finish(&gpu, &[part]).unwrap()),
            vec![attention().measure(&gpu, &inputs, &pooled).unwrap()],
            vec![attention().solve_temperature(&gpu, &inputs, 1.0).unwrap().temperature],
        ]
    };
    let fresh = all();
    for byte in [0xff, 0x41] {
        for buffer in lock(&gpu.shared.pool.0).iter() {
            gpu.queue().write_buffer(buffer, 0, &vec![byte; buffer.size() as usize]);
        }
        assert_eq!(all(), fresh, "after bytes of {byte:#x}");
    }
}

#[test]
fn a_dropped_call_gives_nothing_back() {
    let (gpu, x, attn) = (Gpu::new().unwrap(), tokens(20), attention());
    let inputs = Inputs::new(&x, &x, &x);
    attn.run(&gpu, &inputs).unwrap();
    lock(&gpu.shared.pool.0).clear();
    // Holds up the waiter, so that the call cannot finish.
    let (open, gate) = std::sync::mpsc::channel::<()>();
    drop(gpu.shared.waiter.run(move || gate.recv().map_err(Error::device)));
    let mut call = Box::pin(attn.run_async(&gpu, &inputs));
    assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop((call, open));
    assert!(idle(&gpu).is_empty());

    let [found, exact] = [attn.run(&gpu, &inputs).unwrap(), attn.run(&Cpu, &inputs).unwrap()];
    assert!((&found.entropy().unwrap() - &exact.entropy().unwrap()).iter().all(|x| x.abs() < 1e-5));
}

#[test]
fn it_stays_within_its_bounds() {
    let gpu = Gpu::new().unwrap();
    let lend = |count, bytes| {
        let loan = gpu.loan();
        for _ in 0..count {
            gpu.supply(Supply::Zeroed(&loan), "a test", bytes, BufferUsages::STORAGE).unwrap();
        }
        loan.repay();
        (idle(&gpu).len(), idle(&gpu).iter().map(Buffer::size).sum::<u64>())
    };
    assert_eq!(lend(1, (64 << 20) + 4), (0, 0));
    assert_eq!(lend(300, 1), (256, 256 * 4096));
    assert_eq!(lend(5, 32 << 20), (4, 128 << 20));
}

/// wgpu can refuse what would take a Vulkan device past a percentage of its memory.
#[cfg(target_os = "linux")]
#[test]
fn an_allocation_that_fails_empties_it() {
    let idle_after_failure = |percent: u8| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        descriptor.memory_budget_thresholds.for_resource_creation = Some(percent);
        let instance = wgpu::Instance::new(descriptor);
        let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN));
        let gpu = Gpu::from_adapter(&adapters[0]).ok()?;
        gpu.download(&gpu.upload(tokens(1)).ok()?).ok()?;
        assert_eq!(idle(&gpu).len(), 1);
        let words = gpu.limits().max_buffer_size.min(4 << 30) as usize / 4;
        let result = gpu.zeros(crate::Layout::new(DType::F32, &[words]));
        matches!(result, Err(Error::OutOfMemory { .. })).then(|| idle(&gpu).len())
    };
    assert_eq!((1..=100).find_map(idle_after_failure), Some(0));
}
