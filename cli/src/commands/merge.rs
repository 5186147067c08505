//! `merge`.

use denforge_convert::{Claims, GateOptions};
use denforge_formats::Result;
use denforge_kernels::Backend;

use super::Report;
use crate::arguments::{Merge, command_line};
use crate::device::measured_on;
use crate::library::{FileReport, Outcome};
use crate::page::{Findings, Page, Subject};
use crate::terminal::Terminal;

pub fn merge(backend: &impl Backend, options: &Merge, terminal: &Terminal) -> Result<Report> {
    let mut claims = Claims::new(options.force);
    let page =
        options.gate.report.as_deref().map(|path| Page::claim(path, Some(command_line()), &mut claims));
    let page = page.transpose()?;
    let merge = denforge_convert::Merge {
        parts: options.parts.clone(),
        output: options.output.clone(),
        reference: options.reference.clone(),
        gate: (!options.no_verify)
            .then(|| GateOptions { detailed: page.is_some(), ..options.gate.options() }),
        split_size: options.split_size,
        max_memory: options.gate.max_memory,
        claims,
    };
    let judged = merge.run(backend, terminal)?;
    let warnings = terminal.warnings();
    if let Some(page) = page {
        let subjects = [Subject { judged: &judged, coverage: &[] }];
        page.write(&Findings {
            measured_on: &measured_on(backend),
            subjects: &subjects,
            warnings: &warnings,
        })?;
    }
    Ok(Report::of(&Outcome::Verified(FileReport::new(backend, &judged, warnings))))
}
