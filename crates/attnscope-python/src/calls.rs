//! The calls of a backend.

use crate::arrays::{Arrays, inputs, results};
use crate::errors::exception;
use crate::options::Attention;
use crate::running::run;
use attnscope::front_end::{AnyBackend, TargetEntropy};
use attnscope::{Measure, Output};
use numpy::{IntoPyArray, PyArrayDyn};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

#[pyclass(frozen)]
pub struct Backend(pub AnyBackend);

#[pyclass(frozen)]
pub struct Partial(attnscope::Partial);

/// The results by name, the backend and the kernel.
type Results<'py> = (Bound<'py, PyDict>, String, String);
type Floats<'py> = Bound<'py, PyArrayDyn<f32>>;

#[pymethods]
impl Backend {
    #[new]
    fn new(py: Python<'_>, flags: Vec<String>) -> PyResult<Self> {
        py.detach(|| attnscope::cli::backend(&flags)).map(Self).map_err(exception)
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        attention: &Attention,
        arrays: Arrays<'py>,
    ) -> PyResult<Results<'py>> {
        let inputs = inputs(&arrays)?;
        described(py, run(py, || attention.0.run(self.0.as_dyn(), &inputs))?)
    }

    /// Each row's temperature, and how many rows cannot reach the target.
    fn solve_temperature<'py>(
        &self,
        py: Python<'py>,
        attention: &Attention,
        arrays: Arrays<'py>,
        target: f32,
    ) -> PyResult<(Floats<'py>, usize)> {
        let mut inputs = inputs(&arrays)?;
        let search =
            run(py, || TargetEntropy::solve(target, &attention.0, self.0.as_dyn(), &mut inputs))?;
        let temperature = inputs.temperature.expect("it was solved").into_array();
        Ok((temperature.map_err(exception)?.into_pyarray(py), search.unreached))
    }

    fn pooled_weights<'py>(
        &self,
        py: Python<'py>,
        attention: &Attention,
        arrays: Arrays<'py>,
        cells: [usize; 2],
    ) -> PyResult<Floats<'py>> {
        self.measure(
            py,
            attention,
            arrays,
            &Measure::PooledWeights { rows: cells[0], columns: cells[1] },
        )
    }

    fn total_variation<'py>(
        &self,
        py: Python<'py>,
        attention: &Attention,
        arrays: Arrays<'py>,
        other: &Attention,
    ) -> PyResult<Floats<'py>> {
        self.measure(py, attention, arrays, &Measure::TotalVariation(other.0.clone()))
    }

    fn partial(
        &self,
        py: Python<'_>,
        attention: &Attention,
        arrays: Arrays<'_>,
        first_key: usize,
        total_keys: usize,
    ) -> PyResult<Partial> {
        let inputs = inputs(&arrays)?;
        run(py, || attention.0.partial(self.0.as_dyn(), &inputs, first_key, total_keys))
            .map(Partial)
    }

    fn merge(&self, py: Python<'_>, parts: Vec<PyRef<'_, Partial>>) -> PyResult<Partial> {
        let parts = Vec::from_iter(parts.iter().map(|part| part.0.clone()));
        run(py, || attnscope::merge(self.0.as_dyn(), &parts)).map(Partial)
    }

    fn finish<'py>(
        &self,
        py: Python<'py>,
        parts: Vec<PyRef<'_, Partial>>,
    ) -> PyResult<Results<'py>> {
        let parts = Vec::from_iter(parts.iter().map(|part| part.0.clone()));
        described(py, run(py, || attnscope::finish(self.0.as_dyn(), &parts))?)
    }
}

impl Backend {
    fn measure<'py>(
        &self,
        py: Python<'py>,
        attention: &Attention,
        arrays: Arrays<'py>,
        what: &Measure,
    ) -> PyResult<Floats<'py>> {
        let inputs = inputs(&arrays)?;
        Ok(run(py, || attention.0.measure(self.0.as_dyn(), &inputs, what))?.into_pyarray(py))
    }
}

#[pymethods]
impl Partial {
    fn keys(&self) -> Vec<(usize, usize)> {
        self.0.keys().iter().map(|keys| (keys.start, keys.end)).collect()
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn other_from_bytes(&self, bytes: &[u8]) -> PyResult<Self> {
        self.0.other_from_bytes(bytes).map(Self).map_err(exception)
    }
}

fn described(py: Python<'_>, output: Output) -> PyResult<Results<'_>> {
    let (backend, kernel) = (output.backend().into(), output.kernel().into());
    Ok((results(py, output)?, backend, kernel))
}
