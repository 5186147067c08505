//! A model card: what someone who is choosing a file needs to know, and no more.

use std::collections::{BTreeMap, BTreeSet};

use denforge_formats::{Container, Metadata};
use serde_json::json;

use super::content::{Findings, Subject, by_size};
use super::{Block, markdown, table};
use crate::text::{figure, percent, size};

/// Below these, the summary of a verdict says that a file loses a little, and very little.
const LITTLE: f64 = 0.1;
const VERY_LITTLE: f64 = 0.01;
const MOST_TYPES: usize = 3;
const MEANING: &str = "KLD, the Kullback-Leibler divergence, measures how far a file's next-token probabilities are \
                       from the original model's: 0 means the same, and lower is better. \"Same top token\" is how \
                       often the two agree on the likeliest token.";

fn open(subject: &Subject) -> Option<Container> {
    Container::open(&subject.judged.path).ok()
}

fn is_hub_id(name: &&str) -> bool {
    name.split('/').count() == 2
}

/// The repository that the files are quantized from, or else one that their source was trained from.
fn base_model(keys: &Metadata) -> Option<(&str, &'static str)> {
    let text = |key: &str| keys.get::<&str>(key).ok().flatten();
    let parent =
        text("general.base_model.0.repo_url").and_then(|url| url.strip_prefix("https://huggingface.co/"));
    let parent = text("denforge.base").filter(is_hub_id).or(parent);
    text("denforge.source")
        .filter(is_hub_id)
        .map(|id| (id, "quantized"))
        .or(parent.map(|id| (id, "finetune")))
}

/// The front matter and the title, from the keys of the smallest file.
pub fn opening(findings: &Findings) -> String {
    let file = by_size(findings.subjects).first().and_then(open);
    let keys = file.as_ref().map(|file| file.metadata.clone()).unwrap_or_default();
    let text = |key: &str| keys.get::<&str>(key).ok().flatten();
    let base = base_model(&keys);
    let fields = [
        ("base_model", base.map(|(id, _)| id)),
        ("base_model_relation", base.map(|(_, relation)| relation)),
        ("license", text("general.license")),
        ("license_name", text("general.license.name")),
        ("license_link", text("general.license.link")),
    ];
    // A JSON string is YAML too, whatever it holds.
    let lines = fields.iter().filter_map(|(name, value)| Some(format!("{name}: {}\n", json!((*value)?))));
    let format = file.as_ref().map_or("compressed-tensors".to_owned(), |file| file.kind.to_string());
    let title = markdown::escape(text("general.name").unwrap_or("Quantized model"));
    format!("---\n{}tags: [{format}, denforge]\n---\n\n# {title}\n\n", lines.collect::<String>())
}

/// Those that hold the most weights, with their shares.
fn types(subject: &Subject) -> String {
    let mut weights = BTreeMap::new();
    for tensor in open(subject).iter().flat_map(|file| file.tensors.values()) {
        *weights.entry(tensor.encoding().name()).or_insert(0) += tensor.rows() * tensor.columns();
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
    let scored: Vec<_> = passed
        .filter_map(|subject| Some((subject.name(), subject.judged.verdict.scores?.kld.mean)))
        .collect();
    if scored.len() < 2 {
        return subjects.first()?.judged.verdict.summary();
    }
    let mut advice =
        "Take the file with the lowest KLD that fits your memory, with room left for the context.".to_owned();
    let smallest_under = |limit: f64| scored.iter().find(|(_, kld)| *kld < limit).map(|(name, _)| name);
    let [good, best] = [LITTLE, VERY_LITTLE].map(smallest_under);
    match good {
        None => advice += " Each of them loses a noticeable amount.",
        Some(name) if good != best => {
            advice += &format!(" {name} is the smallest that loses only a little (KLD under {LITTLE}).")
        }
        Some(_) => {}
    }
    advice.extend(
        best.map(|name| format!(" {name} is the smallest that loses very little (under {VERY_LITTLE}).")),
    );
    Some(advice)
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
    let scores = subjects.iter().find_map(|subject| subject.judged.verdict.scores);
    let perplexity = scores
        .map(|scores| format!(" The original's perplexity is {}.", figure(scores.perplexity.reference)));
    blocks.push(Block::Paragraph(format!("{MEANING}{}", perplexity.unwrap_or_default())));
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
    // A card is published, and the job's other warnings name paths on this machine.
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
    measured.unwrap_or_default() + super::content::METHOD
}
