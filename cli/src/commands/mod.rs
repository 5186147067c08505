//! Runs the command that was asked for.

mod bench;
mod completions;
mod diff;
mod edit;
mod gate;
mod inspect;
mod job;
mod logits;
mod merge;
mod placement;
mod report;
mod run;
mod selftest;

use std::sync::Arc;

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Cuda};

use crate::arguments::{Arguments, Command};
use crate::device::{Backends, Device, Work};
use crate::terminal::Terminal;
pub use report::Report;

pub fn dispatch(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<Report> {
    let machine = arguments.machine();
    match &arguments.command {
        Command::Quantize(options) => job::run(job::quantize(options)?, machine, terminal),
        Command::Convert(options) => job::run(job::convert(options)?, machine, terminal),
        Command::Verify(options) => job::run(job::verify(options), machine, terminal),
        Command::Inspect { file, tokenizer } => {
            machine.with_threads(|| inspect::inspect(file, tokenizer.as_deref(), terminal))
        }
        Command::Edit(options) => machine.with_threads(|| edit::edit(options, terminal)),
        Command::Diff(options) => machine.with_threads(|| diff::diff(options, terminal)),
        &Command::Completions { shell } => Ok(completions::completions(shell)),
        Command::Selftest(options) => machine.with_threads(|| {
            ensure!(
                machine.device != Device::Cpu,
                "selftest compares a card with the CPU; leave out --device cpu"
            );
            let index = if let Device::Cuda(index) = machine.device { index } else { 0 };
            let card = Cuda::open(index).map_err(|unavailable| unavailable.error)?;
            selftest::selftest(&card, &machine.cpu(), options, !arguments.json)
        }),
        _ => machine.run(&WithModel { arguments, terminal }, &**terminal),
    }
}

/// A command that runs a model, and is not one of the library's jobs.
struct WithModel<'a> {
    arguments: &'a Arguments,
    terminal: &'a Terminal,
}

impl Work for WithModel<'_> {
    type Output = Report;

    fn run<B: Backend>(&self, backends: &Backends<B>) -> Result<Report> {
        let Self { arguments, terminal } = *self;
        match &arguments.command {
            Command::Merge(options) => merge::merge(&backends.exact, options, terminal),
            Command::Logits(options) => logits::logits(&backends.exact, options, terminal),
            Command::Run(options) => run::run(&backends.fast, options, !arguments.json, terminal),
            Command::Bench(options) => bench::bench(&backends.fast, backends.isa, options, terminal),
            Command::Gate(options) => gate::gate(backends, options, terminal),
            _ => unreachable!("dispatch runs the others itself"),
        }
    }
}
