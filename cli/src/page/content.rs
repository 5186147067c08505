//! What a report says.

use denforge_convert::{Judged, public};
use denforge_quantize::{Coverage, ShareCost};
use denforge_runtime::gate::{Reference, Verdict};

use super::chart::{Chart, Shape};
use super::{Block, answers, fp4_shares, table};
use crate::library::Neighbours;
use crate::text::{agreement, figure, interval, percent, plain, size};

const WORST_TENSORS: usize = 10;
/// The histogram's bins are half a decade wide, from this power of ten up.
const LOWEST_POWER: i32 = -6;
const BINS: usize = 15;

/// One judged file.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub judged: &'a Judged,
    pub coverage: &'a [Coverage],
    pub fp4_curve: &'a [ShareCost],
}

impl<'a> Subject<'a> {
    /// With nothing known of how it was made.
    pub fn of(judged: &'a Judged) -> Self {
        Self { judged, coverage: &[], fp4_curve: &[] }
    }

    pub(super) fn name(&self) -> String {
        let path = &self.judged.path;
        let name = path.file_name().filter(|_| !public::is_home(path));
        name.map_or("this folder".to_owned(), |name| name.to_string_lossy().into_owned())
    }
}

pub struct Findings<'a> {
    pub measured_on: &'a str,
    pub subjects: &'a [Subject<'a>],
    /// Those of the whole job.
    pub warnings: &'a [String],
}

impl Findings<'_> {
    /// What the files were compared with.
    pub(super) fn reference(&self) -> Reference {
        self.subjects.first().map(|subject| subject.judged.verdict.reference.clone()).unwrap_or_default()
    }
}

pub(super) fn method(findings: &Findings) -> String {
    let reference = findings.reference();
    let first = findings.subjects.first().map(|subject| &subject.judged.verdict);
    let name = first.map_or("", |verdict| &verdict.text);
    let mut text = format!(
        "The text, {name}, is cut into windows. Each starts from an empty state, and its second half is scored \
         against {reference}, as llama-perplexity does. Of a conversation, only the assistant's turns are scored. \
         Error bars come from resampling whole windows."
    );
    if let Some(verdict) = first.filter(|_| reference.is_pack) {
        text += &format!(
            " A reference pack stood in for the source, which left unchecked: {}.",
            verdict.unchecked.join("; ")
        );
    }
    text
}

/// Whether each file differs from the next in size by more than noise.
pub(super) fn neighbours(subjects: &[Subject]) -> Vec<[String; 1]> {
    let name = |path: &str| {
        let subject = subjects.iter().find(|subject| subject.judged.path.to_string_lossy() == path);
        subject.map(Subject::name).unwrap_or_default()
    };
    let pairs = Neighbours::among(&Vec::from_iter(subjects.iter().map(|subject| subject.judged)));
    pairs.iter().map(|pair| [pair.sentence(name)]).collect()
}

pub(super) fn blocks(findings: &Findings) -> Vec<Block> {
    let Findings { measured_on, subjects, warnings } = *findings;
    let subjects = &by_size(subjects);
    let mut blocks = if subjects.len() > 1 { comparison(subjects) } else { Vec::new() };
    if subjects.len() > 1 {
        blocks.extend(Block::warnings(warnings));
    }
    for subject in subjects {
        let verdict = &subject.judged.verdict;
        blocks.push(Block::Verdict { passed: verdict.passed(), subject: subject.name() });
        blocks.extend(verdict.summary().map(Block::Paragraph));
        blocks
            .push(Block::Table(table([("Measure", false), ("Value", false)], summary(verdict, measured_on))));
        blocks.extend(Block::failures(&verdict.faults));
        if subjects.len() == 1 {
            blocks.extend(Block::warnings(warnings));
        }
        blocks.extend(
            [
                answers::of_file(subject),
                fp4_shares::blocks(subject),
                distribution(verdict),
                positions(verdict),
                layers(verdict),
                tensors(verdict),
                experts(subject.coverage),
                worst_tokens(verdict),
            ]
            .into_iter()
            .flatten(),
        );
    }
    blocks
}

fn comparison(subjects: &[Subject]) -> Vec<Block> {
    let row = |subject: &Subject| {
        let verdict = &subject.judged.verdict;
        let scores = verdict.scores;
        [
            subject.name(),
            size(verdict.bytes),
            format!("{:.2}", verdict.bits_per_weight),
            scores.map(|scores| figure(scores.kld.mean)).unwrap_or_default(),
            scores.map(|scores| percent(scores.same_top_token)).unwrap_or_default(),
            if verdict.passed() { "passed" } else { "failed" }.to_owned(),
        ]
    };
    let headers = [
        ("File", false),
        ("Size", true),
        ("Bits per weight", true),
        ("Mean KLD", true),
        ("Same top token", true),
        ("Verdict", false),
    ];
    let heading = [Block::Heading("Size against KLD".into())].into_iter();
    heading
        .chain(plot(subjects).map(Block::Chart))
        .chain([Block::Table(table(headers, subjects.iter().map(row)))])
        .chain(neighbours(subjects).into_iter().flatten().map(Block::Paragraph))
        .collect()
}

/// The smallest first, and those without a KLD last.
pub(super) fn by_size<'a>(subjects: &[Subject<'a>]) -> Vec<Subject<'a>> {
    let mut sorted = subjects.to_vec();
    sorted.sort_by_key(|subject| (subject.judged.verdict.scores.is_none(), subject.judged.verdict.bytes));
    sorted
}

/// Size against KLD, if there are several files to compare.
pub(super) fn plot(subjects: &[Subject]) -> Option<Chart> {
    let subjects = by_size(subjects);
    let scored =
        subjects.iter().filter_map(|subject| Some((subject, subject.judged.verdict.scores?.kld.mean)));
    let scored: Vec<_> = scored.collect();
    let [_, .., (largest, _)] = scored[..] else { return None };
    let (unit, axis) =
        if largest.judged.verdict.bytes >= 2_000_000_000 { (1e9, "size in GB") } else { (1e6, "size in MB") };
    // What all the names begin with tells no two points apart.
    let names: Vec<String> = scored.iter().map(|(subject, _)| subject.name()).collect();
    let mut starts = names[0].rmatch_indices('-').map(|(at, _)| &names[0][..=at]);
    let shared = starts.find(|start| names.iter().all(|name| name.starts_with(start))).unwrap_or_default();
    let label = |name: &String| name[shared.len()..].trim_end_matches(".gguf").to_owned();
    Some(Chart {
        shape: Shape::Scatter(
            scored.iter().map(|(subject, _)| subject.judged.verdict.bytes as f64 / unit).collect(),
        ),
        axes: [axis, "mean KLD (lower is better)"],
        points: names.iter().map(label).zip(scored.iter().map(|(_, kld)| *kld)).collect(),
    })
}

fn summary(verdict: &Verdict, measured_on: &str) -> Vec<[String; 2]> {
    let mut rows =
        vec![("Size", format!("{}, {:.2} bits per weight", size(verdict.bytes), verdict.bits_per_weight))];
    if let Some((scores, limit)) = verdict.scores.zip(verdict.max_kld) {
        let kld = scores.kld;
        let perplexity = scores.perplexity;
        rows.extend([
            ("Mean KLD", format!("{} ± {} (limit {limit})", figure(kld.mean), figure(kld.stderr))),
            ("95% interval", interval(&kld)),
            ("Median, 99th percentile, largest", [kld.median, kld.p99, kld.max].map(figure).join(", ")),
            ("Same top token", percent(scores.same_top_token)),
            (
                "Perplexity",
                format!("{} (source {})", figure(perplexity.candidate), figure(perplexity.reference)),
            ),
            ("Measured on", format!("{} tokens, {measured_on}", scores.tokens)),
        ]);
        if verdict.fp4_share > 0.0 {
            rows.push(("Multiplications with FP4 activations", percent(verdict.fp4_share)));
        }
        if let Some(control) = verdict.control {
            let kld = format!("{} ± {}", figure(control.kld), figure(control.stderr));
            rows.push(("Mean KLD of plain rounding to the same types", kld));
        }
        rows.extend(
            verdict.draft_scores.map(|head| ("Draft head", agreement(head.kld.mean, head.same_top_token))),
        );
    }
    rows.extend(verdict.first_divergent_layer.clone().map(|layer| ("First divergent layer", layer)));
    rows.into_iter().map(|(label, value)| [label.to_owned(), value]).collect()
}

fn distribution(verdict: &Verdict) -> Vec<Block> {
    let klds = &verdict.details.klds;
    let mut counts = [0_usize; BINS];
    if klds.is_empty() {
        return Vec::new();
    }
    for kld in klds {
        let bin = 2.0 * (kld.max(1e-30).log10() - f64::from(LOWEST_POWER)) + 1.0;
        counts[if kld.is_nan() { BINS - 1 } else { (bin as usize).min(BINS - 1) }] += 1;
    }
    let edge = |bin: usize| plain([1.0, 3.0][bin % 2] * 10_f64.powi(LOWEST_POWER + bin as i32 / 2));
    let label = |bin: usize| {
        if bin + 1 < BINS { format!("under {}", edge(bin)) } else { format!("from {}", edge(bin - 1)) }
    };
    let shares =
        || counts.iter().enumerate().map(|(bin, &count)| (label(bin), count as f64 / klds.len() as f64));
    let rows = shares().filter(|(_, share)| *share > 0.0).map(|(label, share)| [label, percent(share)]);
    let points = shares().map(|(label, share)| (label, 100.0 * share)).collect();
    vec![
        Block::Heading("KLD of each token".into()),
        Block::Chart(Chart {
            shape: Shape::Bars,
            axes: ["KLD, in bins of half a decade", "% of tokens"],
            points,
        }),
        Block::Folded("Tokens in each bin".into(), table([("KLD", false), ("Tokens", true)], rows)),
    ]
}

fn positions(verdict: &Verdict) -> Vec<Block> {
    let bins = &verdict.details.by_position;
    if bins.is_empty() {
        return Vec::new();
    }
    let points: Vec<_> =
        bins.iter().map(|(range, kld)| (format!("{} to {}", range.start + 1, range.end), *kld)).collect();
    let rows: Vec<_> = points.iter().map(|(label, kld)| [label.clone(), figure(*kld)]).collect();
    let meaning = "If the bars rise to the right, the file does worse as the context grows. The first half of a window \
                   is only sampled, and does not count for the mean.";
    vec![
        Block::Heading("KLD by position".into()),
        Block::Paragraph(meaning.into()),
        Block::Chart(Chart { shape: Shape::Bars, axes: ["position in tokens", "mean KLD"], points }),
        Block::Folded(
            "Each range of positions".into(),
            table([("Positions", false), ("Mean KLD", true)], rows),
        ),
    ]
}

fn layers(verdict: &Verdict) -> Vec<Block> {
    let stages = &verdict.details.stages;
    if stages.is_empty() {
        return Vec::new();
    }
    let points = stages.iter().map(|stage| (stage.name.clone(), 100.0 * stage.error)).collect();
    let rows = stages.iter().map(|stage| [stage.name.clone(), percent(stage.error)]);
    vec![
        Block::Heading("Divergence by layer".into()),
        Block::Paragraph("Each layer is given the source's input. This is the median error of its output, relative to what it adds.".into()),
        Block::Chart(Chart { shape: Shape::Bars, axes: ["layer", "error in %"], points }),
        Block::Folded(format!("All {} layers", stages.len()), table([("Layer", false), ("Error", true)], rows)),
    ]
}

fn tensors(verdict: &Verdict) -> Vec<Block> {
    let mut rounded: Vec<_> =
        verdict.details.tensors.iter().filter(|tensor| tensor.relative_error != 0.0).collect();
    if rounded.is_empty() {
        return Vec::new();
    }
    let points = rounded.iter().map(|tensor| (tensor.name.clone(), 100.0 * tensor.relative_error)).collect();
    rounded.sort_by(|a, b| b.relative_error.total_cmp(&a.relative_error));
    let first = |count| {
        let rows = rounded
            .iter()
            .take(count)
            .map(|tensor| [tensor.name.clone(), tensor.encoding.to_owned(), percent(tensor.relative_error)]);
        table([("Tensor", false), ("Type", false), ("Error", true)], rows)
    };
    let meaning = "The error's root mean square over the source's. Calibration moves weights on purpose, so a larger error need not be worse.";
    vec![
        Block::Heading("Error by tensor".into()),
        Block::Paragraph(meaning.into()),
        Block::Chart(Chart { shape: Shape::Bars, axes: ["tensor", "error in %"], points }),
        Block::Table(first(WORST_TENSORS)),
        Block::Folded(format!("All {} rounded tensors", rounded.len()), first(usize::MAX)),
    ]
}

fn experts(coverage: &[Coverage]) -> Vec<Block> {
    if coverage.is_empty() {
        return Vec::new();
    }
    let row = |stack: &Coverage| {
        let mut tokens = stack.tokens.clone();
        tokens.sort_unstable();
        let at = |index: usize| tokens[index].to_string();
        let data_free = stack.data_free.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        [stack.tensor.clone(), at(0), at(tokens.len() / 2), at(tokens.len() - 1), data_free]
    };
    let headers = [
        ("Tensor", false),
        ("Fewest tokens", true),
        ("Median", true),
        ("Most", true),
        ("Rounded without data", false),
    ];
    vec![
        Block::Heading("Expert coverage in calibration".into()),
        Block::Table(table(headers, coverage.iter().map(row))),
    ]
}

fn worst_tokens(verdict: &Verdict) -> Vec<Block> {
    let worst = &verdict.details.worst_tokens;
    if worst.is_empty() {
        return Vec::new();
    }
    let row = |token: &denforge_runtime::gate::WorstToken| {
        let [source, file] = token.probabilities.map(percent);
        [figure(token.kld), format!("…{}", token.context), token.next.clone(), source, file]
    };
    let headers = [
        ("KLD", true),
        ("Context", false),
        ("Next token", false),
        ("By the source", true),
        ("By this file", true),
    ];
    vec![Block::Heading("The worst tokens".into()), Block::Table(table(headers, worst.iter().map(row)))]
}
