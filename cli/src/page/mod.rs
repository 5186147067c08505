//! `--report`: a full report as one page of HTML, or a short model card in Markdown.

mod answers;
mod axes;
mod blocks;
mod card;
mod chart;
mod content;
mod fp4_shares;
mod html;
mod markdown;
mod scatter;
mod usage;

use std::path::{Path, PathBuf};

use denforge_convert::{Claims, write_whole};
use denforge_formats::{Result, bail, file};
use denforge_runtime::Progress;

use crate::text::printable;
pub use blocks::{Block, Table, table};
pub use chart::{Chart, Shape};
pub use content::{Findings, Subject};

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Html,
    Markdown,
}

/// The reports of one command.
pub struct Pages {
    pages: Vec<(PathBuf, Form)>,
    /// `None` where a program made them through the library.
    command_line: Option<String>,
    replaces: bool,
}

/// A card's plot is a file beside it.
fn plot_path(card: &Path) -> PathBuf {
    card.with_file_name(format!("{}-kld.svg", card.file_stem().unwrap_or_default().to_string_lossy()))
}

impl Pages {
    /// Refuses, before any long work, a path that cannot take its report. `files` are to be compared.
    pub fn claim(
        paths: &[PathBuf],
        files: usize,
        command_line: Option<String>,
        claims: &mut Claims,
    ) -> Result<Self> {
        let mut pages = Vec::new();
        for path in paths {
            let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            let form = match extension.as_str() {
                "html" | "htm" => Form::Html,
                "md" => Form::Markdown,
                _ => bail!(
                    "{}: the extension picks the report's form; end the name in .html or .md",
                    path.display()
                ),
            };
            claims.write(path)?;
            if form == Form::Markdown && files > 1 {
                claims.write(&plot_path(path))?;
            }
            pages.push((path.clone(), form));
        }
        Ok(Self { pages, command_line, replaces: claims.is_forced() })
    }

    pub fn write(&self, findings: &Findings, progress: &dyn Progress) -> Result<()> {
        for (path, form) in &self.pages {
            let path = self.still_free(path, progress);
            let text = if *form == Form::Html {
                html::render(
                    &card::title(findings),
                    &self.finished(content::blocks(findings), &content::method(findings)),
                )
            } else {
                let listed = card::listed(findings.subjects);
                let findings = Findings { subjects: &listed, ..*findings };
                let mut image = None;
                if let Some(chart) = content::plot(&listed) {
                    let path = self.still_free(&plot_path(&path), progress);
                    write_whole(&path, printable(&chart.published().image()).as_bytes())?;
                    image = path.file_name().map(|name| name.to_string_lossy().into_owned());
                }
                let blocks = self.finished(card::blocks(&findings, image), &card::method(&findings));
                card::opening(&findings) + &markdown::render(&blocks)
            };
            write_whole(&path, printable(&text).as_bytes())?;
        }
        Ok(())
    }

    /// The same blocks in either form.
    pub fn write_blocks(&self, blocks: Vec<Block>, progress: &dyn Progress) -> Result<()> {
        let blocks = self.finished(blocks, "");
        self.pages.iter().try_for_each(|(path, form)| {
            let text = if *form == Form::Html {
                html::render("denforge report", &blocks)
            } else {
                markdown::render(&blocks)
            };
            write_whole(&self.still_free(path, progress), printable(&text).as_bytes())
        })
    }

    /// Another job may have taken a report's name meanwhile. Neither's report may be lost.
    fn still_free(&self, path: &Path, progress: &dyn Progress) -> PathBuf {
        let ending = path.extension().unwrap_or_default().to_string_lossy();
        let mut free = path.to_owned();
        let mut number = 1;
        while !self.replaces && file::is_present(&free) {
            number += 1;
            free = path.with_extension(format!("{number}.{ending}"));
        }
        if free != path {
            progress.warn(&format!(
                "{} has appeared while this job ran, so {} is written",
                path.display(),
                free.display()
            ));
        }
        free
    }

    /// With their ending, and fit to be published.
    fn finished(&self, mut blocks: Vec<Block>, method: &str) -> Vec<Block> {
        let end = if self.command_line.is_some() { ':' } else { '.' };
        let made = format!("{method} This report was made by denforge {}{end}", env!("CARGO_PKG_VERSION"));
        blocks.push(Block::Heading("How to reproduce it".into()));
        blocks.push(Block::Paragraph(made.trim_start().to_owned()));
        blocks.extend(self.command_line.clone().map(Block::Code));
        blocks.into_iter().map(Block::published).collect()
    }
}
