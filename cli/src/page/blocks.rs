//! What a report is made of, in either form.

use denforge_formats::Fault;

use super::Chart;

/// Any text in these may come from a model file, and each renderer keeps it text.
#[derive(Clone)]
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
    /// The name of a file beside a Markdown page, and what it shows.
    Image(String, &'static str),
}

#[derive(Clone)]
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

    pub fn warnings(warnings: &[String]) -> Vec<Self> {
        let heading = (!warnings.is_empty()).then(|| Self::Heading("Warnings".into()));
        heading.into_iter().chain(warnings.iter().cloned().map(Self::Paragraph)).collect()
    }
}
