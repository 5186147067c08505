//! A command's result, for people and for programs.

use std::path::Path;

use denforge_formats::{Fault, TensorInfo};
use denforge_kernels::Backend;
use denforge_runtime::gate::{Scores, Verdict};
use serde_json::{Value, json};

use crate::terminal::one_line;

const MAX_FAULTS_SHOWN: usize = 12;

#[derive(Debug)]
pub struct Report {
    pub passed: bool,
    pub text: String,
    pub json: Value,
}

pub fn size(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.2} GB", bytes / 1e9),
        bytes @ 1e6.. => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.1} kB", bytes / 1e3),
    }
}

/// An aligned line of a summary.
pub fn line(label: &str, value: impl AsRef<str>) -> String {
    format!("  {label:<16}{}\n", one_line(value.as_ref()))
}

/// Such as `210 NVFP4, 61 F32, 1 Q8_0`.
pub fn type_counts<'a>(tensors: impl IntoIterator<Item = &'a TensorInfo>) -> String {
    let mut counts = std::collections::BTreeMap::new();
    tensors.into_iter().for_each(|info| *counts.entry(info.encoding.name()).or_insert(0) += 1);
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

pub fn tensor_json(info: &TensorInfo) -> Value {
    json!({ "name": info.name, "type": info.encoding.name(), "shape": info.shape, "scaled": info.scaled })
}

/// Four significant digits, in whichever notation is shorter to read.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        1e-3..1e5 => format!("{value:.*}", (3 - value.abs().log10().floor() as i32).max(0) as usize),
        _ => format!("{value:.2e}"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub const BAR_LENGTH: usize = 24;

pub fn bar(value: f64, largest: f64) -> String {
    let length = BAR_LENGTH as f64;
    "#".repeat((length * value / largest.max(f64::MIN_POSITIVE)).clamp(0.0, length).ceil() as usize)
}

pub fn faults_json(faults: &[Fault]) -> Value {
    faults.iter().map(|fault| json!({ "subject": fault.subject, "problem": fault.problem })).collect()
}

pub fn measured_on(backend: &impl Backend) -> String {
    format!("{}, {} activations", backend.name(), backend.activations())
}

/// How closely the file's draft head follows the source's.
pub fn draft_agreement(verdict: &Verdict) -> Option<String> {
    let Scores { kld, same_top_token, .. } = verdict.draft_scores?;
    Some(format!("mean KLD {}, same top token {:.1}%", figure(kld.mean), 100.0 * same_top_token))
}

impl Report {
    pub fn passing(text: String, json: Value) -> Self {
        Self { passed: true, text, json }
    }

    pub fn of_verdict(backend: &impl Backend, path: &Path, verdict: &Verdict) -> Self {
        let scores = verdict.scores.as_ref();
        let json = json!({
            "passed": verdict.passed(),
            "file": path.to_string_lossy(),
            "bytes": verdict.bytes,
            "bits_per_weight": verdict.bits_per_weight,
            "device": backend.name(),
            "activations": backend.activations().to_string(),
            "scored_tokens": scores.map_or(0, |scores| scores.tokens),
            "kld": scores.map(|scores| scores.kld),
            "max_kld": verdict.max_kld,
            "same_top_token": scores.map(|scores| scores.same_top_token),
            "perplexity": scores.map(|scores| scores.perplexity),
            "draft_head": verdict.draft_scores.map(|scores| {
                json!({ "scored_tokens": scores.tokens, "kld": scores.kld, "same_top_token": scores.same_top_token })
            }),
            "worst_tensor": verdict.worst_tensor,
            "first_divergent_layer": verdict.first_divergent_layer,
            "failures": faults_json(&verdict.faults),
        });
        Self { passed: verdict.passed(), text: verdict_text(backend, path, verdict), json }
    }
}

fn verdict_text(backend: &impl Backend, path: &Path, verdict: &Verdict) -> String {
    let mut text = format!("{} {}\n", if verdict.passed() { "PASSED" } else { "FAILED" }, path.display());
    text += &line("size", format!("{}, {:.2} bits per weight", size(verdict.bytes), verdict.bits_per_weight));
    if let Some((scores, limit)) = verdict.scores.zip(verdict.max_kld) {
        let (kld, perplexity) = (scores.kld, scores.perplexity);
        text += &line("mean KLD", format!("{} ± {} (limit {limit})", figure(kld.mean), figure(kld.stderr)));
        text += &line(
            "",
            format!(
                "median {}, 99th percentile {}, largest {}",
                figure(kld.median),
                figure(kld.p99),
                figure(kld.max)
            ),
        );
        text += &line("same top token", format!("{:.1}%", 100.0 * scores.same_top_token));
        text += &line(
            "perplexity",
            format!("{} (source {})", figure(perplexity.candidate), figure(perplexity.reference)),
        );
        text.extend(draft_agreement(verdict).map(|agreement| line("draft head", agreement)));
        text += &line("measured on", format!("{} tokens, {}", scores.tokens, measured_on(backend)));
    } else {
        let checksums = if verdict.checksummed { " and checksums" } else { " (no checksums in the file)" };
        text += &line("checked", format!("structure, values{checksums}; KLD was not measured"));
    }
    for fault in verdict.faults.iter().take(MAX_FAULTS_SHOWN) {
        text += &line("failure", fault.to_string());
    }
    if verdict.faults.len() > MAX_FAULTS_SHOWN {
        text += &line("", format!("and {} more; --json lists all", verdict.faults.len() - MAX_FAULTS_SHOWN));
    }
    if let Some(layer) = &verdict.first_divergent_layer {
        text += &line("diverges from", layer);
    }
    text
}
