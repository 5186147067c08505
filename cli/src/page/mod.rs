//! `--report`: a page of HTML, or Markdown for a model card. Both come from the same blocks.

mod chart;
mod content;
mod html;
mod markdown;

use std::io::Write;
use std::path::Path;

use denforge_convert::{PendingFile, check_destination};
use denforge_formats::{Error, Result, bail};

pub use content::Subject;

/// Any text in these may come from a model file, and each renderer keeps it text.
enum Block {
    Heading(String),
    Verdict {
        passed: bool,
        subject: String,
    },
    Paragraph(String),
    Table(Table),
    /// A long table behind a summary line.
    Folded(String, Table),
    Code(String),
    /// Markdown leaves charts out, so each has a table beside it.
    Chart(chart::Chart),
}

struct Table {
    /// Each with whether its column holds numbers.
    headers: Vec<(&'static str, bool)>,
    rows: Vec<Vec<String>>,
}

pub struct Page<'a> {
    path: &'a Path,
    render: fn(&[Block]) -> String,
}

impl<'a> Page<'a> {
    /// Refuses, before any long work, a path that cannot take the report.
    pub fn at(path: &'a Path, inputs: &[&Path], force: bool) -> Result<Self> {
        let render =
            match path.extension().and_then(|extension| extension.to_str()).map(str::to_lowercase).as_deref()
            {
                Some("html" | "htm") => html::render,
                Some("md") => markdown::render,
                _ => bail!(
                    "{}: the extension picks the report's form; end the name in .html or .md",
                    path.display()
                ),
            };
        check_destination(path, inputs, force)?;
        Ok(Self { path, render })
    }

    pub fn write(&self, measured_on: &str, subjects: &[Subject]) -> Result<()> {
        let text = crate::terminal::printable(&(self.render)(&content::blocks(measured_on, subjects)));
        let pending = PendingFile::beside(self.path, text.len() as u64)?;
        pending.file().write_all(text.as_bytes()).map_err(|error| Error::writing(self.path, &error))?;
        pending.keep_as(self.path)
    }
}
