//! `quantize` and `convert`.

use std::time::Instant;

use denforge_convert::{Calibration, Gate, Job, Method, Plan};
use denforge_formats::{Encoding, Result, ensure};
use denforge_kernels::Backend;
use denforge_quantize::TypeRules;
use serde_json::{Value, json};

use crate::arguments::{Convert, Quantize};
use crate::report::{Report, line, size, tensor_json, type_counts};
use crate::terminal::Terminal;

const DEFAULT_CALIBRATION_TOKENS: usize = 16_384;

pub fn quantize(backend: &impl Backend, options: &Quantize, terminal: &Terminal) -> Result<Report> {
    let calibrated = options.method == Method::Best;
    ensure!(
        calibrated || (options.calib.is_none() && options.calib_tokens.is_none()),
        "--method fast uses no calibration; leave out --calib and --calib-tokens, or use --method best"
    );
    let tokens = options.calib_tokens.unwrap_or(DEFAULT_CALIBRATION_TOKENS);
    let calibration = calibrated.then(|| Calibration { file: options.calib.clone(), tokens });
    let encoding = options.convert.encoding.unwrap_or(Encoding::NVFP4);
    run(backend, &Job { calibration, ..job(&options.convert, Some(encoding), Gate::Always)? }, terminal)
}

pub fn convert(backend: &impl Backend, options: &Convert, terminal: &Terminal) -> Result<Report> {
    let gate = if options.gate.is_given() { Gate::Always } else { Gate::IfRounded };
    run(backend, &job(options, options.encoding, gate)?, terminal)
}

fn job(options: &Convert, encoding: Option<Encoding>, gate: Gate) -> Result<Job> {
    Ok(Job {
        source: options.source.clone(),
        output: options.output.clone(),
        rules: TypeRules::new(encoding, &options.tensor_type)?,
        calibration: None,
        gate: if options.no_verify { Gate::Never } else { gate },
        gate_options: options.gate.options(),
        dry_run: options.dry_run,
        force: options.force,
    })
}

fn run(backend: &impl Backend, job: &Job, terminal: &Terminal) -> Result<Report> {
    let started = Instant::now();
    let outcome = job.run(backend, terminal, |plan| {
        if !job.dry_run {
            terminal.note(plan_text(job, plan).trim_end());
        }
    })?;
    let plan = &outcome.plan;
    let mut report = match &outcome.written {
        Some((verdict, path)) => Report::of_verdict(backend, path, verdict),
        None => Report::passing(plan_text(job, plan) + &tensor_table(plan), plan_json(plan)),
    };
    let seconds = started.elapsed().as_secs_f64();
    if !job.dry_run {
        report.text += &line("time", format!("{seconds:.1} s"));
    }
    report.json["method"] = json!(plan.method.map(|method| method.to_string()));
    report.json["seconds"] = json!(seconds);
    Ok(report)
}

fn plan_text(job: &Job, plan: &Plan) -> String {
    let mut text = format!("Plan for {}\n", job.output.display());
    text += &line("size", format!("{}, {:.2} bits per weight", size(plan.bytes), plan.bits_per_weight()));
    text += &line("tensors", type_counts(plan.tensors()));
    if let Some(method) = plan.method {
        text += &line("method", method.to_string());
    }
    let mut remarks = std::collections::BTreeMap::<_, Vec<&str>>::new();
    for choice in &plan.choices {
        if let (Some(wanted), Some(columns)) = (choice.instead_of, choice.target.shape.last()) {
            let reason =
                format!("rows of {columns} do not fit {wanted}, so {} is used", choice.target.encoding);
            remarks.entry(("fallback", reason)).or_default().push(&choice.target.name);
        }
    }
    plan.dropped
        .iter()
        .for_each(|(name, rule)| remarks.entry(("left out", (*rule).to_owned())).or_default().push(name));
    for ((label, reason), names) in remarks {
        let others = if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
        text += &line(label, format!("{}{others}: {reason}", names[0]));
    }
    if plan.choices.iter().any(|choice| choice.rounds() && !choice.source.is_float()) {
        text += &line("note", "the source is already quantized, so weights are rounded twice");
    }
    text
}

fn tensor_table(plan: &Plan) -> String {
    let row = |choice: &denforge_quantize::Choice| {
        format!(
            "  {:<32} {:>5} -> {:<5} {:?}\n",
            choice.target.name, choice.source, choice.target.encoding, choice.target.shape
        )
    };
    "\n".to_owned() + &plan.choices.iter().map(row).collect::<String>()
}

fn plan_json(plan: &Plan) -> Value {
    json!({
        "dry_run": true,
        "bytes": plan.bytes,
        "bits_per_weight": plan.bits_per_weight(),
        "tensors": plan.tensors().map(tensor_json).collect::<Vec<_>>(),
        "dropped": plan.dropped.iter().map(|(name, rule)| json!({ "name": name, "rule": rule })).collect::<Vec<_>>(),
    })
}
