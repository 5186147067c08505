//! `verify`.

use denforge_convert::{Evaluation, GateOptions, Located};
use denforge_formats::{Container, Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::gate;

use crate::arguments::{Gate, Verify};
use crate::report::Report;
use crate::terminal::Terminal;

impl Gate {
    pub fn options(&self) -> GateOptions {
        GateOptions {
            text: self.text.clone(),
            window: self.ctx,
            windows: self.windows,
            max_kld: self.max_kld,
        }
    }

    pub fn is_given(&self) -> bool {
        self.text.is_some() || self.ctx.is_some() || self.windows.is_some() || self.max_kld.is_some()
    }
}

pub fn verify(backend: &impl Backend, options: &Verify, terminal: &Terminal) -> Result<Report> {
    let verdict = match &options.reference {
        None => {
            ensure!(
                !options.gate.is_given(),
                "--text, --ctx, --windows and --max-kld measure against a source; add --reference SRC"
            );
            gate::verify(backend, &options.file, None, terminal)?
        }
        Some(source) => {
            // An unreadable file should not wait for the reference to download.
            Container::open(&options.file)?;
            let reference =
                Located::find(source, terminal)?.open_with(options.tokenizer.as_deref(), terminal)?;
            let evaluation =
                Evaluation::prepare(&reference, &reference.tokenizer()?, &options.gate.options())?;
            reference.check_values()?;
            gate::verify(backend, &options.file, Some(&evaluation.trial(&reference)), terminal)?
        }
    };
    Ok(Report::of_verdict(backend, &options.file, &verdict))
}
