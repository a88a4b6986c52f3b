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
use std::io::{BufWriter, Write};

/// Writes a result's elements in row-major order, little-endian, as both formats store them.
fn write_elements(writer: impl Write, tensor: &Tensor<'_>) -> Result<()> {
    fn each<T: Element, const N: usize>(
        writer: impl Write,
        tensor: &Tensor<'_>,
        encode: impl Fn(T) -> [u8; N],
    ) -> Result<()> {
        let mut writer = BufWriter::with_capacity(1 << 16, writer);
        tensor.as_array::<T>()?.iter().try_for_each(|&x| writer.write_all(&encode(x)))?;
        Ok(writer.flush()?)
    }
    match tensor.dtype() {
        DType::F16 => each(writer, tensor, f16::to_le_bytes),
        DType::BF16 => each(writer, tensor, bf16::to_le_bytes),
        DType::I32 => each(writer, tensor, i32::to_le_bytes),
        _ => each(writer, tensor, f32::to_le_bytes),
    }
}
