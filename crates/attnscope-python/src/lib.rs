//! `attnscope._native`: the library's calls on NumPy's arrays. The Python package is its only user,
//! and `_native.pyi` there lists what it has.

mod arrays;
mod calls;
mod errors;
mod functions;
mod options;
mod report;
mod running;
mod summaries;

use pyo3::prelude::*;
use std::ffi::OsString;

#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| attnscope::cli::main(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("TENSORS", attnscope::Inputs::<()>::NAMES.to_vec())?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(running::note_fork, module)?)?;
    module.add_function(wrap_pyfunction!(options::statistics, module)?)?;
    module.add_class::<calls::Backend>()?;
    module.add_class::<calls::Partial>()?;
    module.add_class::<options::Attention>()?;
    module.add_class::<report::Report>()?;
    module.add_class::<summaries::Monitor>()?;
    module.add_class::<summaries::Totals>()
}
