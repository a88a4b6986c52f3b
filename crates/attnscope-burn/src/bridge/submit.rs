//! Binds a plan to the buffers of CubeCL's tensors, and submits it.

use super::runner::core_dtype;
use super::{map_outputs, try_map_outputs};
use attnscope::{DeviceTensor, Gpu, Inputs, Layout, Outputs, Plan, wgpu};
use burn::backend::fusion::custom::{TensorId, TensorIr};
use burn::backend::ops::{BoolTensorOps, IntTensorOps};
use burn::tensor::{DType, IntDType};
use burn_cubecl::CubeBackend;
use burn_cubecl::cubecl::wgpu::{AutoCompiler, WgpuServer};
use burn_cubecl::kernel::untile;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use std::any::Any;
use std::error::Error;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub fn submit(
    gpu: &Gpu,
    plan: &Plan,
    inputs: &Inputs<CubeTensor>,
    outputs: &Outputs<TensorIr>,
) -> Result<Vec<(TensorId, CubeTensor)>> {
    let inputs = inputs.map(|tensor| as_the_kernels_read(untile(tensor.clone())));
    let q = inputs.q.as_ref().expect("the plan was checked");
    let mut results = Vec::new();
    let outputs = map_outputs(outputs, |name, output| {
        let like = inputs.get(if name == "out" { "q" } else { name.trim_start_matches("d_") });
        let tensor = allocate(q, output, like.is_some_and(has_heads_inside_tokens));
        results.push((output.id, tensor.clone()));
        tensor
    });

    // Burn may move a tensor to another buffer whenever nothing holds its range.
    let mut held = Vec::new();
    let bound = plan.bind(
        &inputs.try_map(|_, tensor| locate(gpu, tensor, &mut held))?,
        &try_map_outputs(&outputs, |_, tensor| locate(gpu, tensor, &mut held))?,
    )?;

    // Burn's earlier work must be on the queue before ours, and ours before Burn frees a range.
    q.client.flush()?;
    gpu.submit(&bound)?;
    drop(held);
    Ok(results)
}

fn as_the_kernels_read(tensor: CubeTensor) -> CubeTensor {
    match tensor.dtype {
        DType::Bool(_) => negate(tensor),
        DType::I32 => tensor,
        dtype if dtype.is_float() => tensor,
        _ => CubeBackend::int_cast(tensor, IntDType::I32),
    }
}

/// Turns true-is-hidden into true-is-visible, without expanding a broadcast axis.
fn negate(mut mask: CubeTensor) -> CubeTensor {
    let shape = mask.meta.shape.clone();
    for (axis, &len) in shape.iter().enumerate() {
        if mask.meta.strides[axis] == 0 {
            mask.meta.shape[axis] = len.min(1);
        }
    }
    CubeBackend::bool_expand(CubeBackend::bool_not(mask), shape)
}

/// Whether `[B, H, N, D]` is a view of `[B, N, H, D]`, as it is when a projection is split in heads.
fn has_heads_inside_tokens(tensor: &CubeTensor) -> bool {
    matches!(tensor.meta.strides[..], [_, head, token, _] if head < token)
}

/// A result that is stored as its input is needs no copy when its heads are joined again.
fn allocate(beside: &CubeTensor, output: &TensorIr, heads_inside_tokens: bool) -> CubeTensor {
    let mut shape = output.shape.clone();
    if heads_inside_tokens {
        shape.swap(1, 2);
    }
    let (client, device) = (beside.client.clone(), beside.device.clone());
    let mut tensor = empty_device_contiguous_dtype(client, device, shape, output.dtype);
    if heads_inside_tokens {
        tensor.meta.swap(1, 2);
    }
    tensor
}

fn locate(gpu: &Gpu, tensor: &CubeTensor, held: &mut Vec<Box<dyn Any>>) -> Result<DeviceTensor> {
    let dtype = core_dtype(tensor.dtype).expect("the plan was checked");
    let layout = Layout::strided(dtype, &tensor.meta.shape, &tensor.meta.strides)?;
    if layout.bytes() == 0 {
        return Ok(DeviceTensor::new(placeholder(gpu), 0, layout)?);
    }
    let range = tensor.client.get_resource::<WgpuServer<AutoCompiler>>(tensor.handle.clone())?;
    let located =
        DeviceTensor::new(range.resource().buffer.clone(), range.resource().offset, layout);
    held.push(Box::new(range));
    Ok(located?)
}

/// Burn need not give an empty tensor any buffer.
fn placeholder(gpu: &Gpu) -> wgpu::Buffer {
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: Some("an empty tensor"),
        size: 4,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    })
}
