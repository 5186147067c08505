//! Chooses the device and its activations, and runs the command there.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Activations, Backend, Cpu, Cuda, Isa};
use denforge_runtime::Progress;

use crate::arguments::{Arguments, Command, Device};
use crate::commands::{
    bench, completions, diff, edit, gate, inspect, logits, merge, run, selftest, verify, write,
};
use crate::report::Report;
use crate::terminal::Terminal;

pub fn dispatch(arguments: &Arguments, terminal: &Terminal) -> Result<Report> {
    let cpu = Cpu::new(arguments.isa(), Activations::F32);
    let on_card = |cuda: &Cuda| {
        let fastest = if cuda.has_fp4() { Activations::Fp4Experts } else { Activations::Half };
        compute(cuda, fastest, None, arguments, terminal)
    };
    let open = |index| Cuda::open(index).map_err(|unavailable| unavailable.error);
    let obstacle = match (&arguments.command, arguments.device) {
        (Command::Inspect { file, tokenizer }, _) => {
            return inspect::inspect(file, tokenizer.as_deref(), terminal);
        }
        (Command::Edit(options), _) => return edit::edit(options, terminal),
        (Command::Diff(options), _) => return diff::diff(options, terminal),
        (&Command::Completions { shell }, _) => return Ok(completions::completions(shell)),
        (Command::Selftest(options), device) => {
            ensure!(device != Device::Cpu, "selftest compares a card with the CPU; leave out --device cpu");
            let index = if let Device::Cuda(index) = device { index } else { 0 };
            return selftest::selftest(&open(index)?, &cpu, options, !arguments.json);
        }
        (_, Device::Cuda(index)) => return on_card(&open(index)?),
        (_, Device::Cpu) => None,
        (_, Device::Auto) => match Cuda::open(0) {
            Ok(cuda) => match on_card(&cuda) {
                Err(error) if cuda.cannot_take_the_model() => Some(error),
                outcome => return outcome,
            },
            Err(unavailable) => (!unavailable.absent).then_some(unavailable.error),
        },
    };
    if let Some(error) = obstacle {
        terminal.warn(&format!("falling back to the CPU: {error}"));
    }
    ensure!(
        arguments.activations != Some(Activations::Half),
        "--activations half is for a GPU's tensor cores; on the CPU, use f32, int8, fp4 or fp4-experts"
    );
    compute(&cpu, Activations::Int8, Some(arguments.isa()), arguments, terminal)
}

/// Generation uses the device's `fastest` activations and the rest F32, unless the user chose.
fn compute<B: Backend>(
    device: &B,
    fastest: Activations,
    isa: Option<Isa>,
    arguments: &Arguments,
    terminal: &Terminal,
) -> Result<Report> {
    let [exact, fast] = [Activations::F32, fastest]
        .map(|default| device.with_activations(arguments.activations.unwrap_or(default)));
    match &arguments.command {
        Command::Quantize(options) => write::quantize(&exact, options, terminal),
        Command::Convert(options) => write::convert(&exact, options, terminal),
        Command::Verify(options) => verify::verify(&exact, options, terminal),
        Command::Merge(options) => merge::merge(&exact, options, terminal),
        Command::Logits(options) => logits::logits(&exact, options, terminal),
        Command::Run(options) => run::run(&fast, options, !arguments.json, terminal),
        Command::Bench(options) => bench::bench(&fast, isa, options, terminal),
        Command::Gate(options) => gate::gate([&exact, &fast], options, terminal),
        Command::Inspect { .. }
        | Command::Selftest(_)
        | Command::Edit(_)
        | Command::Diff(_)
        | Command::Completions { .. } => unreachable!("these run no model"),
    }
}
