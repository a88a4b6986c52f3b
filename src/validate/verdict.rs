//! What a comparison found.

use ndarray::{ArrayD, Dimension};
use std::fmt;

/// The verdict on each result of a call. It prints as a line per result.
#[derive(Clone, Debug)]
#[must_use]
pub struct Validation {
    pub(super) checks: Vec<Check>,
}

impl Validation {
    /// Whether every result is within its tolerance.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(Check::passed)
    }

    /// One check per result.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }
}

/// The worst element of one result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// `"out"`, or the name of a statistic or a gradient.
    pub name: &'static str,
    /// The largest absolute error; infinite for a NaN on one side only. For `argmax` it is how far
    /// the named key's logit lies below the largest.
    pub error: f64,
    /// The largest error that passes.
    pub tolerance: f64,
    /// The index of the worst element.
    pub index: Vec<usize>,
    /// The backend's value there.
    pub found: f64,
    /// The reference's value there.
    pub expected: f64,
}

impl Check {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }

    pub(super) fn worst(
        name: &'static str,
        found: &ArrayD<f64>,
        exact: &ArrayD<f64>,
        errors: impl Iterator<Item = f64>,
        tolerance: f64,
    ) -> Self {
        let mut check =
            Self { name, error: 0.0, tolerance, index: Vec::new(), found: 0.0, expected: 0.0 };
        if let Some((flat, error)) = errors.enumerate().reduce(|a, b| if b.1 > a.1 { b } else { a })
        {
            let (index, &expected) = exact.indexed_iter().nth(flat).expect("one error per element");
            check = Self {
                error,
                found: found[&index],
                expected,
                index: index.slice().to_vec(),
                ..check
            };
        }
        check
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, error, tolerance, index, found, expected } = self;
        write!(f, "{name}: largest error {error:.1e} at {index:?}, tolerance {tolerance:.1e}: ")?;
        if self.passed() {
            f.write_str("pass")
        } else {
            write!(f, "FAIL ({found}, not {expected})")
        }
    }
}

impl fmt::Display for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.checks.iter().map(Check::to_string).collect::<Vec<_>>().join("\n"))
    }
}
