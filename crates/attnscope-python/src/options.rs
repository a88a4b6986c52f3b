//! A call's settings, from keywords that have the names of the command line's flags.

use crate::errors::exception;
use crate::functions::{self, Step};
use attnscope::front_end::Options;
use attnscope::{Gradients, Stats};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen)]
pub struct Attention(pub attnscope::Attention);

#[pymethods]
impl Attention {
    #[new]
    fn new(given: &Bound<'_, PyDict>, score: Vec<Step>, mask: Vec<Step>) -> PyResult<Self> {
        let mut attention = options(given)?.attention();
        if !score.is_empty() {
            attention =
                attention.score_mod(|s, b, h, i, j| functions::score(&score, s, [b, h, i, j]));
        }
        if !mask.is_empty() {
            attention = attention.mask_mod(|b, h, i, j| functions::mask(&mask, [b, h, i, j]));
        }
        Ok(Self(attention))
    }
}

pub fn options(given: &Bound<'_, PyDict>) -> PyResult<Options> {
    let mut options = Options::default();
    for (name, value) in given {
        let name: String = name.extract()?;
        let (name, value) = (name.as_str(), &value);
        match name {
            "causal" => options.causal = value.is_truthy()?,
            "softmax1" => options.softmax1 = value.is_truthy()?,
            "lookahead" => options.lookahead = read(name, value)?,
            "window" => options.window = read(name, value)?,
            "keep_first" => options.keep_first = read(name, value)?,
            "query_offset" => options.query_offset = read(name, value)?,
            "scale" => options.scale = read(name, value)?,
            "softcap" => options.softcap = read(name, value)?,
            "temperature" => options.temperature = read(name, value)?,
            "prefix" => options.prefix = read(name, value)?,
            "top" => options.top = read(name, value)?,
            "dropout" => options.dropout = read(name, value)?,
            "seed" => options.seed = read(name, value)?,
            "stats" => {
                options.stats = Some(read::<String>(name, value)?.parse().map_err(exception)?)
            }
            "gradients" => {
                let gradients = read::<String>(name, value)?.parse::<Gradients>();
                options.gradients = Some(gradients.map_err(exception)?);
            }
            _ => {
                return Err(PyTypeError::new_err(format!("no option or tensor is named `{name}`")));
            }
        }
    }
    if options.causal && options.lookahead.is_some() {
        return Err(PyValueError::new_err("`causal` is a `lookahead` of 0, so give only one"));
    }
    Ok(options)
}

/// With an error that names the keyword.
pub fn read<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract().map_err(|error: T::Error| {
        let (py, error): (_, PyErr) = (value.py(), error.into());
        if error.is_instance_of::<PyOverflowError>(py) {
            PyValueError::new_err(format!("`{name}`: found {value}, which is out of its range"))
        } else {
            PyTypeError::new_err(format!("`{name}`: {}", error.value(py)))
        }
    })
}

/// The names in such a text as `"entropy,lse"`, and those of them that have a value for each key.
#[pyfunction]
pub fn statistics(text: &str) -> PyResult<[Vec<&'static str>; 2]> {
    let stats: Stats = text.parse().map_err(exception)?;
    Ok([stats, stats.per_key()].map(|some| some.names().collect()))
}
