//! A host tensor whose element type is known only at run time.

use super::{DType, Element, Layout};
use crate::error::{Error, Result};
use float8::F8E4M3;
use half::{bf16, f16};
use ndarray::{
    Array, Array1, ArrayBase, ArrayD, ArrayView, ArrayViewD, CowArray, CowRepr, Dimension, IxDyn,
};

/// An ndarray of any [`Element`] type, borrowed or owned.
///
/// Arrays, references to arrays, views and vectors all convert with `into()`. None is copied, so
/// strided and broadcast views stay as they are.
///
/// ```
/// use attnscope::{DType, Tensor, ndarray::array};
///
/// let mask = array![[true, false], [true, true]];
/// assert_eq!(Tensor::from(&mask).dtype(), DType::Bool);
/// assert_eq!(Tensor::from(vec![3, 5]).shape(), [2]);
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor<'a>(pub(crate) Data<'a>);

/// A `CowArray`. Naming the element type again lets the lifetime shrink, which that alias does not.
type Stored<'a, T> = ArrayBase<CowRepr<'a, T>, IxDyn, T>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Data<'a> {
    F32(Stored<'a, f32>),
    F16(Stored<'a, f16>),
    BF16(Stored<'a, bf16>),
    Bool(Stored<'a, bool>),
    I32(Stored<'a, i32>),
    I8(Stored<'a, i8>),
    FP8(Stored<'a, F8E4M3>),
}

/// Evaluates `$body` with `$array` bound to the tensor's array, whatever its type.
macro_rules! each_array {
    ($data:expr, $array:ident => $body:expr) => {{
        use $crate::spec::Data;
        match $data {
            Data::F32($array) => $body,
            Data::F16($array) => $body,
            Data::BF16($array) => $body,
            Data::Bool($array) => $body,
            Data::I32($array) => $body,
            Data::I8($array) => $body,
            Data::FP8($array) => $body,
        }
    }};
}
pub(crate) use each_array;

impl<'a> Tensor<'a> {
    /// The element type.
    pub fn dtype(&self) -> DType {
        fn of<T: Element>(_: &CowArray<'_, T, IxDyn>) -> DType {
            T::DTYPE
        }
        each_array!(&self.0, array => of(array))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        each_array!(&self.0, array => array.shape())
    }

    /// Borrows the tensor.
    pub fn view(&self) -> Tensor<'_> {
        each_array!(&self.0, array => array.view().into())
    }

    /// Copies the elements if they are borrowed.
    pub fn into_owned(self) -> Tensor<'static> {
        each_array!(self.0, array => array.into_owned().into())
    }

    /// The elements, which must be of type `T`.
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        T::view(self).ok_or_else(|| Error::argument("T", T::DTYPE, self.dtype()))
    }

    /// The elements, which must be of type `T`, copied only if they are borrowed.
    pub fn into_array<T: Element>(self) -> Result<ArrayD<T>> {
        let dtype = self.dtype();
        let array = T::unwrap(self).ok_or_else(|| Error::argument("T", T::DTYPE, dtype))?;
        Ok(array.into_owned())
    }

    /// A copy as f32, with true as 1.
    pub fn to_f32(&self) -> ArrayD<f32> {
        match &self.0 {
            Data::F32(array) => array.to_owned(),
            Data::F16(array) => array.mapv(f16::to_f32),
            Data::BF16(array) => array.mapv(bf16::to_f32),
            Data::Bool(array) => array.mapv(f32::from),
            Data::I32(array) => array.mapv(|x| x as f32),
            Data::I8(array) => array.mapv(f32::from),
            Data::FP8(array) => array.mapv(|x| x.to_f32()),
        }
    }

    /// A copy in another type, rounded to nearest. Anything but 0 becomes true.
    pub fn cast(&self, dtype: DType) -> Tensor<'static> {
        if dtype == self.dtype() {
            return self.view().into_owned();
        }
        let values = self.to_f32();
        match dtype {
            DType::F32 => values.into(),
            DType::F16 => values.mapv(f16::from_f32).into(),
            DType::BF16 => values.mapv(bf16::from_f32).into(),
            DType::Bool => values.mapv(|x| x != 0.0).into(),
            DType::I32 => values.mapv(|x| x.round() as i32).into(),
            DType::I8 => values.mapv(|x| x.round() as i8).into(),
            DType::FP8 => values.mapv(F8E4M3::from_f32).into(),
        }
    }

    /// Reorders the axes without moving data: `[0, 2, 1, 3]` turns `[B, N, H, D]` into
    /// `[B, H, N, D]`.
    pub fn permute(self, axes: &[usize]) -> Result<Tensor<'a>> {
        self.layout().permute(axes)?;
        Ok(each_array!(self.0, array => array.permuted_axes(axes).into()))
    }

    /// Keeps `range` of one axis, without moving data.
    pub fn slice(mut self, axis: usize, range: std::ops::Range<usize>) -> Result<Tensor<'a>> {
        self.layout().slice(axis, range.clone())?;
        each_array!(&mut self.0, array => {
            array.slice_axis_inplace(ndarray::Axis(axis), range.into());
        });
        Ok(self)
    }

    /// The tensor's type and shape, as if it were stored row-major.
    pub fn layout(&self) -> Layout {
        Layout::new(self.dtype(), self.shape())
    }

    /// A view in which every axis that only repeats one value has length 1.
    pub(crate) fn without_repeats(&self) -> Tensor<'_> {
        each_array!(&self.0, array => {
            let view = array.slice_each_axis(|axis| match axis.stride {
                0 => (0..axis.len.min(1)).into(),
                _ => (..).into(),
            });
            view.into()
        })
    }
}

impl<'a, T: Element, D: Dimension> From<CowArray<'a, T, D>> for Tensor<'a> {
    fn from(array: CowArray<'a, T, D>) -> Self {
        T::wrap(array.into_dyn())
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for Tensor<'a> {
    fn from(view: ArrayView<'a, T, D>) -> Self {
        CowArray::from(view).into()
    }
}

impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor<'_> {
    fn from(array: Array<T, D>) -> Self {
        CowArray::from(array).into()
    }
}

impl<'a, T: Element, S: ndarray::Data<Elem = T>, D: Dimension> From<&'a ArrayBase<S, D>>
    for Tensor<'a>
{
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

impl<T: Element> From<Vec<T>> for Tensor<'_> {
    fn from(values: Vec<T>) -> Self {
        Array1::from(values).into()
    }
}

impl<'a, T: Element> From<&'a [T]> for Tensor<'a> {
    fn from(values: &'a [T]) -> Self {
        ndarray::aview1(values).into()
    }
}

impl<'a> From<&'a Tensor<'_>> for Tensor<'a> {
    fn from(tensor: &'a Tensor<'_>) -> Self {
        tensor.view()
    }
}
