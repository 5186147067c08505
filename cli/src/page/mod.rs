//! `--report`: a page of HTML, or Markdown for a model card. Both come from the same blocks.

mod blocks;
mod chart;
mod content;
mod html;
mod markdown;

use std::path::Path;

use denforge_convert::{Claims, write_whole};
use denforge_formats::{Result, bail};

use crate::text::printable;
pub use blocks::{Block, Table, table};
pub use chart::{Chart, Shape};
pub use content::{Findings, Subject};

pub struct Page<'a> {
    path: &'a Path,
    render: fn(&[Block]) -> String,
    /// `None` where a program made the report through the library.
    command_line: Option<String>,
}

impl<'a> Page<'a> {
    /// Refuses, before any long work, a path that cannot take the report.
    pub fn claim(path: &'a Path, command_line: Option<String>, claims: &mut Claims) -> Result<Self> {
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
        claims.write(path)?;
        Ok(Self { path, render, command_line })
    }

    pub fn write(&self, findings: &Findings) -> Result<()> {
        self.write_blocks(content::blocks(findings), content::METHOD)
    }

    pub fn write_blocks(&self, mut blocks: Vec<Block>, method: &str) -> Result<()> {
        let end = if self.command_line.is_some() { ':' } else { '.' };
        let made = format!("{method} This report was made by denforge {}{end}", env!("CARGO_PKG_VERSION"));
        blocks.push(Block::Heading("How to reproduce it".into()));
        blocks.push(Block::Paragraph(made.trim_start().to_owned()));
        blocks.extend(self.command_line.clone().map(Block::Code));
        write_whole(self.path, printable(&(self.render)(&blocks)).as_bytes())
    }
}
