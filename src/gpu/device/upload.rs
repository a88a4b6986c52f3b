//! Makes device tensors: empty ones, and copies of host tensors.

use super::Gpu;
use super::pool::Supply;
use crate::error::Result;
use crate::gpu::tensor::DeviceTensor;
use crate::spec::{Layout, Tensor, each_array};
use wgpu::BufferUsages;

const TENSOR_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

impl Gpu {
    /// A new tensor of zeros.
    pub fn zeros(&self, layout: Layout) -> Result<DeviceTensor> {
        Ok(self.allocate(&[("tensor", layout)])?.remove(0))
    }

    /// Copies a host tensor to the device. A broadcast view is not expanded.
    pub fn upload<'a>(&self, tensor: impl Into<Tensor<'a>>) -> Result<DeviceTensor> {
        Ok(self.upload_all(&[("tensor", tensor.into())], Supply::New)?.remove(0))
    }

    pub(crate) fn allocate(&self, layouts: &[(&'static str, Layout)]) -> Result<Vec<DeviceTensor>> {
        self.allocate_from(Supply::New, layouts)
    }

    /// Packs the tensors into few buffers, so that one dispatch can reach many of them.
    pub(crate) fn allocate_from(
        &self,
        supply: Supply<'_>,
        layouts: &[(&'static str, Layout)],
    ) -> Result<Vec<DeviceTensor>> {
        let hardware = &self.shared.hardware;
        let (alignment, room) = (hardware.alignment(), hardware.binding_bytes());
        let mut tensors = Vec::with_capacity(layouts.len());
        for (members, offsets, bytes) in
            pack(layouts, |(_, layout)| layout.bytes(), alignment, room)
        {
            let buffer =
                self.supply(supply, &format!("`{}`", members[0].0), bytes, TENSOR_USAGE)?;
            for ((_, layout), offset) in members.iter().zip(offsets) {
                let mut tensor = DeviceTensor::new(buffer.clone(), offset, layout.clone())?;
                tensor.owner = self.shared.owner.clone();
                tensors.push(tensor);
            }
        }
        Ok(tensors)
    }

    pub(crate) fn upload_all(
        &self,
        tensors: &[(&'static str, Tensor<'_>)],
        supply: Supply<'_>,
    ) -> Result<Vec<DeviceTensor>> {
        let stored: Vec<_> = tensors.iter().map(|(_, tensor)| storable(tensor)).collect();
        let layouts = tensors.iter().zip(&stored).map(|((name, tensor), stored)| {
            let strides = each_array!(&stored.0, array => array.strides());
            let stride = |(&stride, &len): (&isize, &usize)| {
                if len == 1 { 0 } else { stride.unsigned_abs() }
            };
            let strides: Vec<_> = strides.iter().zip(stored.shape()).map(stride).collect();
            Ok((*name, Layout::strided(tensor.dtype(), tensor.shape(), &strides)?))
        });
        let uploaded = self.allocate_from(supply, &layouts.collect::<Result<Vec<_>>>()?)?;
        self.write_signed("an upload", || {
            for (tensor, to) in stored.iter().zip(&uploaded) {
                let bytes: &[u8] = each_array!(&tensor.0, array => {
                    bytemuck::cast_slice(array.as_slice_memory_order().unwrap_or(&[]))
                });
                let (words, rest) = bytes.split_at(bytes.len() / 4 * 4);
                let mut last_word = rest.to_vec();
                last_word.resize(rest.len().next_multiple_of(4), 0);
                for (skip, bytes) in [(0, words), (words.len() as u64, &last_word)] {
                    if !bytes.is_empty() {
                        self.queue().write_buffer(to.buffer(), to.offset() + skip, bytes);
                    }
                }
            }
        })?;
        Ok(uploaded)
    }
}

/// The tensor's distinct elements with no gaps and the last axis adjacent, copied only if need be.
fn storable<'a>(tensor: &'a Tensor<'_>) -> Tensor<'a> {
    each_array!(tensor.without_repeats().0, array => {
        let in_order = array.as_slice_memory_order().is_some()
            && array.strides().iter().all(|&stride| stride >= 0)
            && array.strides().last().is_none_or(|&stride| stride <= 1);
        if in_order { array.into() } else { array.as_standard_layout().into_owned().into() }
    })
}

/// Groups neighbours into buffers of at most `room` bytes; a larger item gets one to itself.
/// Returns each buffer's items, their offsets and its size.
pub(crate) fn pack<T>(
    mut items: &[T],
    bytes: impl Fn(&T) -> u64,
    alignment: u64,
    room: u64,
) -> Vec<(&[T], Vec<u64>, u64)> {
    let mut buffers = Vec::new();
    while !items.is_empty() {
        let (mut offsets, mut size) = (Vec::new(), 0u64);
        for item in items {
            let offset = size.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
            let end = offset.saturating_add(bytes(item));
            if end > room && !offsets.is_empty() {
                break;
            }
            offsets.push(offset);
            size = end;
        }
        let members;
        (members, items) = items.split_at(offsets.len());
        buffers.push((members, offsets, size));
    }
    buffers
}
