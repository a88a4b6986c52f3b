//! The error of every module for front ends.

use std::fmt::Display;
use std::io;

/// The result of any fallible call in the modules for front ends.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and where: in which file, tensor, layer or case.
///
/// It prints as one message for a user. Advice in it names a setting as the command line does, so
/// `--keep-first` is the field `keep_first`.
#[derive(Debug, thiserror::Error)]
#[error("{context}{kind}")]
pub struct Error {
    /// Empty, or places that each end in a colon and a space, the widest first.
    context: String,
    kind: ErrorKind,
}

/// What went wrong, without where.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file, a tensor or a setting is damaged, ambiguous, or at odds with another.
    #[error("{0}")]
    Input(String),
    /// The system could not read or write a file.
    #[error(transparent)]
    Io(io::Error),
    /// The host or the device has no room for the data.
    #[error("{0}")]
    NoRoom(String),
    /// Results differ from the reference. There is a line for each.
    #[error("it is wrong: {}", .0.join("; "))]
    Wrong(Vec<String>),
    /// A backend refused a call, or failed.
    #[error(transparent)]
    Call(crate::Error),
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// Whether the work was too large for the device's limits or for memory, and otherwise sound.
    pub fn does_not_fit(&self) -> bool {
        use crate::Error::{Limit, OutOfMemory};
        matches!(
            self.kind,
            ErrorKind::NoRoom(_) | ErrorKind::Call(Limit { .. } | OutOfMemory { .. })
        )
    }

    pub(crate) fn input(message: impl Display) -> Self {
        ErrorKind::Input(message.to_string()).into()
    }

    pub(crate) fn no_room(message: impl Display) -> Self {
        ErrorKind::NoRoom(message.to_string()).into()
    }

    pub(crate) fn context(self, place: impl Display) -> Self {
        Self { context: format!("{place}: {}", self.context), ..self }
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self { context: String::new(), kind }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        ErrorKind::Io(error).into()
    }
}

impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        ErrorKind::Call(error).into()
    }
}

/// Says where an error happened, or makes a missing value an [`ErrorKind::Input`].
pub(crate) trait Context<T>: Sized {
    fn with_context<D: Display>(self, text: impl FnOnce() -> D) -> Result<T>;

    fn context(self, text: impl Display) -> Result<T> {
        self.with_context(|| text)
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn with_context<D: Display>(self, text: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().context(text()))
    }
}

impl<T> Context<T> for Option<T> {
    fn with_context<D: Display>(self, text: impl FnOnce() -> D) -> Result<T> {
        self.ok_or_else(|| Error::input(text()))
    }
}

/// Returns an [`ErrorKind::Input`] with a formatted message.
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::front_end::Error::input(format_args!($($message)+)))
    };
}

/// Does the same unless a condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            $crate::front_end::bail!($($message)+);
        }
    };
}

pub(crate) use {bail, ensure};
