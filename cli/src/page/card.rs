//! A model card: what someone who is choosing a file needs to know, and no more.

use std::collections::{BTreeMap, BTreeSet};

use denforge_convert::Credits;
use denforge_formats::{Container, TensorInfo};
use denforge_runtime::Model;
use denforge_runtime::gate::Loss;
use serde_json::json;

use super::content::{self, Findings, Subject, by_size};
use super::{Block, markdown, table};
use crate::text::{figure, percent, size};

const MOST_TYPES: usize = 3;

/// A rejected file is not uploaded, so it is left out unless nothing else is left.
pub fn listed<'a>(subjects: &[Subject<'a>]) -> Vec<Subject<'a>> {
    let is_kept =
        |subject: &&Subject| subject.judged.verdict.passed() || !subject.name().ends_with(".rejected");
    let kept: Vec<Subject> = subjects.iter().filter(is_kept).copied().collect();
    if kept.is_empty() { subjects.to_vec() } else { kept }
}

/// The front matter and the title, from the keys of the smallest file.
pub fn opening(findings: &Findings) -> String {
    let smallest = by_size(findings.subjects).first().map(|subject| Credits::of(&subject.judged.path));
    let Credits { name, format, base_models, relation, licence } = smallest.unwrap_or_default();
    let mut fields = Vec::new();
    if let [first, others @ ..] = &base_models[..] {
        fields.push(("base_model", if others.is_empty() { json!(first) } else { json!(base_models) }));
        fields.push(("base_model_relation", json!(relation)));
    }
    fields.extend(licence.into_iter().map(|(field, text)| (field, json!(text))));
    // JSON is YAML too, whatever it holds.
    let lines: String = fields.iter().map(|(field, value)| format!("{field}: {value}\n")).collect();
    let title = markdown::escape(name.as_deref().unwrap_or("Quantized model"));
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
        scores.map(|scores| figure(scores.kld.mean)).unwrap_or_default(),
        scores.map(|scores| percent(scores.same_top_token)).unwrap_or_default(),
        scores.map(|scores| figure(scores.perplexity.candidate)).unwrap_or_default(),
    ]
}

/// `subjects` are in the order of their sizes.
fn advice(subjects: &[Subject]) -> Option<String> {
    let passed = subjects.iter().filter(|subject| subject.judged.verdict.passed());
    let scored: Vec<_> =
        passed.filter_map(|subject| Some((subject.name(), subject.judged.verdict.loss()?))).collect();
    if scored.len() < 2 {
        return subjects.first()?.judged.verdict.summary();
    }
    let mut advice =
        "Take the file with the lowest KLD that fits your memory, with room left for the context.".to_owned();
    let smallest_within = |most: Loss| scored.iter().find(|(_, loss)| *loss <= most).map(|(name, _)| name);
    let [good, best] = [Loss::Little, Loss::VeryLittle].map(smallest_within);
    match good {
        None => {
            advice += &format!(" Even the best of them loses {}.", scored.iter().map(|(_, loss)| loss).min()?)
        }
        Some(name) if good != best => advice += &format!(" {name} is the smallest that loses only a little."),
        Some(_) => {}
    }
    advice.extend(best.map(|name| format!(" {name} is the smallest that loses very little.")));
    Some(advice)
}

fn meaning(findings: &Findings) -> String {
    let reference = findings.reference();
    let mut text = format!(
        "KLD, the Kullback-Leibler divergence, measures how far a file's next-token probabilities are from those of \
         {reference}: 0 means the same, and lower is better. \"Same top token\" is how often the two agree on the \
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
    let mut blocks = vec![Block::Table(table(headers, subjects.iter().map(row)))];
    blocks.extend(plot.map(|name| Block::Image(name, "Size against KLD")));
    blocks.push(Block::Paragraph(meaning(findings)));
    blocks.push(Block::Heading("Which file to pick".into()));
    blocks.extend(advice(&subjects).map(Block::Paragraph));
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
