//! What a comparison found.

use super::tolerance::Tolerance;
use ndarray::{ArrayD, Dimension};
use std::fmt;

/// The verdict on each result of a call. It prints as a line per result.
#[derive(Clone, Debug)]
#[must_use]
pub struct Validation {
    pub(super) checks: Vec<Check>,
}

impl Validation {
    /// Whether every result [passed](Check::passed).
    pub fn passed(&self) -> bool {
        self.checks.iter().all(Check::passed)
    }

    /// One check per result.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }
}

/// The worst element of one result: that whose error is the largest share of its row's tolerance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// `"out"`, or the name of a statistic or a gradient.
    pub name: &'static str,
    /// Its absolute error; infinite for a NaN on one side only. For `argmax` and `top_keys` it is
    /// how far the named key's logit lies from the right key's.
    pub error: f64,
    /// The largest error that passes in its row.
    pub tolerance: f64,
    /// The index of the worst element.
    pub index: Vec<usize>,
    /// The backend's value there.
    pub found: f64,
    /// The reference's value there.
    pub expected: f64,
    /// How many rows the result has. In a statistic, each number is a row.
    pub rows: usize,
    /// How many of them rounding leaves undecided: their tolerance is over a tenth of their
    /// magnitude, so being within it proves little.
    pub undecided: usize,
    /// How many are off by that much.
    far_off: usize,
}

impl Check {
    /// Whether every row is within its tolerance. However wide those are, a result does not pass if
    /// most of its rows are off by over a tenth of their magnitude.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance && 2 * self.far_off <= self.rows
    }

    pub(super) fn worst(
        name: &'static str,
        found: &ArrayD<f64>,
        exact: &ArrayD<f64>,
        errors: impl Iterator<Item = f64>,
        Tolerance { width, rows }: &Tolerance,
    ) -> Self {
        let mut check = Self {
            name,
            error: 0.0,
            tolerance: rows.first().map_or(f64::EPSILON, |row| row.error),
            index: Vec::new(),
            found: 0.0,
            expected: 0.0,
            rows: rows.len(),
            undecided: rows.iter().filter(|row| row.is_gross(row.error)).count(),
            far_off: 0,
        };
        let (mut worst, mut last_far_off) = (0, None);
        for (flat, error) in errors.enumerate() {
            let row = rows[flat / width];
            if row.is_gross(error) && last_far_off.replace(flat / width) != Some(flat / width) {
                check.far_off += 1;
            }
            if error / row.error > check.error / check.tolerance {
                (worst, check.error, check.tolerance) = (flat, error, row.error);
            }
        }
        if let Some((index, &expected)) = exact.indexed_iter().nth(worst) {
            (check.found, check.expected) = (found[&index], expected);
            check.index = index.slice().to_vec();
        }
        check
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, error, tolerance, index, found, expected, rows, undecided, .. } = self;
        write!(f, "{name}: worst error {error:.1e} at {index:?}, tolerance {tolerance:.1e}: ")?;
        if self.passed() {
            f.write_str("pass")?;
        } else if error <= tolerance {
            f.write_str("FAIL (most rows are too far off to be confirmed)")?;
        } else {
            write!(f, "FAIL ({found}, not {expected})")?;
        }
        if *undecided > 0 {
            write!(f, ", with {undecided} of {rows} rows undecided")?;
        }
        Ok(())
    }
}

impl fmt::Display for Validation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.checks.iter().map(Check::to_string).collect::<Vec<_>>().join("\n"))
    }
}
