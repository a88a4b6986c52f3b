//! Results: rows that are written as f32 and stored in their own type.

use super::part::LentTable;
use crate::error::{Error, Result};
use crate::spec::{DType, Element, Layout, Problem, Tensor};
use bytemuck::Pod;
use half::{bf16, f16};
use ndarray::ArrayD;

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

    /// For tasks to write, as a table that has so many rows in all.
    pub fn lend(&mut self, rows: usize) -> LentTable<'_> {
        LentTable::new(self.name, self.layout.dtype(), self.bytes_mut(), rows)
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
