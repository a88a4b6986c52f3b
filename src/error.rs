//! The crate's one error type.

use std::fmt::Display;
use std::ops::Range;

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

const HOW_TO_GET_AN_ADAPTER: &str = if cfg!(target_family = "wasm") {
    "Turn on WebGPU in the browser, and open the page from https or localhost"
} else {
    "Install your GPU's Vulkan, Metal or DirectX 12 driver, or the software driver lavapipe \
     (`apt install mesa-vulkan-drivers libvulkan1`, or conda-forge's `mesa-lavapipe`)"
};

/// Why a call could not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks a rule. Every backend gives the same error for it.
    #[error("`{name}`: found {found}, expected {expected}")]
    #[non_exhaustive]
    Argument {
        /// The tensor or option at fault.
        name: &'static str,
        /// What was given.
        found: String,
        /// What would have worked.
        expected: String,
    },
    /// The input is valid, but larger than the device or the library can address.
    #[error("{what} needs {needed}, but `{limit}` is {allowed}")]
    #[non_exhaustive]
    Limit {
        /// What is too large.
        what: String,
        /// The limit's name, as in [`wgpu::Limits`] where it is the device's.
        limit: &'static str,
        /// The amount that the call needs.
        needed: u64,
        /// The limit's value.
        allowed: u64,
    },
    /// wgpu found no adapter that runs compute shaders.
    #[error("no GPU adapter: {reason}. {HOW_TO_GET_AN_ADAPTER}")]
    #[non_exhaustive]
    NoAdapter {
        /// What was looked for.
        reason: String,
    },
    /// The host or the device has no room for a tensor.
    #[error("out of memory: {what}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The allocation that failed.
        what: String,
    },
    /// The driver refused a call or dropped a job, or the device was lost.
    #[error("the GPU failed: {message}")]
    #[non_exhaustive]
    Device {
        /// wgpu's own account, if it gave one.
        message: String,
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

    pub(crate) fn device(message: impl Display) -> Self {
        Self::Device { message: message.to_string() }
    }

    pub(crate) fn no_room_for(name: &str, len: usize) -> Self {
        Self::OutOfMemory { what: format!("`{name}` needs {len} values on the host") }
    }

    /// Fails unless `range` lies within `0..len`.
    pub(crate) fn check_range(name: &'static str, range: &Range<usize>, len: usize) -> Result<()> {
        if range.start <= range.end && range.end <= len {
            return Ok(());
        }
        Err(Self::argument(name, format!("{range:?}"), format!("a part of 0..{len}")))
    }

    /// Fails if `needed` is past the named limit.
    pub(crate) fn check_limit(
        what: impl Display,
        needed: u64,
        limit: &'static str,
        allowed: u64,
    ) -> Result<()> {
        if needed <= allowed {
            return Ok(());
        }
        Err(Self::Limit { what: what.to_string(), limit, needed, allowed })
    }
}

/// `Vec::with_capacity` for lengths that come from the caller, where that would abort.
pub(crate) fn try_with_capacity<T>(name: &str, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::no_room_for(name, len))?;
    Ok(values)
}

/// `vec![value; len]`, in the same way.
pub(crate) fn try_filled<T: Clone>(name: &str, len: usize, value: T) -> Result<Vec<T>> {
    let mut values = try_with_capacity(name, len)?;
    values.resize(len, value);
    Ok(values)
}

/// Checks each request of a batch, and says which one an error is about.
pub(crate) fn each_request<'a, T, U>(
    batch: &'a [T],
    mut check: impl FnMut(&'a T) -> Result<U>,
) -> Result<Vec<U>> {
    let locate = |index: usize, mut error: Error| {
        if let (Error::Argument { found: text, .. } | Error::Limit { what: text, .. }, 2..) =
            (&mut error, batch.len())
        {
            text.push_str(&format!(" in request {index}"));
        }
        error
    };
    let checked = batch.iter().enumerate();
    checked.map(|(index, request)| check(request).map_err(|error| locate(index, error))).collect()
}
