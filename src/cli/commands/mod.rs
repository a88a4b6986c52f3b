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

use crate::cli::terminal;
use crate::front_end::AnyBackend;
use crate::{Attention, Inputs, Output, Tensor};
use anyhow::Result;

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

/// Runs a call under a spinner.
fn compute(
    backend: &AnyBackend,
    attention: &Attention,
    inputs: &Inputs<Tensor<'_>>,
) -> Result<Output> {
    Ok(terminal::while_busy("computing", || attention.run(backend.as_dyn(), inputs))?)
}
