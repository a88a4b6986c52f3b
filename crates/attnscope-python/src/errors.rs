//! The library's errors as Python's exceptions, with the same messages.

use attnscope::Error;
use attnscope::front_end::{self, ErrorKind};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use std::io;

pub fn exception(error: impl Into<front_end::Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Io(cause) => io::Error::new(cause.kind(), message).into(),
        ErrorKind::NoRoom(_) | ErrorKind::Call(Error::OutOfMemory { .. }) => {
            PyMemoryError::new_err(message)
        }
        ErrorKind::Call(Error::NoAdapter { .. } | Error::Device { .. }) => {
            PyRuntimeError::new_err(message)
        }
        _ => PyValueError::new_err(message),
    }
}
