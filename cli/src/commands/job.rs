//! `quantize`, `convert` and `verify`, which are the library's jobs.

use std::sync::Arc;

use denforge_convert::{Format, Size};
use denforge_formats::{Result, ensure};
use denforge_runtime::Progress;

use super::Report;
use crate::arguments::{Convert, Gate, Quantize, Verify, command_line};
use crate::device::Machine;
use crate::library::{Event, Job, Rung, Type};
use crate::terminal::Terminal;

pub fn quantize(options: &Quantize) -> Result<Job> {
    let Quantize { convert, target_size, bits, .. } = options;
    let mut job = writing(Job::quantize(&convert.source, &convert.output), convert);
    job.quantizing.method = Some(options.method);
    job.quantizing.calibration = options.calib.clone();
    job.quantizing.fp4_share = options.fp4_share;
    job.quantizing.calibration_tokens = options.calib_tokens;
    job.quantizing.trained_tokens = options.train_tokens;
    job.quantizing.time = options.time;
    job.quantizing.context = options.context;
    job.quantizing.save_imatrix = options.save_imatrix.clone();

    let bytes = target_size.iter().flat_map(|sizes| &sizes.0).copied().map(Size::Bytes);
    let fits = options.fit.iter().flat_map(|fits| &fits.0).copied().map(Size::Memory);
    let mut rungs: Vec<Rung> =
        bytes.chain(fits).chain(bits.iter().copied().map(Size::Bits)).map(Rung::Mix).collect();
    if rungs.is_empty() {
        for name in &convert.types {
            ensure!(
                !options.pure || name.of_tensor.is_some(),
                "--pure takes a tensor's type, such as q3_k, and not a mix"
            );
            // Under four bits, one type for all matrices is a poor use of the bytes.
            let pure =
                name.of_tensor.filter(|kind| options.pure || kind.0.bits() >= 4.0 || name.of_file.is_none());
            rungs.extend(pure.map(Rung::Pure).or(name.of_file.map(Size::Like).map(Rung::Mix)));
        }
    } else {
        job.writing.matrix_type = one_type(convert, "beside a size, --type is the coarsest type to use")?;
    }
    match rungs.first() {
        Some(&Rung::Mix(size)) => job.quantizing.size = Some(size),
        Some(&Rung::Pure(kind)) => job.writing.matrix_type = Some(kind),
        None => {}
    }
    job.quantizing.more = rungs.into_iter().skip(1).collect();
    Ok(job)
}

fn one_type(options: &Convert, why: &str) -> Result<Option<Type>> {
    let first = options.types.first().and_then(|name| name.of_tensor);
    ensure!(options.types.len() == usize::from(first.is_some()), "{why}; give one tensor type, such as q4_k");
    Ok(first)
}

pub fn convert(options: &Convert) -> Result<Job> {
    let mut job = writing(Job::convert(&options.source, &options.output), options);
    job.writing.matrix_type = one_type(options, "only `denforge quantize` makes mixes and several files")?;
    Ok(job)
}

pub fn verify(options: &Verify) -> Job {
    let mut job = judging(Job::verify(&options.files[0]), &options.gate);
    job.files = options.files.clone();
    job.source = options.reference.clone();
    job.base = options.base.clone();
    job.tokenizer = options.tokenizer.clone();
    job.pre_tokenizer = options.splitter.clone();
    job.force = options.force;
    job
}

fn writing(mut job: Job, options: &Convert) -> Job {
    job.writing.format = options.den_compat.then_some(Format::DenCompat).or(options.format);
    job.writing.tensor_types = options.tensor_type.clone();
    job.writing.mmproj = options.mmproj.unwrap_or_default();
    job.writing.plan = options.plan.clone();
    job.writing.save_plan = options.save_plan.clone();
    job.writing.split_size = options.split_size;
    job.writing.part = options.part;
    job.writing.no_verify = options.no_verify;
    job.writing.dry_run = options.dry_run;
    job.base = options.base.clone();
    job.tokenizer = options.tokenizer.clone();
    job.pre_tokenizer = options.splitter.clone();
    job.force = options.force;
    judging(job, &options.gate)
}

fn judging(mut job: Job, gate: &Gate) -> Job {
    job.gate = gate.options();
    job.reports = gate.report.clone();
    job.max_memory = gate.max_memory;
    job
}

pub fn run(mut job: Job, machine: Machine, terminal: &Arc<Terminal>) -> Result<Report> {
    job.machine = machine;
    job.command_line = Some(command_line());
    let terminal = Arc::clone(terminal);
    let show = move |event: Event| match event {
        Event::Step { label, done: 0, total } => terminal.begin(label, total),
        Event::Step { done, .. } => terminal.reach(done),
        Event::Numbered { step, steps } => terminal.number(step, steps),
        Event::Planned(plan) => terminal.note(plan.to_string().trim_end()),
        Event::Warning(message) => terminal.warn(message),
    };
    Ok(Report::of(&job.on_progress(show).execute()?))
}
