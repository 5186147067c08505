//! The library's interface. It takes the command's options and gives its JSON, so it is as stable as those.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::Path;

use clap::Parser;
use denforge_formats::ErrorKind;

use crate::arguments::Arguments;
use crate::report::Report;
use crate::terminal::{Terminal, json_line, printable};

/// Work to be [run](Self::run). A source is a checkpoint's folder, a GGUF, a `.den` or a Hugging Face id.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    options: Vec<OsString>,
    subject: OsString,
}

impl Job {
    fn new(command: &str, subject: &Path) -> Self {
        Self { options: vec!["denforge".into(), command.into()], subject: subject.into() }
    }

    /// Converts, calibrates, quantizes, writes and gates.
    pub fn quantize(source: impl AsRef<Path>, output: impl AsRef<Path>) -> Self {
        Self::new("quantize", source.as_ref()).option("output", output.as_ref())
    }

    /// Changes the container, with no calibration.
    pub fn convert(source: impl AsRef<Path>, output: impl AsRef<Path>) -> Self {
        Self::new("convert", source.as_ref()).option("output", output.as_ref())
    }

    /// Checks a file. With the option `reference`, it also measures it against that source.
    pub fn verify(file: impl AsRef<Path>) -> Self {
        Self::new("verify", file.as_ref())
    }

    /// Adds one of the command's options, named without its dashes: `option("max-memory", "2GB")`.
    pub fn option(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut option = OsString::from(format!("--{name}="));
        option.push(value);
        self.options.push(option);
        self
    }

    /// Adds an option that takes no value: `flag("force")`.
    pub fn flag(mut self, name: &str) -> Self {
        self.options.push(format!("--{name}").into());
        self
    }

    /// Does the work, on threads of its own. A file that fails its gate is an [`Outcome`], not an error.
    pub fn run(&self) -> Result<Outcome, Error> {
        let line = self.options.iter().cloned().chain(["--".into(), self.subject.clone()]);
        let arguments = Arguments::try_parse_from(line).map_err(|error| {
            let message = error.to_string();
            Error(denforge_formats::Error::input(
                message.lines().next().unwrap_or_default().trim_start_matches("error: "),
            ))
        })?;
        let terminal = Terminal::silent();
        let report = crate::execute(&arguments, &terminal).map_err(Error)?;
        Ok(Outcome { report, warnings: terminal.into_warnings() })
    }
}

/// What a job found. It displays as the command's report.
#[derive(Debug)]
pub struct Outcome {
    report: Report,
    warnings: Vec<String>,
}

impl Outcome {
    /// Whether every check held.
    pub fn passed(&self) -> bool {
        self.report.passed
    }

    /// From the source, if the gate ran.
    pub fn mean_kld(&self) -> Option<f64> {
        self.report.json["kld"]["mean"].as_f64()
    }

    /// What the command would have warned of.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What the command prints with `--json`.
    pub fn json(&self) -> String {
        json_line(&self.report.json)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.report.text))
    }
}

/// Why a job could not be done. It displays as the file, the cause and the remedy.
#[derive(Debug)]
pub struct Error(denforge_formats::Error);

impl Error {
    /// Whether the disk, the network or the device failed, so that the same job may succeed later.
    pub fn is_environment(&self) -> bool {
        self.0.kind == ErrorKind::Environment
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0.to_string()))
    }
}

impl std::error::Error for Error {}
