//! Results and cached tokens: rows that are written as f32 and stored in their own type.

use super::view::{Stored, View};
use crate::error::{Error, Result};
use crate::spec::{DType, Element, Layout, Tensor};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::{ArrayD, ArrayView3};

enum Values {
    F32(Vec<f32>),
    F16(Vec<f16>),
    BF16(Vec<bf16>),
}

macro_rules! each_type {
    ($values:expr, $name:ident => $body:expr) => {
        match $values {
            Values::F32($name) => $body,
            Values::F16($name) => $body,
            Values::BF16($name) => $body,
        }
    };
}

/// A row-major tensor.
pub struct Table {
    pub name: &'static str,
    layout: Layout,
    values: Values,
}

impl Table {
    /// The system zeroes pages as they are first written, so the threads share that cost.
    pub fn zeros(name: &'static str, layout: Layout) -> Result<Self> {
        let len = layout.shape().iter().fold(1usize, |len, &axis| len.saturating_mul(axis));
        let values = match layout.dtype() {
            DType::F16 => bytemuck::try_zeroed_vec(len).map(Values::F16),
            DType::BF16 => bytemuck::try_zeroed_vec(len).map(Values::BF16),
            _ => bytemuck::try_zeroed_vec(len).map(Values::F32),
        };
        let mut table =
            Self { name, layout, values: values.map_err(|()| Error::no_room_for(name, len))? };
        prefer_huge_pages(table.bytes_mut());
        Ok(table)
    }

    pub fn floats(name: &'static str, shape: &[usize]) -> Result<Self> {
        Self::zeros(name, Layout::new(DType::F32, shape))
    }

    pub fn is_empty(&self) -> bool {
        self.layout.bytes() == 0
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// It must be f32.
    pub fn as_floats(&self) -> &[f32] {
        each_type!(&self.values, values => bytemuck::cast_slice(values))
    }

    pub fn as_floats_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    pub fn bytes(&self) -> &[u8] {
        each_type!(&self.values, values => bytemuck::cast_slice(values))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        each_type!(&mut self.values, values => bytemuck::cast_slice_mut(values))
    }

    /// Some rows of each head of one sequence. It must have four axes.
    pub fn view(&self, batch: usize, rows: std::ops::Range<usize>) -> View<'_> {
        let shape: [usize; 3] = self.shape()[1..].try_into().expect("four axes");
        let len: usize = shape.iter().product();
        each_type!(&self.values, values => {
            let all = ArrayView3::from_shape(shape, &values[batch * len..][..len]).expect("sized from the shape");
            Stored::wrap(all.slice_move(ndarray::s![.., rows, ..]))
        })
    }

    /// An i32 table holds each number's bits.
    pub fn into_tensor(self) -> (&'static str, Tensor<'static>) {
        fn array<T: Element>(shape: &[usize], values: Vec<T>) -> Tensor<'static> {
            ArrayD::from_shape_vec(shape, values).expect("sized from the shape").into()
        }
        let tensor = match (self.layout.dtype(), self.values) {
            (DType::I32, Values::F32(bits)) => {
                array::<i32>(self.layout.shape(), bytemuck::cast_vec(bits))
            }
            (_, values) => each_type!(values, values => array(self.layout.shape(), values)),
        };
        (self.name, tensor)
    }

    /// Parts of `heads_at_once` of its `heads`, and `at_once` of each one's `rows`, in row-major order.
    pub fn divide(
        &mut self,
        heads: usize,
        heads_at_once: usize,
        rows: usize,
        at_once: usize,
    ) -> Vec<Part<'_>> {
        let (name, dtype, down) = (self.name, self.layout.dtype(), rows.div_ceil(at_once));
        let row_bytes = self.bytes().len() / (heads * rows);
        let mut parts = Vec::new();
        parts.resize_with(heads / heads_at_once * down, || Part {
            name,
            dtype,
            row_bytes,
            heads: Vec::new(),
        });
        for (head, bytes) in self.bytes_mut().chunks_mut((rows * row_bytes).max(1)).enumerate() {
            let own = parts[head / heads_at_once * down..].iter_mut();
            own.zip(bytes.chunks_mut(at_once * row_bytes))
                .for_each(|(part, bytes)| part.heads.push(bytes));
        }
        parts
    }
}

/// Faulting in small pages takes longer than a softmax does.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = bytes.as_ptr().align_offset(HUGE_PAGE);
    let aligned = bytes.get_mut(start..).unwrap_or_default();
    if let len @ 1.. = aligned.len() / HUGE_PAGE * HUGE_PAGE {
        // SAFETY: the range lies within a slice that we own, and this advice changes no contents.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_: &mut [u8]) {}

/// A region of a table. Its rows are numbered as `Region::each_row` gives them.
pub struct Part<'a> {
    pub name: &'static str,
    dtype: DType,
    row_bytes: usize,
    heads: Vec<&'a mut [u8]>,
}

impl Part<'_> {
    pub fn columns(&self) -> usize {
        self.row_bytes / self.dtype.size()
    }

    /// It must be f32.
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        if self.row_bytes == 0 { &mut [] } else { bytemuck::cast_slice_mut(self.bytes_of(row)) }
    }

    /// Sets a row from the first of `values`.
    pub fn write(&mut self, row: usize, values: &[f32]) {
        let values = &values[..self.columns()];
        match self.dtype {
            DType::F16 => bytemuck::cast_slice_mut::<_, f16>(self.bytes_of(row))
                .convert_from_f32_slice(values),
            DType::BF16 => bytemuck::cast_slice_mut::<_, bf16>(self.bytes_of(row))
                .convert_from_f32_slice(values),
            _ => self.row_mut(row).copy_from_slice(values),
        }
    }

    fn bytes_of(&mut self, row: usize) -> &mut [u8] {
        let heads = self.heads.len();
        &mut self.heads[row % heads][row / heads * self.row_bytes..][..self.row_bytes]
    }
}
