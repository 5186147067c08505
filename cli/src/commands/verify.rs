//! `verify`.

use std::path::Path;

use denforge_convert::{Evaluation, GateOptions, Located};
use denforge_formats::{Container, Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::Model;
use denforge_runtime::gate::{self, Verdict};
use serde_json::json;

use crate::arguments::{Gate, Verify};
use crate::page::{Page, Subject};
use crate::report::{BAR_LENGTH, Report, bar, figure, measured_on, size};
use crate::terminal::{Terminal, one_line};

impl Gate {
    pub fn options(&self) -> GateOptions {
        GateOptions {
            text: self.text.clone(),
            window: self.ctx,
            windows: self.windows,
            max_kld: self.max_kld,
            detailed: self.report.is_some(),
        }
    }

    pub fn is_given(&self) -> bool {
        self.text.is_some()
            || self.ctx.is_some()
            || self.windows.is_some()
            || self.max_kld.is_some()
            || self.report.is_some()
    }

    pub fn page(&self, inputs: &[&Path], force: bool) -> Result<Option<Page<'_>>> {
        let inputs: Vec<&Path> = inputs.iter().copied().chain(self.text.as_deref()).collect();
        self.report.as_deref().map(|path| Page::at(path, &inputs, force)).transpose()
    }
}

pub fn verify(backend: &impl Backend, options: &Verify, terminal: &Terminal) -> Result<Report> {
    let paths: Vec<&Path> = options.files.iter().map(|path| path.as_path()).collect();
    let page =
        options.gate.page(&[&paths[..], options.reference.as_deref().as_slice()].concat(), options.force)?;
    let verdicts = match &options.reference {
        None => {
            ensure!(
                !options.gate.is_given(),
                "--text, --ctx, --windows, --max-kld and --report measure against a source; add --reference SRC"
            );
            gate::verify(backend, &paths, None, terminal)?
        }
        Some(source) => {
            // An unreadable file should not wait for the reference to download.
            paths.iter().try_for_each(|path| {
                if path.is_dir() { Model::open(path).map(drop) } else { Container::open(path).map(drop) }
            })?;
            let reference =
                Located::find(source, terminal)?.open_with(options.tokenizer.as_deref(), terminal)?;
            let reference = reference.with_splitter(options.splitter.as_deref())?;
            let evaluation =
                Evaluation::prepare(&reference, &reference.tokenizer()?, &options.gate.options())?;
            let trial = evaluation.trial_of(&reference, &paths, options.gate.max_memory)?;
            reference.check_values()?;
            gate::verify(backend, &paths, Some(&trial), terminal)?
        }
    };
    let judged = || paths.iter().copied().zip(&verdicts);
    if let Some(page) = page {
        let subjects: Vec<_> =
            judged().map(|(path, verdict)| Subject { path, verdict, coverage: &[] }).collect();
        page.write(&measured_on(backend), &subjects)?;
    }
    let mut reports: Vec<Report> =
        judged().map(|(path, verdict)| Report::of_verdict(backend, path, verdict)).collect();
    if reports.len() == 1 {
        return Ok(reports.remove(0));
    }
    let passed = reports.iter().all(|report| report.passed);
    let text = reports.iter().map(|report| format!("{}\n", report.text)).collect::<String>()
        + &comparison(judged().collect());
    Ok(Report {
        passed,
        text,
        json: json!({ "passed": passed, "files": reports.iter().map(|report| &report.json).collect::<Vec<_>>() }),
    })
}

/// The files from the smallest up, each with a bar for its KLD.
fn comparison(mut files: Vec<(&Path, &Verdict)>) -> String {
    files.sort_by_key(|(_, verdict)| verdict.bytes);
    let kld = |verdict: &Verdict| verdict.scores.map(|scores| scores.kld.mean);
    let largest = files.iter().filter_map(|(_, verdict)| kld(verdict)).fold(0.0, f64::max);
    let row = |(path, verdict): &(&Path, &Verdict)| {
        let bar = bar(kld(verdict).unwrap_or(0.0), largest);
        let (kld, name) = (kld(verdict).map(figure).unwrap_or_default(), one_line(&path.to_string_lossy()));
        format!(
            "{:>10} {:>6.2} {kld:>10} {bar:<BAR_LENGTH$} {name}\n",
            size(verdict.bytes),
            verdict.bits_per_weight
        )
    };
    format!("{:>10} {:>6} {:>10}\n", "size", "bits", "mean KLD") + &files.iter().map(row).collect::<String>()
}
