//! Tensor files: `.safetensors`, `.npz` and `.npy`.

mod destination;
mod npy;
mod npz;
mod out_file;
mod safetensors;
mod source;
mod stored;

pub use destination::Destination;
pub use out_file::OutFile;
pub use source::{Archive, Source, split_name};
pub use stored::Stored;

use anyhow::Result;
use attnscope::half::{bf16, f16};
use attnscope::{DType, Element, Tensor};

/// A result's elements in row-major order, little-endian, as both formats store them.
fn to_bytes(tensor: &Tensor<'_>) -> Result<Vec<u8>> {
    fn each<T: Element, const N: usize>(
        tensor: &Tensor<'_>,
        encode: fn(T) -> [u8; N],
    ) -> Result<Vec<u8>> {
        let elements: Vec<_> = tensor.as_array::<T>()?.iter().map(|&x| encode(x)).collect();
        Ok(elements.into_flattened())
    }
    match tensor.dtype() {
        DType::F16 => each(tensor, f16::to_le_bytes),
        DType::BF16 => each(tensor, bf16::to_le_bytes),
        DType::I32 => each(tensor, i32::to_le_bytes),
        _ => each(tensor, f32::to_le_bytes),
    }
}
