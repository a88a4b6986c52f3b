//! Element types, at run time and at compile time.

use super::Tensor;
use super::tensor::Data;
use float8::F8E4M3;
use half::{bf16, f16};
use ndarray::{ArrayViewD, CowArray, IxDyn};
use std::fmt;

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// IEEE half precision. It works on devices without `SHADER_F16` too.
    F16,
    /// bfloat16.
    BF16,
    /// One byte; anything but 0 is true.
    Bool,
    /// 32-bit signed integer.
    I32,
    /// 8-bit signed integer, for `k` and `v` with a scale.
    I8,
    /// 8-bit float with 4 bits of exponent (E4M3), for `k` and `v` with a scale.
    FP8,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Bool | Self::I8 | Self::FP8 => 1,
        }
    }

    pub(crate) const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether a value is the stored number times a scale.
    pub(crate) const fn is_quantised(self) -> bool {
        matches!(self, Self::I8 | Self::FP8)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Bool => "bool",
            Self::I32 => "i32",
            Self::I8 => "i8",
            Self::FP8 => "fp8",
        })
    }
}

mod sealed {
    use super::*;

    pub trait Sealed: Sized {
        #[doc(hidden)]
        fn wrap(array: CowArray<'_, Self, IxDyn>) -> Tensor<'_>;
        #[doc(hidden)]
        fn unwrap(tensor: Tensor<'_>) -> Option<CowArray<'_, Self, IxDyn>>;
        #[doc(hidden)]
        fn view<'t>(tensor: &'t Tensor<'_>) -> Option<ArrayViewD<'t, Self>>;
    }
}

/// A Rust type that a [`Tensor`] stores as it is: the [`Float`] types, `bool`, `i32`, `i8` and
/// [`F8E4M3`].
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The same type, as a value.
    const DTYPE: DType;
}

/// A type of `q`, `k` and `v`: `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Float: Element {}

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}

macro_rules! elements {
    ($($type:ty => $variant:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$variant;
        }

        impl sealed::Sealed for $type {
            fn wrap(array: CowArray<'_, Self, IxDyn>) -> Tensor<'_> {
                Tensor(Data::$variant(array))
            }

            fn unwrap(tensor: Tensor<'_>) -> Option<CowArray<'_, Self, IxDyn>> {
                match tensor.0 {
                    Data::$variant(array) => Some(array),
                    _ => None,
                }
            }

            fn view<'t>(tensor: &'t Tensor<'_>) -> Option<ArrayViewD<'t, Self>> {
                match &tensor.0 {
                    Data::$variant(array) => Some(array.view()),
                    _ => None,
                }
            }
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, bool => Bool, i32 => I32, i8 => I8, F8E4M3 => FP8);
