//! An outcome as the command prints it.

use std::collections::BTreeMap;
use std::fmt;

use denforge_convert::{CalibrationPlan, Estimate, Footprint, Method, Part};
use denforge_quantize::{Coverage, MIN_TOKENS};
use denforge_runtime::gate::AnswerReport;

use super::{FileReport, Neighbours, Outcome, PlanReport, PlannedTensor};
use crate::text::{
    BAR_LENGTH, activations_text, agreement, bar, figure, interval, line, one_line, percent, printable,
    quoted, size, type_counts,
};

const MAX_FAILURES_SHOWN: usize = 12;

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Planned(plan) => {
                format!("{plan}\n") + &plan.tensors.iter().map(tensor_row).collect::<String>()
            }
            Self::Written(written) => {
                let time = line("time", format!("{:.1} s", written.seconds));
                let command = written.file.passed.then(|| {
                    command(
                        &written.file.file,
                        written.file.mmproj.as_ref().map(|mmproj| &*mmproj.file),
                        &written.memory,
                    )
                });
                written.file.to_string()
                    + &coverage(&written.expert_coverage)
                    + &command.unwrap_or_default()
                    + &time
            }
            Self::Verified(file) => file.to_string(),
            Self::Compared(all) => several(&all.files, &all.neighbours),
            Self::Ladder(ladder) if ladder.files.is_empty() => {
                ladder.plans.iter().map(|plan| format!("{plan}\n")).collect()
            }
            Self::Ladder(ladder) => {
                several(&ladder.files, &ladder.neighbours) + &line("time", format!("{:.1} s", ladder.seconds))
            }
        };
        f.write_str(&printable(&text))
    }
}

impl fmt::Display for FileReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text =
            format!("{} {}\n", if self.passed { "PASSED" } else { "FAILED" }, one_line(&self.file));
        text += &line("size", format!("{}, {:.2} bits per weight", size(self.bytes), self.bits_per_weight));
        if let Some((kld, limit)) = self.kld.zip(self.max_kld) {
            text +=
                &line("mean KLD", format!("{} ± {} (limit {limit})", figure(kld.mean), figure(kld.stderr)));
            text += &line("", format!("95% interval {}", interval(&kld)));
            let [median, p99, max] = [kld.median, kld.p99, kld.max].map(figure);
            text += &line("", format!("median {median}, 99th percentile {p99}, largest {max}"));
            text.extend(self.same_top_token.map(|share| line("same top token", percent(share))));
            if let Some(perplexity) = self.perplexity {
                let source = figure(perplexity.reference);
                text += &line("perplexity", format!("{} (source {source})", figure(perplexity.candidate)));
            }
            if let Some(head) = &self.draft_head {
                text += &line("draft head", agreement(head.kld.mean, head.same_top_token));
            }
            let Self { scored_tokens, device, .. } = self;
            let activations = activations_text(&self.activations, self.fp4_share);
            text += &line("measured on", format!("{scored_tokens} tokens, {device}, {activations}"));
        } else if let Some(worst) = &self.worst_tensor {
            let error = percent(worst.relative_error);
            text += &line(
                "checked",
                format!("each tensor against the source; the largest error is {error}, in {}", worst.name),
            );
        } else {
            let checked = match self.checksummed {
                true => "structure, values and checksums",
                false => "structure and values (no checksums cover the whole file)",
            };
            text += &line("checked", format!("{checked}; KLD was not measured"));
        }
        text.extend(self.answers.iter().map(answers));
        text.extend(self.unchecked.iter().map(|what| line("not checked", what)));
        if let Some(source) = &self.source {
            let bytes = size(source.bytes);
            text += &line(
                "source",
                format!("{}, about {bytes} in 16 bits; --reference auto compares with it", source.name),
            );
        }
        text.extend(self.summary.iter().map(|summary| line("in short", summary)));
        text.extend(
            self.mmproj
                .iter()
                .map(|mmproj| line("mmproj", format!("{}, {}", mmproj.file, size(mmproj.bytes)))),
        );
        for failure in self.failures.iter().take(MAX_FAILURES_SHOWN) {
            text += &line("failure", format!("{}: {}", failure.subject, failure.problem));
        }
        if let more @ 1.. = self.failures.len().saturating_sub(MAX_FAILURES_SHOWN) {
            text += &line("", format!("and {more} more; --json lists all"));
        }
        text.extend(self.first_divergent_layer.iter().map(|layer| line("diverges from", layer)));
        f.write_str(&printable(&text))
    }
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = format!("Plan for {}\n", one_line(&self.file));
        text += &line("size", format!("{}, {:.2} bits per weight", size(self.bytes), self.bits_per_weight));
        text.extend(self.label.iter().map(|label| line("shown as", label)));
        text.extend(
            self.mmproj
                .iter()
                .map(|mmproj| line("mmproj", format!("{}, {}", mmproj.file, size(mmproj.bytes)))),
        );
        if self.shards > 1 {
            text += &line("shards", self.shards.to_string());
        }
        if let Some(Part { index, count }) = self.part {
            text +=
                &line("part", format!("{index} of {count}; `denforge merge` joins and verifies the parts"));
        }
        text += &line("tensors", type_counts(self.tensors.iter().map(|tensor| tensor.type_name)));
        if self.fp4_share > 0.0 {
            text +=
                &line("activations", format!("fp4 in {} of the multiplications", percent(self.fp4_share)));
        }
        text += &footprint(&self.memory);
        text += &command(&self.file, self.mmproj.as_ref().map(|mmproj| &*mmproj.file), &self.memory);
        text += &line("peak memory", format!("about {}", size(self.peak_memory_bytes)));
        text.extend(self.method.map(|method| line("method", method.to_string())));
        if let Some(CalibrationPlan { tokens, seconds }) = self.calibration {
            let training = match self.trained_tokens {
                0 => String::new(),
                count => format!(" and {count} more to train the scales"),
            };
            text += &line("calibration", format!("{tokens} tokens{training}, in {}", rough_time(seconds)));
        }
        if self.scratch_bytes > 0 {
            text += &line("scratch disk", format!("up to {}", size(self.scratch_bytes)));
        }
        text += &estimate(&self.estimate);
        let mut remarks = BTreeMap::<_, Vec<&str>>::new();
        for tensor in &self.tensors {
            if let Some((wanted, columns)) = tensor.instead_of.zip(tensor.shape.last()) {
                let reason =
                    format!("rows of {columns} do not fit {wanted}, so {} is used", tensor.type_name);
                remarks.entry(("fallback", reason)).or_default().push(&tensor.name);
            }
        }
        for dropped in &self.dropped {
            remarks.entry(("left out", dropped.rule.to_owned())).or_default().push(&dropped.name);
        }
        for ((label, reason), names) in remarks {
            let others =
                if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
            text += &line(label, format!("{}{others}: {reason}", names[0]));
        }
        text.extend(self.notes.iter().map(|note| line("note", note)));
        f.write_str(&printable(&text))
    }
}

fn footprint(memory: &Footprint) -> String {
    let Footprint { context, total, on_host, .. } = *memory;
    let places = match on_host {
        0 => size(total),
        _ => format!("{} on the card and {} on the host", size(total - on_host), size(on_host)),
    };
    let cache =
        format!("{} for each token, {} in all", size(memory.cache_bytes_per_token), size(memory.cache));
    line("runs in", format!("{places}, at a context of {context}")) + &line("cache", cache)
}

/// Only for a GGUF.
fn command(file: &str, mmproj: Option<&str>, memory: &Footprint) -> String {
    let mmproj = mmproj.map(|file| format!(" --mmproj {}", quoted(file))).unwrap_or_default();
    let command = format!("llama-server -m {}{mmproj} {}", quoted(file), memory.options());
    if file.ends_with(".gguf") { line("run with", command) } else { String::new() }
}

fn rough_time(seconds: f64) -> String {
    match seconds {
        ..1.5 => "a second or less".to_owned(),
        ..120.0 => format!("roughly {seconds:.0} seconds"),
        ..5400.0 => format!("roughly {:.0} minutes", seconds / 60.0),
        _ => format!("roughly {:.1} hours", seconds / 3600.0),
    }
}

fn estimate(estimate: &Estimate) -> String {
    let mut text = line("whole job", rough_time(estimate.seconds));
    for (index, choice) in estimate.cheaper.iter().enumerate() {
        let calibration = match choice.method {
            Method::Best => format!("{} tokens", choice.tokens),
            Method::Fast => "no calibration".to_owned(),
        };
        let label = if index == 0 { "cheaper" } else { "" };
        text +=
            &line(label, format!("{:<15} {calibration}, {}", choice.option(), rough_time(choice.seconds)));
    }
    text
}

fn tensor_row(tensor: &PlannedTensor) -> String {
    let PlannedTensor { name, source_type, type_name, shape, .. } = tensor;
    format!("  {:<40} {source_type:>6} -> {type_name:<6} {shape:?}\n", one_line(name))
}

fn coverage(coverage: &[Coverage]) -> String {
    let counts = || coverage.iter().flat_map(|stack| stack.tokens.iter());
    let Some((least, most)) = counts().min().zip(counts().max()) else { return String::new() };
    let mut text = line("experts", format!("calibration gave each from {least} to {most} tokens"));
    let mut missed =
        coverage.iter().flat_map(|stack| stack.data_free.iter().map(move |&expert| (stack, expert)));
    if let Some((stack, expert)) = missed.next() {
        let remark = format!(
            "{} of {} matrices had under {MIN_TOKENS} usable tokens and fell back to the data-free search, the \
             first being expert {expert} of {} ({} tokens); raise --calib-tokens",
            1 + missed.count(),
            counts().count(),
            stack.tensor,
            stack.tokens[expert]
        );
        text += &line("", remark);
    }
    text
}

fn answers(report: &AnswerReport) -> String {
    let row = |cells: [&str; 6]| {
        let [kind, kld, same, loops, unfinished, broken] = cells;
        format!("{kind:<15}{kld:>10}{same:>12}{loops:>9}{unfinished:>12}{broken:>22}")
    };
    let mut text =
        line("answers", row(["kind", "mean KLD", "same start", "loops", "unfinished", "broken calls"]));
    for scores in report.kinds.iter().chain([&report.all]) {
        let [loops, unfinished, broken] = crate::text::conduct(scores);
        let cells = [
            &scores.kind,
            &figure(scores.kld.mean),
            &percent(scores.same_start),
            &loops,
            &unfinished,
            &broken,
        ];
        text += &line("", row(cells.map(String::as_str)));
    }
    let AnswerReport { most_tokens, all, .. } = report;
    text + &line(
        "",
        format!("{} answers of up to {most_tokens} tokens; the source's counts are in brackets", all.answers),
    )
}

fn several(files: &[FileReport], neighbours: &[Neighbours]) -> String {
    let each: String = files.iter().map(|file| format!("{file}\n")).collect();
    let findings: String = neighbours.iter().map(|pair| pair.sentence(one_line) + "\n").collect();
    each + &findings + &by_size(files)
}

/// The files from the smallest up, each with a bar for its KLD.
fn by_size(files: &[FileReport]) -> String {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|file| file.bytes);
    let largest = files.iter().filter_map(|file| file.kld).map(|kld| kld.mean).fold(0.0, f64::max);
    let mut text = format!("{:>10} {:>6} {:>10}\n", "size", "bits", "mean KLD");
    for file in files {
        let mean = file.kld.map(|kld| kld.mean);
        let bar = bar(mean.unwrap_or(0.0), largest);
        let kld = mean.map(figure).unwrap_or_default();
        let name = one_line(&file.file);
        text += &format!(
            "{:>10} {:>6.2} {kld:>10} {bar:<BAR_LENGTH$} {name}\n",
            size(file.bytes),
            file.bits_per_weight
        );
    }
    text
}
