//! `merge`.

use denforge_convert::{Claims, GateOptions};
use denforge_formats::Result;
use denforge_kernels::Backend;

use super::Report;
use crate::arguments::{Merge, command_line};
use crate::device::measured_on;
use crate::library::{FileReport, Outcome};
use crate::page::{Findings, Pages, Subject};
use crate::terminal::Terminal;

pub fn merge(backend: &impl Backend, options: &Merge, terminal: &Terminal) -> Result<Report> {
    let mut claims = Claims::new(options.force);
    claims.read(options.parts.iter().chain(&options.gate.text))?;
    let pages = Pages::claim(&options.gate.report, 1, Some(command_line()), &mut claims)?;
    let merge = denforge_convert::Merge {
        parts: options.parts.clone(),
        output: options.output.clone(),
        reference: options.reference.clone(),
        gate: (!options.no_verify)
            .then(|| GateOptions { detailed: !options.gate.report.is_empty(), ..options.gate.options() }),
        mmproj: options.mmproj.unwrap_or_default(),
        split_size: options.split_size,
        max_memory: options.gate.max_memory,
        claims,
    };
    let (judged, mmproj) = merge.run(backend, terminal)?;
    let subjects: Vec<_> = [&judged].into_iter().chain(&mmproj).map(Subject::of).collect();
    pages.write(
        &Findings {
            measured_on: &measured_on(backend, judged.verdict.fp4_share),
            subjects: &subjects,
            warnings: &terminal.warnings(),
        },
        terminal,
    )?;
    let report = FileReport::new(backend, &judged, terminal.warnings()).with_mmproj(backend, mmproj.as_ref());
    Ok(Report::of(&Outcome::Verified(report)))
}
