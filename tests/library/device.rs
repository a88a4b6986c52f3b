//! What an engine does around a plan: bring a device, upload and submit.

use crate::support::backends::borrowed_gpu;
use attnscope::{Attention, Bound, DeviceTensor, Gpu, Inputs, Outputs, Plan, Tensor, wgpu};
use std::sync::LazyLock;

/// A caller's device with WebGPU's default limits and no optional feature.
pub fn engine_gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| borrowed_gpu(wgpu::Limits::default()));
    &GPU
}

pub fn upload(gpu: &Gpu, inputs: &Inputs<Tensor<'_>>) -> Inputs<DeviceTensor> {
    inputs.try_map(|_, tensor| gpu.upload(tensor)).unwrap()
}

pub fn prepare(
    gpu: &Gpu,
    attn: &Attention,
    inputs: &Inputs<DeviceTensor>,
) -> (Plan, Outputs, Bound) {
    let plan = gpu.plan(attn, inputs).unwrap();
    let outputs = plan.allocate_outputs().unwrap();
    let bound = plan.bind(inputs, &outputs).unwrap();
    (plan, outputs, bound)
}

pub fn encoder(gpu: &Gpu) -> wgpu::CommandEncoder {
    gpu.device().create_command_encoder(&Default::default())
}

pub fn submit(gpu: &Gpu, record: impl FnOnce(&mut wgpu::CommandEncoder)) {
    let mut encoder = encoder(gpu);
    record(&mut encoder);
    gpu.queue().submit([encoder.finish()]);
}

pub fn buffer(gpu: &Gpu, size: u64) -> wgpu::Buffer {
    use wgpu::BufferUsages as Usages;
    let usage = Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST;
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}
