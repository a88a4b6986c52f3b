//! A call, and the figures that follow from its results.

use attnscope::ndarray::ArrayD;
use attnscope::{Attention, Backend, Inputs, Measure, Result, Tensor};

pub struct Experiment {
    pub title: String,
    pub attention: Attention,
    pub inputs: Inputs<Tensor<'static>>,
    pub figures: Vec<Figure>,
}

pub struct Figure {
    pub name: String,
    /// What NumPy gave.
    pub expected: f64,
    /// How far rounding, or other random draws, may move it.
    pub bound: f64,
    source: Source,
    reduce: Box<dyn Fn(ArrayD<f64>) -> f64>,
}

pub enum Source {
    Statistic(&'static str),
    Measure(Measure),
}

impl Figure {
    /// The mean of a statistic.
    pub fn mean(statistic: &'static str, expected: f64) -> Self {
        Self::new(statistic, Source::Statistic(statistic), expected, mean)
    }

    pub fn new(
        name: impl Into<String>,
        source: Source,
        expected: f64,
        reduce: impl Fn(ArrayD<f64>) -> f64 + 'static,
    ) -> Self {
        // Half a unit in the fourth decimal, and the accuracy table's bound for a statistic.
        Self { name: name.into(), expected, bound: 5e-5 + 3e-5, source, reduce: Box::new(reduce) }
    }

    pub fn within(self, bound: f64) -> Self {
        Self { bound, ..self }
    }
}

impl Experiment {
    /// Each figure, with the value that `backend` gives it.
    pub fn run(&self, backend: &dyn Backend) -> Result<Vec<(&Figure, f64)>> {
        let Self { attention, inputs, figures, .. } = self;
        let output = attention.run(backend, inputs)?;
        let mut found = Vec::new();
        for figure in figures {
            let values = match &figure.source {
                Source::Statistic(name) => output.get(name).expect("it was asked for").to_f32(),
                Source::Measure(measure) => attention.measure(backend, inputs, measure)?,
            };
            found.push((figure, (figure.reduce)(values.mapv(f64::from))));
        }
        Ok(found)
    }
}

pub fn mean(values: ArrayD<f64>) -> f64 {
    values.mean().unwrap_or(f64::NAN)
}
