//! What a report is made of, in either form.

use denforge_convert::public;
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
    /// One whose first column names files beside the page. Each row has the path that it links to, if any.
    Files(Table, Vec<Option<String>>),
    /// A long table behind a summary line.
    Folded(String, Table),
    /// A command line, whose arguments are fit to be published.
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

impl Table {
    fn published(mut self) -> Self {
        self.rows.iter_mut().flatten().for_each(|cell| *cell = public::sentence(cell));
        self
    }
}

impl Block {
    /// With no local path and no secret.
    pub(super) fn published(self) -> Self {
        match self {
            Self::Heading(text) => Self::Heading(public::sentence(&text)),
            Self::Verdict { passed, subject } => {
                Self::Verdict { passed, subject: public::sentence(&subject) }
            }
            Self::Paragraph(text) => Self::Paragraph(public::sentence(&text)),
            Self::Table(table) => Self::Table(table.published()),
            Self::Files(table, links) => {
                let is_public = |link: &String| public::sentence(link) == *link;
                Self::Files(table.published(), links.into_iter().map(|link| link.filter(is_public)).collect())
            }
            Self::Folded(summary, table) => Self::Folded(public::sentence(&summary), table.published()),
            Self::Chart(chart) => Self::Chart(chart.published()),
            Self::Code(_) | Self::Image(..) => self,
        }
    }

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
