//! The report, on layers in memory or on captures.

use crate::arrays::{Arrays, inputs};
use crate::calls::Backend;
use crate::errors::exception;
use crate::options::options;
use crate::running::run;
use attnscope::files::OutFile;
use attnscope::front_end::{self, Options};
use attnscope::report::{self, LayerInMemory, Layers, Settings};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::path::PathBuf;

#[pyclass(frozen)]
pub struct Report {
    report: report::Report,
    /// The files that were read, which saving must not replace.
    inputs: Vec<PathBuf>,
    #[pyo3(get)]
    notes: Vec<String>,
}

/// Its number, name, options and tensors.
type Layer<'py> = (usize, String, Bound<'py, PyDict>, Arrays<'py>);

#[pymethods]
impl Report {
    #[staticmethod]
    fn of_layers(
        layers: Vec<Layer<'_>>,
        names: (Option<String>, Option<Vec<String>>),
        settings: &Bound<'_, PyDict>,
        backend: &Backend,
    ) -> PyResult<Self> {
        let own = |(number, name, given, arrays): &Layer<'_>| {
            Ok(LayerInMemory {
                inputs: inputs(arrays)?.map(|tensor| tensor.view().into_owned()),
                options: Some(options(given)?),
                number: Some(*number),
                name: Some(name.clone()),
            })
        };
        let layers = layers.iter().map(own).collect::<PyResult<Vec<_>>>()?;
        let find = |_: &mut Vec<String>| Ok(Layers::from_tensors(layers)?.named(names.0, names.1));
        Self::measure(find, settings, backend)
    }

    #[staticmethod]
    fn of_files(
        paths: Vec<PathBuf>,
        settings: &Bound<'_, PyDict>,
        backend: &Backend,
    ) -> PyResult<Self> {
        let find =
            |notes: &mut Vec<String>| Layers::find(&paths, &Default::default(), |x| notes.push(x));
        Self::measure(find, settings, backend)
    }

    fn html(&self) -> String {
        self.report.html()
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        let out = OutFile::for_report(path, self.inputs.iter().map(PathBuf::as_path));
        out.and_then(|out| out.save_text(&self.report.html())).map_err(exception)
    }

    fn text(&self) -> String {
        let report = &self.report;
        format!(
            "{}\nmask: {}\n\n{}",
            report.describe_shape(),
            report.describe_masks(),
            report.findings()
        )
    }

    fn json_lines(&self) -> String {
        self.report.json_lines()
    }

    /// The lines, and whether the inputs differ.
    fn compare(&self, before: &Self) -> PyResult<(String, bool)> {
        let comparison = self.report.compare(&before.report).map_err(exception)?;
        Ok((comparison.json_lines().into(), comparison.inputs_differ))
    }
}

impl Report {
    fn measure(
        find: impl FnOnce(&mut Vec<String>) -> front_end::Result<Layers> + Send,
        settings: &Bound<'_, PyDict>,
        backend: &Backend,
    ) -> PyResult<Self> {
        let (py, given) = (settings.py(), options(settings)?);
        let settings = Settings {
            // These two describe the smaller cache, not the layers.
            options: Options { window: None, keep_first: None, ..given },
            window: given.window,
            keep_first: given.keep_first,
            target_entropy: None,
        };
        run(py, || -> front_end::Result<Self> {
            let mut notes = Vec::new();
            let layers = find(&mut notes)?;
            let inputs = layers.paths();
            let report =
                report::Report::new(layers, &settings, &backend.0, |x| notes.push(x), |_, _| {})?;
            Ok(Self { report, inputs, notes })
        })
    }
}
