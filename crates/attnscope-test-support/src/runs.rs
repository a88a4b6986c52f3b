//! Runs a call everywhere, and holds its results to the reference or to stated values.

use super::backends::{backends, describe};
use attnscope::half::{bf16, f16};
use attnscope::ndarray::{ArrayD, Dimension};
use attnscope::{Attention, DType, Expected, Inputs, Output, Tensor};

/// Results that must all agree, each with the name of what gave it.
#[derive(Default)]
#[must_use]
pub struct Runs(pub Vec<(String, Output)>);

/// Runs the call on the reference and on every kernel.
pub fn run_everywhere(attn: &Attention, inputs: &Inputs<Tensor<'_>>) -> Runs {
    let mut runs = Runs::default();
    for (name, backend) in backends(attn, inputs) {
        let label = format!("{name} on {}", describe(attn, inputs));
        let output = attn.run(&*backend, inputs).unwrap_or_else(|error| panic!("{label}: {error}"));
        if let Some((_, reference)) = runs.0.first() {
            assert_eq!(layouts(&output), layouts(reference), "{label}");
        }
        runs.0.push((label, output));
    }
    runs
}

/// Holds every kernel to the accuracy table, with no allowance for large logits.
#[track_caller]
pub fn assert_accurate(attn: &Attention, inputs: &Inputs<Tensor<'_>>) {
    run_everywhere(attn, inputs).pass(&Expected::strict(attn, inputs).unwrap());
}

#[track_caller]
pub fn assert_passes(label: &str, output: &Output, expected: &Expected<'_>) {
    let validation = expected.check(output.iter()).unwrap();
    assert!(validation.passed(), "{label}\n{validation}");
}

#[track_caller]
pub fn assert_same_bits(label: &str, found: &Output, expected: &Output) {
    assert_eq!(layouts(found), layouts(expected), "{label}");
    for ((name, found), (_, expected)) in found.iter().zip(expected.iter()) {
        let [found, expected] = [found, expected].map(|tensor| tensor.to_f32().mapv(f32::to_bits));
        assert!(found == expected, "{label}: the bits of `{name}` differ");
    }
}

fn layouts(output: &Output) -> Vec<String> {
    output.iter().map(|(name, tensor)| format!("{name} {}", tensor.layout())).collect()
}

impl Runs {
    #[track_caller]
    pub fn pass(&self, expected: &Expected<'_>) {
        for (label, output) in &self.0 {
            assert_passes(label, output, expected);
        }
    }

    /// The result `name` of each run whose operation gives it.
    #[track_caller]
    pub fn results(&self, name: &str) -> Vec<(&str, Tensor<'_>)> {
        let with_name =
            self.0.iter().filter_map(|(label, output)| Some((&**label, output.get(name)?)));
        let results: Vec<_> = with_name.collect();
        assert!(!results.is_empty(), "no run gave `{name}`");
        results
    }

    /// Every element of `name` is `value`, within the accuracy table.
    #[track_caller]
    pub fn all_are(&self, name: &str, value: f64) -> &Self {
        self.each_is(name, |_| value)
    }

    /// The element of `name` at each index is `value(index)`, within the accuracy table.
    #[track_caller]
    pub fn each_is(&self, name: &str, value: impl Fn(&[usize]) -> f64) -> &Self {
        for (label, found) in self.results(name) {
            let expected = ArrayD::from_shape_fn(found.shape(), |index| value(index.slice()));
            let bound = match (name, found.dtype()) {
                ("argmax", _) => 0.0,
                // Twice the rounding of the stored result.
                (_, DType::F16) => f16::EPSILON.to_f64(),
                (_, DType::BF16) => bf16::EPSILON.to_f64(),
                ("out" | "weights", _) => 1e-5,
                _ => 3e-5,
            };
            assert_close(&format!("`{name}` of {label}"), &found, &expected, bound);
        }
        self
    }

    /// `name` holds `values`, in row-major order, within the accuracy table.
    #[track_caller]
    pub fn are(&self, name: &str, values: &[f64]) -> &Self {
        let shape = self.results(name)[0].1.shape().to_vec();
        let values = ArrayD::from_shape_vec(shape, values.to_vec()).expect("a value per element");
        self.each_is(name, |index| values[index])
    }

    /// What `figure` makes of the result `name` is within `bound` of `expected`.
    #[track_caller]
    pub fn give(
        &self,
        name: &str,
        figure: impl Fn(ArrayD<f64>) -> f64,
        expected: f64,
        bound: f64,
    ) -> &Self {
        for (label, result) in self.results(name) {
            let found = figure(result.to_f32().mapv(f64::from));
            assert!(
                (found - expected).abs() <= bound,
                "`{name}` of {label}: {found}, not {expected}"
            );
        }
        self
    }
}

/// As in the accuracy table, `bound` grows with the largest magnitude above 1. A NaN or an infinity
/// matches only its like. This shares no code with `validate`, which is itself under test.
#[track_caller]
pub fn assert_close(label: &str, found: &Tensor<'_>, expected: &ArrayD<f64>, bound: f64) {
    assert_eq!(found.shape(), expected.shape(), "{label}");
    assert!(!expected.is_empty(), "{label} has nothing to compare");
    let magnitude =
        expected.iter().filter(|x| x.is_finite()).fold(1.0, |most, x| x.abs().max(most));
    for ((index, &expected), &found) in expected.indexed_iter().zip(&found.to_f32()) {
        let found = f64::from(found);
        let alike = found == expected || (found.is_nan() && expected.is_nan());
        let close = alike || (found - expected).abs() <= bound * magnitude;
        assert!(close, "{label}: {found} at {:?}, not {expected}", index.slice());
    }
}
