//! `quantize`, `convert` and `verify`, which are the library's jobs.

use std::sync::Arc;

use denforge_convert::{Format, Size};
use denforge_formats::Result;
use denforge_runtime::Progress;

use super::Report;
use crate::arguments::{Convert, Gate, Quantize, Verify, command_line};
use crate::device::Machine;
use crate::library::{Event, Job};
use crate::terminal::Terminal;

pub fn quantize(options: &Quantize) -> Job {
    let mut job = writing(Job::quantize(&options.convert.source, &options.convert.output), &options.convert);
    job.quantizing.method = Some(options.method);
    job.quantizing.calibration = options.calib.clone();
    job.quantizing.calibration_tokens = options.calib_tokens;
    job.quantizing.size = options.target_size.map(Size::Bytes).or(options.bits.map(Size::Bits));
    job
}

pub fn convert(options: &Convert) -> Job {
    writing(Job::convert(&options.source, &options.output), options)
}

pub fn verify(options: &Verify) -> Job {
    let mut job = judging(Job::verify(&options.files[0]), &options.gate);
    job.files = options.files.clone();
    job.source = options.reference.clone();
    job.tokenizer = options.tokenizer.clone();
    job.pre_tokenizer = options.splitter.clone();
    job.force = options.force;
    job
}

fn writing(mut job: Job, options: &Convert) -> Job {
    job.writing.format = options.den_compat.then_some(Format::DenCompat).or(options.format);
    job.writing.matrix_type = options.matrix_type;
    job.writing.tensor_types = options.tensor_type.clone();
    job.writing.plan = options.plan.clone();
    job.writing.save_plan = options.save_plan.clone();
    job.writing.split_size = options.split_size;
    job.writing.part = options.part;
    job.writing.no_verify = options.no_verify;
    job.writing.dry_run = options.dry_run;
    job.tokenizer = options.tokenizer.clone();
    job.pre_tokenizer = options.splitter.clone();
    job.force = options.force;
    judging(job, &options.gate)
}

fn judging(mut job: Job, gate: &Gate) -> Job {
    job.gate = gate.options();
    job.report = gate.report.clone();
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
