//! A model card: what someone who is choosing a file needs to know, and no more.

use std::collections::{BTreeMap, BTreeSet};

use denforge_convert::Credits;
use denforge_formats::{Container, TensorInfo};
use denforge_runtime::Model;
use denforge_runtime::gate::Loss;
use serde_json::json;

use super::content::{self, Findings, Subject, by_size};
use super::usage::{self, Listed};
use super::{Block, answers, markdown, table};
use crate::text::{figure, percent, size};

const MOST_TYPES: usize = 3;

/// A rejected file is not uploaded, so it is left out unless nothing else is left.
pub fn listed<'a>(subjects: &[Subject<'a>]) -> Vec<Subject<'a>> {
    let is_kept =
        |subject: &&Subject| subject.judged.verdict.passed() || !subject.name().ends_with(".rejected");
    let kept: Vec<Subject> = subjects.iter().filter(is_kept).copied().collect();
    if kept.is_empty() { subjects.to_vec() } else { kept }
}

/// From the keys of the smallest model.
fn credits(findings: &Findings) -> Credits {
    by_size(findings.subjects).first().map(|subject| Credits::of(&subject.judged.path)).unwrap_or_default()
}

pub fn title(findings: &Findings) -> String {
    credits(findings).name.unwrap_or_else(|| "Quantized model".to_owned())
}

fn mmproj<'a>(subjects: &'a [Subject<'a>]) -> Option<&'a Subject<'a>> {
    subjects.iter().find(|subject| subject.judged.verdict.passed() && subject.judged.verdict.scores.is_none())
}

/// The front matter and the title.
pub fn opening(findings: &Findings) -> String {
    let Credits { format, base_models, relation, licence, .. } = credits(findings);
    let mut fields = Vec::new();
    if let [first, others @ ..] = &base_models[..] {
        fields.push(("base_model", if others.is_empty() { json!(first) } else { json!(base_models) }));
        fields.push(("base_model_relation", json!(relation)));
    }
    fields.extend(licence.into_iter().map(|(field, text)| (field, json!(text))));
    let task = if mmproj(findings.subjects).is_some() { "image-text-to-text" } else { "text-generation" };
    fields.push(("pipeline_tag", json!(task)));
    // JSON is YAML too, whatever it holds.
    let lines: String = fields.iter().map(|(field, value)| format!("{field}: {value}\n")).collect();
    let title = markdown::escape(&title(findings));
    format!("---\n{lines}tags: [{format}, denforge]\n---\n\n# {title}\n\n")
}

fn tensors(subject: &Subject) -> Vec<TensorInfo> {
    let path = &subject.judged.path;
    if let Ok(file) = Container::open(path) {
        return file.tensors.iter().map(|(name, tensor)| tensor.info(name)).collect();
    }
    let of_export = |model: Model| model.specs.iter().filter_map(|spec| model.info(spec).ok()).collect();
    Model::open(path).map(of_export).unwrap_or_default()
}

/// Those that hold the most weights, with their shares.
fn types(subject: &Subject) -> String {
    let mut weights = BTreeMap::new();
    for info in tensors(subject) {
        *weights.entry(info.encoding.name()).or_insert(0) += info.elements();
    }
    let all: usize = weights.values().sum();
    let mut weights = Vec::from_iter(weights);
    weights.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let shares = weights.into_iter().map(|(name, count)| (name, 100.0 * count as f64 / all as f64));
    let shown = shares.filter(|(_, share)| *share >= 1.0).take(MOST_TYPES);
    shown.map(|(name, share)| format!("{name} {share:.0}%")).collect::<Vec<_>>().join(", ")
}

fn row(subject: &Subject) -> [String; 7] {
    let verdict = &subject.judged.verdict;
    let scores = verdict.scores;
    [
        subject.name() + if verdict.passed() { "" } else { " (failed)" },
        size(verdict.bytes),
        format!("{:.2}", verdict.bits_per_weight),
        types(subject),
        scores
            .map(|scores| format!("{} ± {}", figure(scores.kld.mean), figure(scores.kld.stderr)))
            .unwrap_or_default(),
        scores.map(|scores| percent(scores.same_top_token)).unwrap_or_default(),
        scores.map(|scores| figure(scores.perplexity.candidate)).unwrap_or_default(),
    ]
}

/// The files to choose from, in the order of their sizes. Those for rare runtimes are left out if there are others.
fn choices<'a>(files: &'a [Listed<'a>]) -> Vec<&'a Listed<'a>> {
    let mut passed: Vec<&Listed> = files.iter().filter(|file| file.subject.judged.verdict.passed()).collect();
    if passed.iter().any(|file| file.runtime.is_common()) {
        passed.retain(|file| file.runtime.is_common());
    }
    passed
}

fn smallest_within<'a>(choices: &[&'a Listed<'a>], most: Loss) -> Option<&'a Listed<'a>> {
    choices.iter().copied().find(|file| file.subject.judged.verdict.loss().is_some_and(|loss| loss <= most))
}

fn advice(files: &[Listed]) -> Option<String> {
    let choices = choices(files);
    if files.len() < 2 || choices.is_empty() {
        return files.first()?.subject.judged.verdict.summary();
    }
    let mut advice =
        "Take the file with the lowest KLD that your runtime loads and that fits your memory.".to_owned();
    let [good, best] = [Loss::Little, Loss::VeryLittle]
        .map(|most| smallest_within(&choices, most).map(|file| file.subject.name()));
    if choices.len() < files.iter().filter(|file| file.subject.judged.verdict.passed()).count() {
        advice += " The rest of this advice leaves out the files that only a recent or rare runtime loads.";
    }
    match &good {
        None => {
            let least = choices.iter().filter_map(|file| file.subject.judged.verdict.loss()).min()?;
            advice += &format!(" Even the best of them loses {least}.");
        }
        Some(name) if good != best => advice += &format!(" {name} is the smallest that loses only a little."),
        Some(_) => {}
    }
    advice.extend(best.map(|name| format!(" {name} is the smallest that loses very little.")));
    Some(advice)
}

fn running(findings: &Findings, files: &[Listed]) -> Vec<Block> {
    let choices = choices(files);
    let Some(file) = smallest_within(&choices, Loss::Little).or(choices.last().copied()) else {
        return Vec::new();
    };
    let Credits { base_models, relation, .. } = credits(findings);
    let source = base_models.first().filter(|_| relation == "quantized");
    let mut blocks = usage::commands(file, mmproj(findings.subjects), source.map(String::as_str));
    blocks.extend(usage::checking(&file.subject.judged.path));
    blocks
}

fn meaning(findings: &Findings) -> String {
    let reference = findings.reference();
    let mut text = format!(
        "KLD, the Kullback-Leibler divergence, measures how far a file's next-token probabilities are from those of \
         {reference}: 0 means the same, and lower is better. After ± comes its standard error. \"Same top token\" is how often the two agree on the \
         likeliest token."
    );
    let scores = findings.subjects.iter().find_map(|subject| subject.judged.verdict.scores);
    text.extend(
        scores.map(|scores| format!(" The source's perplexity is {}.", figure(scores.perplexity.reference))),
    );
    if reference.quantized.is_some() {
        text += " What the source had lost already is not in these figures.";
    }
    text
}

pub fn blocks(findings: &Findings, plot: Option<String>) -> Vec<Block> {
    let subjects = by_size(findings.subjects);
    let headers = [
        ("File", false),
        ("Size", true),
        ("Bits per weight", true),
        ("Main types", false),
        ("Mean KLD", true),
        ("Same top token", true),
        ("Perplexity", true),
    ];
    let files: Vec<Listed> = subjects.iter().filter_map(Listed::of).collect();
    let link = |subject: &Subject| {
        (subject.judged.verdict.passed() && subject.judged.path.is_file()).then(|| subject.name())
    };
    let links = subjects.iter().map(link).collect();
    let mut blocks = vec![Block::Files(table(headers, subjects.iter().map(row)), links)];
    blocks.extend(plot.map(|name| Block::Image(name, "Size against KLD")));
    blocks.push(Block::Paragraph(meaning(findings)));
    blocks.push(Block::Heading("Which file to pick".into()));
    blocks.extend(advice(&files).map(Block::Paragraph));
    for subject in &subjects {
        let name = subject.name();
        match subject.judged.verdict.faults.first() {
            Some(fault) => {
                blocks.push(Block::Paragraph(format!("Do not use {name}, which failed: {fault}.")))
            }
            None if subject.judged.verdict.scores.is_none() => blocks.push(Block::Paragraph(format!(
                "For images or sound, also give llama.cpp {name} with --mmproj."
            ))),
            None => {}
        }
    }
    if let pairs @ [_, ..] = &content::neighbours(&subjects)[..] {
        let summary = "Whether the differences are more than noise";
        blocks.push(Block::Folded(
            summary.into(),
            table([("Files of neighbouring sizes", false)], pairs.to_vec()),
        ));
    }
    blocks.extend(usage::memory(&files));
    blocks.extend(running(findings, &files));
    blocks.extend(answers::of_files(&subjects));
    // The job's other warnings are for its maker.
    let warnings = findings.subjects.iter().flat_map(|subject| &subject.judged.verdict.warnings);
    let warnings: BTreeSet<_> = warnings.map(|warning| [warning.clone()]).collect();
    if !warnings.is_empty() {
        blocks.push(Block::Folded("Warnings".into(), table([("Warning", false)], warnings)));
    }
    blocks
}

pub fn method(findings: &Findings) -> String {
    let tokens = findings
        .subjects
        .iter()
        .filter_map(|subject| subject.judged.verdict.scores)
        .map(|scores| scores.tokens);
    let measured = tokens
        .max()
        .map(|tokens| format!("KLD was measured on {tokens} tokens ({}). ", findings.measured_on));
    measured.unwrap_or_default() + &content::method(findings)
}
