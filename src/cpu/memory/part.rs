//! The regions of a table that tasks write at the same time.

use super::buffer::Buffer;
use crate::cpu::simd::{Footprint, Matrix, Upcoming};
use crate::spec::DType;
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// A table that is lent to a pass's tasks. Each finds its own part, so no list of them is needed.
#[derive(Clone, Copy)]
pub struct LentTable<'a> {
    name: &'static str,
    dtype: DType,
    bytes: *mut u8,
    rows: usize,
    row_bytes: usize,
    /// Whether its memory is uninitialised until a part is made of it.
    is_unfilled: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: its bytes are reached only through parts, and no two of those overlap.
unsafe impl Sync for LentTable<'_> {}

/// So many rows of each of so many heads, counted in a table's rows.
#[derive(Clone, Copy)]
pub struct Extent {
    pub first: usize,
    pub rows: usize,
    pub heads: usize,
    pub head_stride: usize,
}

impl<'a> LentTable<'a> {
    pub fn new(name: &'static str, dtype: DType, bytes: &'a mut [u8], rows: usize) -> Self {
        let row_bytes = bytes.len() / rows;
        let (bytes, is_unfilled) = (bytes.as_mut_ptr(), false);
        Self { name, dtype, bytes, rows, row_bytes, is_unfilled, borrow: PhantomData }
    }

    /// Each part starts by filling its rows with zeros.
    pub fn unfilled<T: Pod>(
        name: &'static str,
        dtype: DType,
        room: &'a mut [MaybeUninit<T>],
        rows: usize,
    ) -> Self {
        assert!(room.len().is_multiple_of(rows));
        let (row_bytes, bytes) = (size_of_val(room) / rows, room.as_mut_ptr().cast());
        Self { name, dtype, bytes, rows, row_bytes, is_unfilled: true, borrow: PhantomData }
    }

    /// Adds the rows that making this part would fill.
    pub fn will_be_filled(&self, extent: Extent, upcoming: &mut Upcoming) {
        if self.is_unfilled {
            upcoming.add(Footprint {
                address: self.bytes.addr() + extent.first * self.row_bytes,
                row_bytes: extent.rows * self.row_bytes,
                stride: (extent.head_stride * self.row_bytes).cast_signed(),
                rows: extent.heads,
            });
        }
    }

    /// In an unfilled table this zeroes the rows, so a second part of them would erase the first's work.
    ///
    /// # Safety
    ///
    /// No other part that is alive may have any of these rows.
    pub unsafe fn part(self, extent: Extent) -> Part<'a> {
        let Extent { first, rows, heads, head_stride } = extent;
        assert!(heads > 0 && first + (heads - 1) * head_stride + rows <= self.rows);
        for head in (0..heads).take_while(|_| self.is_unfilled) {
            let start = (first + head * head_stride) * self.row_bytes;
            // SAFETY: the rows lie within the table, as asserted, and are this part's alone.
            unsafe { self.bytes.add(start).write_bytes(0, rows * self.row_bytes) };
        }
        Part { table: self, extent }
    }
}

/// A region of a table. Its rows are numbered as `Region::each_row` gives them.
pub struct Part<'a> {
    table: LentTable<'a>,
    extent: Extent,
}

impl Part<'_> {
    pub fn name(&self) -> &'static str {
        self.table.name
    }

    /// Takes its one row as so many rows of each of so many heads.
    pub fn divide(&mut self, heads: usize, rows: usize) {
        let (table, whole) = (&mut self.table, self.extent);
        assert!((whole.heads, whole.rows) == (1, 1) && table.row_bytes % (heads * rows) == 0);
        (table.rows, table.row_bytes) =
            (table.rows * heads * rows, table.row_bytes / (heads * rows));
        self.extent = Extent { first: whole.first * heads * rows, rows, heads, head_stride: rows };
    }

    /// It must be f32.
    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        match self.bytes_of(row) {
            [] => &mut [],
            bytes => bytemuck::cast_slice_mut(bytes),
        }
    }

    /// Gives `visit` each of the first rows, with its number. It must be f32.
    #[inline]
    pub fn each_row(&mut self, rows: usize, mut visit: impl FnMut(usize, &mut [f32])) {
        (0..rows).for_each(|row| visit(row, self.row_mut(row)));
    }

    /// Sets a row from the first of `values`.
    #[inline]
    pub fn write(&mut self, row: usize, values: &[f32]) {
        let (dtype, to) = (self.table.dtype, self.bytes_of(row));
        match dtype {
            _ if to.is_empty() => {}
            DType::F16 => narrow::<f16>(values, to),
            DType::BF16 => narrow::<bf16>(values, to),
            _ => to.copy_from_slice(&bytemuck::cast_slice(values)[..to.len()]),
        }
    }

    /// Sets each of the first rows that has a factor, to that times its row of `values`.
    #[inline]
    pub fn write_scaled(
        &mut self,
        values: Matrix<'_>,
        rows: usize,
        factor: impl Fn(usize) -> Option<f32>,
    ) {
        let is_narrow = self.table.dtype != DType::F32;
        let mut spare = Buffer::new(is_narrow.into(), values.stride);
        for row in 0..rows {
            let Some(factor) = factor(row) else { continue };
            let to = if is_narrow { &mut spare } else { self.row_mut(row) };
            let from = &values.starting_at(row, 0).values[..to.len()];
            to.iter_mut().zip(from).for_each(|(to, x)| *to = x * factor);
            if is_narrow {
                self.write(row, &spare);
            }
        }
    }

    /// Sets the first rows, in a table that has a `T` [in each](super::Table::of_each_row).
    pub fn write_each<T: Pod>(&mut self, rows: impl IntoIterator<Item = T>) {
        for (index, row) in rows.into_iter().enumerate() {
            self.write(index, bytemuck::cast_slice(&[row]));
        }
    }

    #[inline]
    fn bytes_of(&mut self, row: usize) -> &mut [u8] {
        let (Extent { first, rows, heads, head_stride }, table) = (self.extent, self.table);
        let (head, row) = if heads == 1 { (0, row) } else { (row % heads, row / heads) };
        assert!(row < rows);
        let start = (first + head * head_stride + row) * table.row_bytes;
        // SAFETY: the row is in the extent, which lies within the table and is this part's alone.
        unsafe { std::slice::from_raw_parts_mut(table.bytes.add(start), table.row_bytes) }
    }
}

fn narrow<T: Pod>(values: &[f32], to: &mut [u8])
where
    [T]: HalfFloatSliceExt,
{
    let to = bytemuck::cast_slice_mut::<_, T>(to);
    to.convert_from_f32_slice(&values[..to.len()]);
}
