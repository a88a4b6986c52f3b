//! Reads rows of a tensor of any type and strides as f32.

use super::buffer::Buffer;
use crate::cpu::simd::{Footprint, padded, prefetch_all};
use crate::spec::{Element, Tensor, each_array};
use float8::F8E4M3;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::{ArrayBase, ArrayView, ArrayView2, ArrayView3, ArrayViewD, Axis, Ix3, Ix4, ViewRepr};
use std::ops::Range;

/// An `ArrayView` whose lifetime can shrink.
type Borrowed<'a, T, D> = ArrayBase<ViewRepr<&'a T>, D, T>;

/// One sequence's part of a tensor: heads, rows and columns. With four axes it has every sequence.
#[derive(Clone, Copy)]
pub enum View<'a, D = Ix3> {
    F32(Borrowed<'a, f32, D>),
    F16(Borrowed<'a, f16, D>),
    BF16(Borrowed<'a, bf16, D>),
    Bool(Borrowed<'a, bool, D>),
    I32(Borrowed<'a, i32, D>),
    I8(Borrowed<'a, i8, D>),
    FP8(Borrowed<'a, F8E4M3, D>),
}

macro_rules! each_view {
    ($view:expr, $name:ident => $body:expr) => {
        match $view {
            View::F32($name) => $body,
            View::F16($name) => $body,
            View::BF16($name) => $body,
            View::Bool($name) => $body,
            View::I32($name) => $body,
            View::I8($name) => $body,
            View::FP8($name) => $body,
        }
    };
}

pub(super) use each_view;

pub trait Stored: Element {
    fn wrap<D>(view: ArrayView<'_, Self, D>) -> View<'_, D>;

    fn widen(self) -> f32;

    fn widen_all(from: &[Self], to: &mut [f32]) {
        to.iter_mut().zip(from).for_each(|(to, x)| *to = x.widen());
    }
}

macro_rules! stored {
    ($($type:ty => $variant:ident, $widen:expr $(, $widen_all:expr)?;)*) => {$(
        impl Stored for $type {
            fn wrap<D>(view: ArrayView<'_, Self, D>) -> View<'_, D> {
                View::$variant(view)
            }

            fn widen(self) -> f32 {
                $widen(self)
            }

            $(fn widen_all(from: &[Self], to: &mut [f32]) {
                $widen_all(from, to);
            })?
        }
    )*};
}

stored! {
    f32 => F32, std::convert::identity;
    f16 => F16, f16::to_f32, <[f16]>::convert_to_f32_slice;
    bf16 => BF16, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16);
    bool => Bool, f32::from;
    i32 => I32, |x| x as f32;
    i8 => I8, f32::from;
    F8E4M3 => FP8, |x: F8E4M3| x.to_f32();
}

impl<'a> View<'a, Ix4> {
    /// Axes that the tensor lacks have length 1.
    pub fn whole(tensor: &'a Tensor<'_>) -> Self {
        each_array!(&tensor.0, array => {
            Stored::wrap(with_rank(array.view(), 4).into_dimensionality().expect("four axes"))
        })
    }
}

impl<'a> View<'a> {
    /// One sequence of a tensor that broadcasts to `batch_shape` and three more axes. Axes of length
    /// 1 stay so, since on a 32-bit target ndarray could not count the broadcast elements.
    pub fn new(tensor: &'a Tensor<'_>, batch_shape: &[usize], batch: usize) -> Self {
        fn select<'v, T: Stored>(
            view: ArrayViewD<'v, T>,
            batch_shape: &[usize],
            mut batch: usize,
        ) -> View<'v> {
            // The usual rank is far quicker to index once it is a constant.
            if let ([_], &[sequences, ..], 4) = (batch_shape, view.shape(), view.ndim()) {
                let view = view.into_dimensionality::<Ix4>().expect("four axes");
                let index = broadcast(batch % batch_shape[0], sequences);
                return <T as Stored>::wrap(view.index_axis_move(Axis(0), index));
            }
            let mut view = with_rank(view, batch_shape.len() + 3);
            for (axis, len) in batch_shape.iter().enumerate().rev() {
                let index = broadcast(batch % len, view.shape()[axis]);
                (view, batch) = (view.index_axis_move(Axis(axis), index), batch / len);
            }
            <T as Stored>::wrap(view.into_dimensionality().expect("three axes are left"))
        }
        each_array!(&tensor.0, array => select(array.view(), batch_shape, batch))
    }

    pub fn shape(&self) -> [usize; 3] {
        each_view!(self, view => view.dim().into())
    }

    /// Fills `to` with a row's elements from column `first` on.
    pub fn read(&self, head: usize, row: usize, first: usize, to: &mut [f32]) {
        let [heads, rows, columns] = self.shape();
        if columns == 1 {
            return to.fill(self.at(head, row, 0));
        }
        each_view!(*self, view => {
            if let Some(all) = view.to_slice() {
                let start = (broadcast(head, heads) * rows + broadcast(row, rows)) * columns;
                return Stored::widen_all(&all[start..][..columns][first..][..to.len()], to);
            }
            let of_head = view.index_axis_move(Axis(0), broadcast(head, heads));
            let row = of_head.index_axis_move(Axis(0), broadcast(row, rows));
            match row.to_slice() {
                Some(row) => Stored::widen_all(&row[first..first + to.len()], to),
                None => (first..).zip(to).for_each(|(column, to)| *to = row[column].widen()),
            }
        });
    }

    /// Starts to fetch a row that will soon be read.
    pub fn ask_for(&self, head: usize, row: usize) {
        each_view!(*self, view => {
            let row = view.index_axis_move(Axis(0), head).index_axis_move(Axis(0), row);
            row.to_slice().into_iter().for_each(prefetch_all);
        });
    }

    /// None unless each row's elements lie side by side.
    pub fn footprint(&self, head: usize, rows: Range<usize>) -> Option<Footprint> {
        each_view!(self, view => footprint_of(rows_of(view, head, rows)))
    }

    pub fn at(&self, head: usize, row: usize, column: usize) -> f32 {
        let [heads, rows, columns] = self.shape();
        let at = [broadcast(head, heads), broadcast(row, rows), broadcast(column, columns)];
        each_view!(self, view => view[at].widen())
    }

    /// Rows of `columns` elements, padded with zeros.
    pub fn rows(&self, head: usize, rows: Range<usize>, columns: usize) -> Buffer {
        fn widen<T: Stored>(from: ArrayView2<'_, T>, to: &mut [f32], stride: usize) {
            if let Some(all) = from.to_slice().filter(|_| from.ncols() == stride) {
                return T::widen_all(all, &mut to[..all.len()]);
            }
            for (from, to) in from.rows().into_iter().zip(to.chunks_mut(stride)) {
                let (to, padding) = to.split_at_mut(from.len());
                padding.fill(0.0);
                match from.to_slice() {
                    Some(from) => T::widen_all(from, to),
                    None => to.iter_mut().zip(from).for_each(|(to, x)| *to = x.widen()),
                }
            }
        }
        let mut to = Buffer::new(rows.len(), padded(columns));
        each_view!(self, view => widen(rows_of(view, head, rows), &mut to, padded(columns)));
        to
    }
}

pub fn footprint_of<T>(rows: ArrayView2<'_, T>) -> Option<Footprint> {
    (rows.stride_of(Axis(1)) == 1).then(|| Footprint {
        address: rows.as_ptr().addr(),
        row_bytes: rows.ncols() * size_of::<T>(),
        stride: rows.stride_of(Axis(0)).wrapping_mul(size_of::<T>().cast_signed()),
        rows: rows.nrows(),
    })
}

pub fn rows_of<'v, T>(
    view: &ArrayView3<'v, T>,
    head: usize,
    rows: Range<usize>,
) -> ArrayView2<'v, T> {
    let (up_to_end, _) = view.index_axis_move(Axis(0), head).split_at(Axis(0), rows.end);
    up_to_end.split_at(Axis(0), rows.start).1
}

fn with_rank<T>(mut view: ArrayViewD<'_, T>, rank: usize) -> ArrayViewD<'_, T> {
    while view.ndim() < rank {
        view.insert_axis_inplace(Axis(0));
    }
    view
}

pub fn broadcast(index: usize, len: usize) -> usize {
    if len == 1 { 0 } else { index }
}
