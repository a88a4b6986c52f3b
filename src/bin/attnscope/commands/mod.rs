//! One module per command: its flags, and what it does with them.

pub mod bench;
pub mod demo;
pub mod devices;
pub mod report;
pub mod run;
pub mod softmax;
pub mod stream;
pub mod tune;
pub mod validate;

use crate::files::Destination;
use crate::terminal::{escape, print};
use anyhow::Result;
use attnscope::Tensor;

/// How a command that compares results ended.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
pub enum Verdict {
    Passed,
    Failed,
}

impl Verdict {
    fn of(passed: bool) -> Self {
        if passed { Self::Passed } else { Self::Failed }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Passed => "pass",
            Self::Failed => "FAIL",
        }
    }
}

fn report_written(destination: Option<&Destination>, results: &[(&str, Tensor<'_>)]) -> Result<()> {
    let Some(destination) = destination else { return Ok(()) };
    let names: Vec<_> = results.iter().map(|(name, _)| *name).collect();
    print(format!("Wrote {} to {}", names.join(", "), escape(destination.path().display())))
}
