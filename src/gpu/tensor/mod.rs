//! A tensor in a range of a wgpu buffer.

mod outputs;
mod owner;

pub use outputs::Outputs;
pub(crate) use outputs::{NAMES, OutputKind, check_apart, check_records};
pub(crate) use owner::Owner;

use crate::error::{Error, Result};
use crate::spec::{DType, Layout};
use std::ops::Range;

/// A strided tensor in a range of a wgpu buffer. Clones and views share the buffer.
#[derive(Clone, Debug)]
pub struct DeviceTensor {
    buffer: wgpu::Buffer,
    offset: u64,
    layout: Layout,
    pub(crate) owner: Owner,
}

impl DeviceTensor {
    /// Describes the elements that start `offset` bytes into your buffer.
    ///
    /// The buffer must be of the device that it is used on, which wgpu gives no way to check. It needs
    /// `STORAGE` usage, and `COPY_SRC` to be downloaded. Any offset that is a multiple of the
    /// element size works. Kernels are fastest when the last axis has stride 1, and its length, the
    /// offset and the other strides are multiples of four elements.
    pub fn new(buffer: wgpu::Buffer, offset: u64, layout: Layout) -> Result<Self> {
        if !buffer.usage().contains(wgpu::BufferUsages::STORAGE) {
            return Err(Error::argument(
                "buffer",
                format!("{:?}", buffer.usage()),
                "STORAGE usage",
            ));
        }
        let size = layout.dtype().size() as u64;
        if !offset.is_multiple_of(size) {
            return Err(Error::argument(
                "offset",
                offset,
                format!("a multiple of {size} for {layout}"),
            ));
        }
        // Shaders address whole words.
        let end =
            offset.saturating_add(layout.bytes()).checked_next_multiple_of(4).unwrap_or(u64::MAX);
        if end > buffer.size() {
            let expected = format!("at least {end} for {layout} at offset {offset}");
            return Err(Error::argument("buffer", format!("{} bytes", buffer.size()), expected));
        }
        Ok(Self { buffer, offset, layout, owner: Owner::default() })
    }

    /// The buffer that holds it.
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.buffer
    }

    /// Where its first element lies, in bytes.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Its type, shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// A view with the axes reordered: `[0, 2, 1, 3]` turns `[B, N, H, D]` into `[B, H, N, D]`.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.permute(axes)?, ..self.clone() })
    }

    /// A view of `range` of one axis.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (layout, skipped) = self.layout.slice(axis, range)?;
        Ok(Self { offset: self.offset + skipped, layout, ..self.clone() })
    }

    /// A view of one index of the last axis, as another type of the same size.
    pub(crate) fn column(&self, index: usize, dtype: DType) -> Result<Self> {
        let last = self.layout.shape().len().saturating_sub(1);
        let part = self.slice(last, index..index + 1)?;
        let (shape, strides) = (part.layout.shape(), part.layout.strides());
        Ok(Self { layout: Layout::strided(dtype, &shape[..last], &strides[..last])?, ..part })
    }

    pub(crate) fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.layout.bytes()
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (a, b) = (self.bytes(), other.bytes());
        self.buffer == other.buffer && a.start.max(b.start) < a.end.min(b.end)
    }
}

impl AsRef<Layout> for DeviceTensor {
    fn as_ref(&self) -> &Layout {
        &self.layout
    }
}

impl From<&DeviceTensor> for DeviceTensor {
    fn from(tensor: &DeviceTensor) -> Self {
        tensor.clone()
    }
}
