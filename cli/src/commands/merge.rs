//! `merge`.

use std::path::{Path, PathBuf};

use denforge_formats::Result;
use denforge_kernels::Backend;

use crate::arguments::Merge;
use crate::page::Subject;
use crate::report::{Report, measured_on};
use crate::terminal::Terminal;

pub fn merge(backend: &impl Backend, options: &Merge, terminal: &Terminal) -> Result<Report> {
    let inputs: Vec<&Path> = options.parts.iter().chain(&options.reference).map(PathBuf::as_path).collect();
    let page = options.gate.page(&inputs, options.force)?;
    let merge = denforge_convert::Merge {
        parts: options.parts.clone(),
        output: options.output.clone(),
        reference: options.reference.clone(),
        gate: (!options.no_verify).then(|| options.gate.options()),
        split_size: options.split_size,
        max_memory: options.gate.max_memory,
        force: options.force,
    };
    let (verdict, path) = merge.run(backend, terminal)?;
    if let Some(page) = page {
        page.write(&measured_on(backend), &[Subject { path: &path, verdict: &verdict, coverage: &[] }])?;
    }
    Ok(Report::of_verdict(backend, &path, &verdict))
}
