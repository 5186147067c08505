//! `--report`: a page of HTML, or Markdown for a model card. Both come from the same blocks.

mod chart;
mod content;
mod html;
mod markdown;

use std::path::Path;

use denforge_convert::{check_destination, write_whole};
use denforge_formats::{Fault, Result, bail};

pub use chart::{Chart, Shape};
pub use content::Subject;

/// Any text in these may come from a model file, and each renderer keeps it text.
pub enum Block {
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
    Chart(Chart),
}

pub struct Table {
    /// Each with whether its column holds numbers.
    pub headers: Vec<(&'static str, bool)>,
    pub rows: Vec<Vec<String>>,
}

pub fn table<const N: usize>(
    headers: [(&'static str, bool); N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Table {
    Table { headers: headers.into(), rows: rows.into_iter().map(Vec::from).collect() }
}

impl Block {
    pub fn failures(faults: &[Fault]) -> Vec<Self> {
        if faults.is_empty() {
            return Vec::new();
        }
        let faults = faults.iter().map(|fault| [fault.subject.clone(), fault.problem.clone()]);
        vec![
            Self::Heading("Failures".into()),
            Self::Table(table([("Where", false), ("Problem", false)], faults)),
        ]
    }

    pub fn reproduction(method: &str) -> [Self; 3] {
        let made = format!("{method} This report was made by denforge {}:", env!("CARGO_PKG_VERSION"));
        [
            Self::Heading("How to reproduce it".into()),
            Self::Paragraph(made.trim_start().to_owned()),
            Self::Code(command_line()),
        ]
    }
}

fn command_line() -> String {
    let quote = |word: std::ffi::OsString| {
        let word = word.to_string_lossy();
        let is_plain = !word.is_empty()
            && word.chars().all(|letter| letter.is_alphanumeric() || "-_./=@:,+".contains(letter));
        if is_plain { word.into_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) }
    };
    ["denforge".to_owned()]
        .into_iter()
        .chain(std::env::args_os().skip(1).map(quote))
        .collect::<Vec<_>>()
        .join(" ")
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
        self.write_blocks(&content::blocks(measured_on, subjects))
    }

    pub fn write_blocks(&self, blocks: &[Block]) -> Result<()> {
        write_whole(self.path, crate::terminal::printable(&(self.render)(blocks)).as_bytes())
    }
}
