//! NumPy's arrays as tensors and back, with no copy. NumPy lacks bf16 and fp8, so their bits go as
//! uint16 and uint8.

use attnscope::float8::F8E4M3;
use attnscope::half::{bf16, f16};
use attnscope::ndarray::{ArrayD, ArrayViewD};
use attnscope::{DType, Element, Inputs, Output, Tensor};
use bytemuck::Pod;
use numpy::{IntoPyArray, PyArrayMethods, PyReadonlyArrayDyn};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::collections::HashMap;

#[derive(FromPyObject)]
pub enum Array<'py> {
    F32(PyReadonlyArrayDyn<'py, f32>),
    BF16(PyReadonlyArrayDyn<'py, u16>),
    Bool(PyReadonlyArrayDyn<'py, bool>),
    I32(PyReadonlyArrayDyn<'py, i32>),
    F16(PyReadonlyArrayDyn<'py, f16>),
    I8(PyReadonlyArrayDyn<'py, i8>),
    FP8(PyReadonlyArrayDyn<'py, u8>),
}

pub type Arrays<'py> = HashMap<String, Array<'py>>;

impl Array<'_> {
    fn tensor(&self) -> Tensor<'_> {
        match self {
            Self::F32(array) => array.as_array().into(),
            Self::F16(array) => array.as_array().into(),
            Self::BF16(bits) => view_as::<_, bf16>(bits.as_array()).into(),
            Self::Bool(array) => array.as_array().into(),
            Self::I32(array) => array.as_array().into(),
            Self::I8(array) => array.as_array().into(),
            Self::FP8(bits) => view_as::<_, F8E4M3>(bits.as_array()).into(),
        }
    }
}

fn view_as<Bits: Pod, T: Pod>(bits: ArrayViewD<'_, Bits>) -> ArrayViewD<'_, T> {
    const { assert!(size_of::<Bits>() == size_of::<T>() && align_of::<Bits>() == align_of::<T>()) };
    // SAFETY: the two types have one layout, and any bits are a value of `T`. The borrow is kept.
    unsafe { bits.raw_view().cast::<T>().deref_into_view() }
}

pub fn inputs<'a>(arrays: &'a Arrays<'_>) -> PyResult<Inputs<Tensor<'a>>> {
    let mut inputs = Inputs::default();
    for (name, array) in arrays {
        let unknown = || PyTypeError::new_err(format!("no tensor is named `{name}`"));
        *inputs.field_mut(name).ok_or_else(unknown)? = Some(array.tensor());
    }
    Ok(inputs)
}

pub fn results(py: Python<'_>, output: Output) -> PyResult<Bound<'_, PyDict>> {
    fn own<T: Element>(tensor: Tensor<'_>) -> ArrayD<T> {
        tensor.into_array().expect("its own type")
    }
    let results = PyDict::new(py);
    for (name, tensor) in output.into_tensors() {
        let array = match tensor.dtype() {
            DType::F16 => own::<f16>(tensor).into_pyarray(py).into_any(),
            DType::BF16 => {
                let array = own::<bf16>(tensor);
                let shape = array.shape().to_vec();
                let bits: Vec<u16> =
                    bytemuck::cast_vec(array.into_flat().into_raw_vec_and_offset().0);
                bits.into_pyarray(py).reshape(shape)?.into_any()
            }
            DType::I32 => own::<i32>(tensor).into_pyarray(py).into_any(),
            _ => own::<f32>(tensor).into_pyarray(py).into_any(),
        };
        results.set_item(name, array)?;
    }
    Ok(results)
}
