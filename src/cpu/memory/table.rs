//! Results: rows that are written as f32 and stored in their own type.

use crate::error::{Error, Result};
use crate::spec::{DType, Element, Layout, Problem, Tensor};
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::ArrayD;
use std::ops::Range;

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

    /// With room for a `T`, which is made of f32, in each of a problem's rows.
    pub fn of_each_row<T: Pod>(name: &'static str, problem: &Problem) -> Result<Self> {
        Self::floats(name, &problem.result_shape(size_of::<T>() / size_of::<f32>()))
    }

    /// Those of [such a table](Self::of_each_row).
    pub fn rows<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self.as_floats())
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

    /// Makes so many parts of a table that has `rows` in all. Each piece is one head's rows of a
    /// part, with that part's index, and they come in the order in which they lie.
    pub fn divide(
        &mut self,
        rows: usize,
        count: usize,
        pieces: &[(usize, Range<usize>)],
    ) -> Vec<Part<'_>> {
        let (name, dtype, row_bytes) = (self.name, self.layout.dtype(), self.bytes().len() / rows);
        let mut parts = Vec::new();
        parts.resize_with(count, || Part { name, dtype, row_bytes, heads: Vec::new() });
        let (mut rest, mut passed) = (self.bytes_mut(), 0);
        for (part, rows) in pieces {
            let own;
            (own, rest) =
                rest[(rows.start - passed) * row_bytes..].split_at_mut(rows.len() * row_bytes);
            parts[*part].heads.push(own);
            passed = rows.end;
        }
        parts
    }
}

/// Faulting in small pages takes longer than a softmax does.
#[cfg(target_os = "linux")]
pub fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = bytes.as_ptr().align_offset(HUGE_PAGE);
    let aligned = bytes.get_mut(start..).unwrap_or_default();
    if let len @ 1.. = aligned.len() / HUGE_PAGE * HUGE_PAGE {
        // SAFETY: the range lies within a slice that we own, and this advice changes no contents.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub fn prefer_huge_pages(_: &mut [u8]) {}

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

    /// Sets the first rows, in a table that has a `T` [in each](Table::of_each_row).
    pub fn write_each<T: Pod>(&mut self, rows: impl IntoIterator<Item = T>) {
        for (index, row) in rows.into_iter().enumerate() {
            self.write(index, bytemuck::cast_slice(&[row]));
        }
    }

    fn bytes_of(&mut self, row: usize) -> &mut [u8] {
        let heads = self.heads.len();
        &mut self.heads[row % heads][row / heads * self.row_bytes..][..self.row_bytes]
    }
}
