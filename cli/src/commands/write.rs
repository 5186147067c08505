//! `quantize` and `convert`.

use std::time::Instant;

use denforge_convert::{Calibration, Format, Gate, Job, Method, Part, Plan, Size, Types};
use denforge_formats::{ContainerKind, Encoding, Result, ensure};
use denforge_kernels::Backend;
use denforge_quantize::{Choice, Coverage, MIN_TOKENS, TypeRules};
use serde_json::{Value, json};

use crate::arguments::{Convert, Quantize};
use crate::page::Subject;
use crate::report::{Report, line, measured_on, size, tensor_json, type_counts};
use crate::terminal::Terminal;

pub fn quantize(backend: &impl Backend, options: &Quantize, terminal: &Terminal) -> Result<Report> {
    let calibrated = options.method == Method::Best;
    ensure!(
        calibrated || (options.calib.is_none() && options.calib_tokens.is_none()),
        "--method fast uses no calibration; leave out --calib and --calib-tokens, or use --method best"
    );
    let calibration =
        calibrated.then(|| Calibration { file: options.calib.clone(), tokens: options.calib_tokens });
    let size = options.target_size.map(Size::Bytes).or(options.bits.map(Size::Bits));
    let encoding = options.convert.encoding.or(size.is_none().then_some(Encoding::NVFP4));
    let mut job = job(&options.convert, encoding, Gate::Always)?;
    (job.calibration, job.types.size) = (calibration, size);
    run(backend, &job, &options.convert, terminal)
}

pub fn convert(backend: &impl Backend, options: &Convert, terminal: &Terminal) -> Result<Report> {
    let gate = if options.gate.is_given() { Gate::Always } else { Gate::IfRounded };
    run(backend, &job(options, options.encoding, gate)?, options, terminal)
}

fn format(options: &Convert) -> Result<Format> {
    let by_name = ContainerKind::for_output(&options.output);
    if !options.den_compat {
        return options.format.map_or_else(|| by_name.map(Format::Container), Ok);
    }
    ensure!(
        matches!(by_name, Ok(ContainerKind::Den)),
        "{}: --den-compat writes a .den; end the name in .den",
        options.output.display()
    );
    Ok(Format::DenCompat)
}

fn job(options: &Convert, encoding: Option<Encoding>, gate: Gate) -> Result<Job> {
    Ok(Job {
        source: options.source.clone(),
        tokenizer: options.tokenizer.clone(),
        splitter: options.splitter.clone(),
        output: options.output.clone(),
        format: format(options)?,
        types: Types {
            rules: TypeRules::new(encoding, &options.tensor_type)?,
            saved_plan: options.plan.clone(),
            size: None,
        },
        save_plan: options.save_plan.clone(),
        calibration: None,
        gate: if options.no_verify { Gate::Never } else { gate },
        gate_options: options.gate.options(),
        part: options.part,
        split_size: options.split_size,
        max_memory: options.gate.max_memory,
        dry_run: options.dry_run,
        force: options.force,
    })
}

fn run(backend: &impl Backend, job: &Job, options: &Convert, terminal: &Terminal) -> Result<Report> {
    let others = [
        Some(&options.source),
        options.plan.as_ref(),
        job.calibration.as_ref().and_then(|given| given.file.as_ref()),
    ];
    let page = options
        .gate
        .page(&others.into_iter().flatten().map(|path| path.as_path()).collect::<Vec<_>>(), options.force)?;
    ensure!(
        page.is_none() || !(options.no_verify || options.dry_run),
        "--report shows what the gate found; leave out --no-verify and --dry-run"
    );
    let started = Instant::now();
    let outcome = job.run(backend, terminal, |plan| {
        if !job.dry_run {
            terminal.note(plan_text(job, plan).trim_end());
        }
    })?;
    let plan = &outcome.plan;
    if let Some((page, (verdict, path))) = page.zip(outcome.written.as_ref()) {
        page.write(&measured_on(backend), &[Subject { path, verdict, coverage: &outcome.coverage }])?;
    }
    let mut report = match &outcome.written {
        Some((verdict, path)) => Report::of_verdict(backend, path, verdict),
        None => Report::passing(plan_text(job, plan) + &tensor_table(plan), plan_json(plan)),
    };
    let seconds = started.elapsed().as_secs_f64();
    if !job.dry_run {
        report.text += &coverage_text(&outcome.coverage);
        report.json["expert_coverage"] = outcome.coverage.iter().map(|stack| json!({ "tensor": stack.tensor, "tokens": stack.tokens, "data_free": stack.data_free })).collect();
        report.text += &line("time", format!("{seconds:.1} s"));
    }
    report.json["method"] = json!(plan.method.map(|method| method.to_string()));
    report.json["shards"] = json!(plan.shards);
    report.json["seconds"] = json!(seconds);
    Ok(report)
}

fn plan_text(job: &Job, plan: &Plan) -> String {
    let mut text = format!("Plan for {}\n", job.output.display());
    text += &line("size", format!("{}, {:.2} bits per weight", size(plan.bytes), plan.bits_per_weight()));
    if plan.shards > 1 {
        text += &line("shards", plan.shards.to_string());
    }
    if let Some(Part { index, count }) = job.part {
        text += &line("part", format!("{index} of {count}; `denforge merge` joins and gates the parts"));
    }
    text += &line("tensors", type_counts(plan.tensors()));
    text += &line("peak memory", format!("about {}", size(plan.peak_memory)));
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
    for note in notes(plan) {
        text += &line("note", note);
    }
    text
}

fn notes(plan: &Plan) -> Vec<String> {
    let any = |wanted: &dyn Fn(&Choice) -> bool| plan.choices.iter().any(wanted);
    let repacked: usize = plan
        .choices
        .iter()
        .filter(|choice| choice.repacks_mxfp4())
        .map(|choice| choice.target.elements())
        .sum();
    let larger = format!(
        "MXFP4 becomes NVFP4 exactly wherever its exponents allow, and is then {} larger than as MXFP4 (4.5 bits for 4.25); `convert` keeps MXFP4",
        size(repacked as u64 / 32)
    );
    let notes = [
        (repacked > 0, larger.as_str()),
        (
            any(&|choice| choice.rounds() && !choice.source.is_float() && !choice.repacks_mxfp4()),
            "some of the source is already quantized, so those weights are rounded twice, and the gate's reference is quantized too",
        ),
        (
            any(&|choice| {
                choice.source == Encoding::Fp8 { fits_bf16: false } && choice.target.encoding == Encoding::F32
            }),
            "only F32 holds FP8 with F32 scales exactly; --type bf16 halves the size",
        ),
    ];
    notes.into_iter().filter(|note| note.0).map(|note| note.1.to_owned()).collect()
}

fn coverage_text(coverage: &[Coverage]) -> String {
    let counts = || coverage.iter().flat_map(|stack| stack.tokens.iter());
    let (Some(least), Some(most)) = (counts().min(), counts().max()) else { return String::new() };
    let mut text = line("experts", format!("calibration gave each from {least} to {most} tokens"));
    let mut missed =
        coverage.iter().flat_map(|stack| stack.data_free.iter().map(move |&expert| (stack, expert)));
    if let Some((stack, expert)) = missed.next() {
        text += &line(
            "",
            format!(
                "{} of {} matrices had under {MIN_TOKENS} usable tokens and fell back to the data-free search, the first being expert {expert} of {} ({} tokens); raise --calib-tokens",
                1 + missed.count(),
                counts().count(),
                stack.tensor,
                stack.tokens[expert]
            ),
        );
    }
    text
}

fn tensor_table(plan: &Plan) -> String {
    let row = |choice: &Choice| {
        format!(
            "  {:<40} {:>6} -> {:<6} {:?}\n",
            choice.target.name, choice.source, choice.target.encoding, choice.target.shape
        )
    };
    "\n".to_owned() + &plan.choices.iter().map(row).collect::<String>()
}

fn plan_json(plan: &Plan) -> Value {
    json!({
        "dry_run": true,
        "bytes": plan.bytes,
        "peak_memory_bytes": plan.peak_memory,
        "bits_per_weight": plan.bits_per_weight(),
        "tensors": plan.tensors().map(tensor_json).collect::<Vec<_>>(),
        "notes": notes(plan),
        "dropped": plan.dropped.iter().map(|(name, rule)| json!({ "name": name, "rule": rule })).collect::<Vec<_>>(),
    })
}
