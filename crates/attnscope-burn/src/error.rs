//! The crate's one error type.

use std::fmt::Display;

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call could not run. Nothing of it was queued on the device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The core crate refused the shapes or options, or the device lost a job or has no room.
    #[error(transparent)]
    Core(#[from] attnscope::Error),
    /// A tensor or setting breaks a rule of this crate.
    #[error("`{name}`: found {found}, expected {expected}")]
    #[non_exhaustive]
    Argument {
        /// The tensor or setting at fault.
        name: &'static str,
        /// What was given.
        found: String,
        /// What would have worked.
        expected: String,
    },
    /// The tensors are on another backend, or on a wgpu device that was set up without this crate.
    #[error(
        "the kernels cannot run on {device}: make the tensors on the wgpu device that \
         `attnscope_burn::device()`, `device_with` or `device_from_setup` returns, and call that \
         before any other use of the device"
    )]
    #[non_exhaustive]
    ForeignDevice {
        /// Where the tensors are.
        device: String,
    },
    /// Burn could not open the device.
    #[error(
        "cannot open Burn's wgpu device: {reason}. It needs a GPU driver or the software driver \
         lavapipe, and must be opened through attnscope_burn once, before any other use of it"
    )]
    #[non_exhaustive]
    Open {
        /// Burn's own account.
        reason: String,
    },
    /// Work that was queued earlier failed on the device.
    #[error("cannot read the result: {reason}")]
    #[non_exhaustive]
    Read {
        /// Burn's own account.
        reason: String,
    },
}

impl Error {
    pub(crate) fn argument(
        name: &'static str,
        found: impl Display,
        expected: impl Display,
    ) -> Self {
        Self::Argument { name, found: found.to_string(), expected: expected.to_string() }
    }

    pub(crate) fn check_not_zero(name: &'static str, size: usize) -> Result<()> {
        if size == 0 { Err(Self::argument(name, 0, "at least 1")) } else { Ok(()) }
    }
}
