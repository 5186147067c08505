//! The one error type of the workspace.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Who has to act, which decides the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Wrong usage or an unusable input.
    Input,
    /// The disk, the network or the device failed.
    Environment,
    /// The caller stopped the work.
    Cancelled,
}

/// A message that names the file, the cause and the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn input(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Input, message: message.into() }
    }

    pub fn environment(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Environment, message: message.into() }
    }

    pub fn cancelled() -> Self {
        Self { kind: ErrorKind::Cancelled, message: "cancelled".to_owned() }
    }

    /// For a file that the user knows by another name.
    pub fn renaming(self, path: &Path, name: &str) -> Self {
        Self { message: self.message.replace(&*path.to_string_lossy(), name), ..self }
    }

    pub fn reading(path: &Path, cause: &io::Error) -> Self {
        use io::ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
        let path = path.display();
        match cause.kind() {
            NotFound | NotADirectory => Self::input(format!("{path}: no such file; check the path")),
            IsADirectory => Self::input(format!("{path}: is a folder; name a file")),
            PermissionDenied => Self::input(format!("{path}: permission denied; make it readable")),
            _ => Self::environment(format!("{path}: cannot read it: {cause}")),
        }
    }

    pub fn writing(path: &Path, cause: &io::Error) -> Self {
        Self::environment(format!(
            "{}: cannot write it: {cause}; check the folder's permissions and free space",
            path.display()
        ))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Adds to an error's message as it travels up.
pub trait Context<T> {
    /// Names the file, tensor or key at fault.
    fn within(self, place: impl Display) -> Result<T>;
    fn remedy(self, remedy: &str) -> Result<T>;
}

impl<T> Context<T> for Result<T> {
    fn within(self, place: impl Display) -> Result<T> {
        self.map_err(|error| Error { message: format!("{place}: {error}"), ..error })
    }

    fn remedy(self, remedy: &str) -> Result<T> {
        self.map_err(|error| Error { message: format!("{error}; {remedy}"), ..error })
    }
}

/// An input error with a formatted message.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::input(format!($($message)*)) };
}

/// Returns an input error.
#[macro_export]
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::invalid!($($message)*).into()) };
}

/// Returns an input error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)*);
        }
    }};
}
