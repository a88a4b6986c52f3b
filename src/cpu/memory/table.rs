//! Results: rows that are written as f32 and stored in their own type.

use super::part::LentTable;
use crate::error::{Error, Result};
use crate::spec::{DType, Element, Layout, Problem, Tensor};
use bytemuck::{Pod, Zeroable};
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
    /// How many elements `values` has room for and still lacks.
    unfilled: usize,
}

impl Table {
    /// The system zeroes pages as they are first written, so the threads share that cost.
    pub fn zeros(name: &'static str, layout: Layout) -> Result<Self> {
        let len = elements(&layout);
        let values = match layout.dtype() {
            DType::F16 => bytemuck::try_zeroed_vec(len).map(Values::F16),
            DType::BF16 => bytemuck::try_zeroed_vec(len).map(Values::BF16),
            _ => bytemuck::try_zeroed_vec(len).map(Values::F32),
        };
        let values = values.map_err(|()| Error::no_room_for(name, len))?;
        let mut table = Self { name, layout, values, unfilled: 0 };
        prefer_huge_pages(table.bytes_mut());
        Ok(table)
    }

    /// One that a grid's tasks fill with zeros, each its own part. An allocator would zero memory that
    /// it reuses on one thread, while the others wait.
    pub fn unfilled(name: &'static str, layout: Layout) -> Result<Self> {
        let len = elements(&layout);
        let mut values = match layout.dtype() {
            DType::F16 => Values::F16(Vec::new()),
            DType::BF16 => Values::BF16(Vec::new()),
            _ => Values::F32(Vec::new()),
        };
        each_type!(&mut values, values => {
            values.try_reserve_exact(len).map_err(|_| Error::no_room_for(name, len))?;
            prefer_huge_pages(values.spare_capacity_mut());
        });
        Ok(Self { name, layout, values, unfilled: len })
    }

    /// For an unfilled table that tasks will not fill whole.
    pub fn fill_now(&mut self) {
        let lacking = std::mem::take(&mut self.unfilled);
        each_type!(&mut self.values, values => values.resize(values.len() + lacking, Zeroable::zeroed()));
    }

    /// # Safety
    ///
    /// If it is unfilled, each of its rows must have been in a part of it.
    pub unsafe fn assume_filled(&mut self) {
        let lacking = std::mem::take(&mut self.unfilled);
        // SAFETY: there is room for them, and making the parts has zeroed them.
        each_type!(&mut self.values, values => unsafe { values.set_len(values.len() + lacking) });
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

    pub fn rows_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.as_floats_mut())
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
        let (name, dtype, unfilled) = (self.name, self.layout.dtype(), self.unfilled);
        if unfilled == 0 {
            return LentTable::new(name, dtype, self.bytes_mut(), rows);
        }
        each_type!(&mut self.values, values => {
            LentTable::unfilled(name, dtype, &mut values.spare_capacity_mut()[..unfilled], rows)
        })
    }
}

fn elements(layout: &Layout) -> usize {
    layout.shape().iter().fold(1, |len, &axis| len.saturating_mul(axis))
}

/// Faulting in small pages takes longer than a softmax does.
#[cfg(target_os = "linux")]
pub fn prefer_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_ptr().align_offset(HUGE_PAGE);
    let aligned = memory.get_mut(start..).unwrap_or_default();
    if let len @ 1.. = size_of_val(aligned) / HUGE_PAGE * HUGE_PAGE {
        // SAFETY: the range lies within a slice that we own, and this advice changes no contents.
        unsafe { libc::madvise(aligned.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub fn prefer_huge_pages<T>(_: &mut [T]) {}
