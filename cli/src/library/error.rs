//! Why a job could not be done.

use std::fmt;

use denforge_formats::ErrorKind;

use crate::text::{one_line, printable};

/// Why a job could not be done. It displays as the file, the cause and the remedy.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// An option or an input cannot be used.
    Input(String),
    /// The disk, the network or the device failed, so that the same job may succeed later.
    Environment(String),
    /// The caller [cancelled](crate::Cancellation) it. The same job goes on from what was finished.
    Cancelled,
}

impl Error {
    /// Whether it is an [`Error::Environment`].
    pub fn is_environment(&self) -> bool {
        matches!(self, Self::Environment(_))
    }

    pub(crate) fn new(error: &denforge_formats::Error) -> Self {
        match error.kind {
            ErrorKind::Input => Self::Input(error.to_string()),
            ErrorKind::Environment => Self::Environment(error.to_string()),
            ErrorKind::Cancelled => Self::Cancelled,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(message) | Self::Environment(message) => f.write_str(&printable(&one_line(message))),
            Self::Cancelled => f.write_str("the job was cancelled"),
        }
    }
}

impl std::error::Error for Error {}
