//! Each head's totals over many calls, and the collapse monitor that reads them.

use crate::errors::exception;
use crate::options::read;
use attnscope::analysis::{AlertKind, CollapseMonitor, CollapseRule};
use attnscope::ndarray::{Axis, Zip};
use attnscope::{HeadTotals, RowFigures};
use numpy::{PyReadonlyArray2, PyReadonlyArray3};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Those of a layer's heads.
#[pyclass]
pub struct Totals(Vec<HeadTotals>);

#[pymethods]
impl Totals {
    #[new]
    fn new(heads: usize) -> Self {
        Self(vec![HeadTotals::default(); heads])
    }

    /// The statistics are in the order of a row's figures, and `is_real` is `[B, Nq]`.
    fn add(
        &mut self,
        statistics: [PyReadonlyArray3<'_, f32>; 5],
        is_real: PyReadonlyArray2<'_, bool>,
        has_sink: bool,
    ) -> PyResult<()> {
        self.check_heads(statistics[0].as_array().len_of(Axis(1)))?;
        for (head, totals) in self.0.iter_mut().enumerate() {
            let [a, b, c, d, e] =
                statistics.each_ref().map(|all| all.as_array().index_axis_move(Axis(1), head));
            Zip::from(is_real.as_array()).and(a).and(b).and(c).and(d).and(e).for_each(
                |&is_real, &entropy, &visible_keys, &max_logit, &sink_mass, &prefix_mass| {
                    if is_real {
                        totals.add(RowFigures {
                            entropy,
                            visible_keys,
                            max_logit,
                            sink_mass,
                            prefix_mass,
                            has_sink,
                        });
                    }
                },
            );
        }
        Ok(())
    }

    fn to_lists(&self) -> Vec<[f64; 9]> {
        self.0.iter().map(|totals| totals.to_array()).collect()
    }

    fn join_lists(&mut self, other: Vec<[f64; 9]>) -> PyResult<()> {
        self.check_heads(other.len())?;
        self.0
            .iter_mut()
            .zip(other)
            .for_each(|(own, x)| *own = own.join(HeadTotals::from_array(x)));
        Ok(())
    }

    fn summaries<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let of_head = |totals: &HeadTotals| {
            let (summary, fields) = (totals.summary(), PyDict::new(py));
            macro_rules! set {
                ($($field:ident),*) => { $(fields.set_item(stringify!($field), summary.$field)?;)* };
            }
            set!(queries, mean_entropy, least_entropy, entropy_share, mean_width);
            set!(max_logit, sink_mass, prefix_mass);
            Ok(fields)
        };
        self.0.iter().map(of_head).collect()
    }
}

impl Totals {
    fn check_heads(&self, found: usize) -> PyResult<()> {
        if found == self.0.len() {
            return Ok(());
        }
        Err(PyValueError::new_err(format!("a layer of {} heads now has {found}", self.0.len())))
    }
}

#[pyclass]
pub struct Monitor(CollapseMonitor);

#[pymethods]
impl Monitor {
    #[new]
    fn new(thresholds: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut rule = CollapseRule::new();
        for (name, value) in thresholds {
            let name: String = name.extract()?;
            macro_rules! one_of {
                ($($setting:ident),*) => {
                    match name.as_str() {
                        $(stringify!($setting) => rule.$setting(read(&name, &value)?),)*
                        _ => return Err(PyTypeError::new_err(format!("no threshold is named `{name}`"))),
                    }
                };
            }
            rule = one_of!(
                fall,
                least_fall,
                level_steps,
                saturated_share,
                growth_steps,
                saturated_logit,
                uniform_share,
                uniform_steps,
                quiet_steps,
                spans
            );
        }
        CollapseMonitor::new(rule).map(Self).map_err(exception)
    }

    /// The head, kind and sentence of each alert.
    fn observe(
        &mut self,
        step: u64,
        layer: usize,
        totals: &Totals,
    ) -> PyResult<Vec<(usize, &'static str, String)>> {
        let summaries = Vec::from_iter(totals.0.iter().map(HeadTotals::summary));
        let alerts = self.0.observe(step, layer, &summaries).map_err(exception)?;
        let name = |kind| match kind {
            AlertKind::Fall { .. } => "fall",
            AlertKind::Saturated { .. } => "saturated",
            AlertKind::Uniform { .. } => "uniform",
            AlertKind::NonFinite => "non_finite",
            _ => "other",
        };
        Ok(alerts.iter().map(|alert| (alert.head, name(alert.kind), alert.to_string())).collect())
    }

    fn to_csv(&self) -> String {
        self.0.to_csv()
    }

    fn to_svg(&self) -> String {
        self.0.to_svg()
    }
}
