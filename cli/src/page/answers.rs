//! How files do on answers, in a report and on a card.

use denforge_runtime::gate::{AnswerReport, AnswerScores, START_TOKENS};

use super::{Block, Subject, Table, table};
use crate::text::{conduct, figure, interval, percent};

const HEADING: &str = "In chat";

fn meaning(report: &AnswerReport) -> Block {
    Block::Paragraph(format!(
        "The source answered {} prompts, always taking its likeliest token, and the KLD here is measured on \
         those answers. \"Same start\" is how often a file begins its answer with the same {START_TOKENS} tokens. \
         Each file then wrote its own answers. One \"loops\" if it repeats itself until it is cut off at {} tokens, \
         and is \"unfinished\" if it gets there otherwise. A tool call is broken if a program could not use it. The \
         source's counts are in brackets.",
        report.all.answers, report.most_tokens
    ))
}

fn rows<'a>(first: &'static str, named: impl Iterator<Item = (String, &'a AnswerScores)>) -> Table {
    let headers = [
        (first, false),
        ("Mean KLD", true),
        ("95% interval", true),
        ("Same start", true),
        ("Loops", true),
        ("Unfinished", true),
        ("Broken tool calls", true),
    ];
    let row = |(name, scores): (String, &AnswerScores)| {
        let [loops, unfinished, broken] = conduct(scores);
        [
            name,
            figure(scores.kld.mean),
            interval(&scores.kld),
            percent(scores.same_start),
            loops,
            unfinished,
            broken,
        ]
    };
    table(headers, named.map(row))
}

fn by_kind(report: &AnswerReport) -> Table {
    rows("Prompts", report.kinds.iter().chain([&report.all]).map(|scores| (scores.kind.clone(), scores)))
}

pub fn of_file(subject: &Subject) -> Vec<Block> {
    let blocks = |report| [Block::Heading(HEADING.into()), Block::Table(by_kind(report)), meaning(report)];
    subject.judged.verdict.answers.iter().flat_map(blocks).collect()
}

/// A row for each file, with its kinds folded away.
pub fn of_files(subjects: &[Subject]) -> Vec<Block> {
    let reports = || {
        subjects.iter().filter_map(|subject| Some((subject.name(), subject.judged.verdict.answers.as_ref()?)))
    };
    let Some((_, first)) = reports().next() else { return Vec::new() };
    let all = rows("File", reports().map(|(name, report)| (name, &report.all)));
    let folded =
        reports().map(|(name, report)| Block::Folded(format!("{name} by kind of prompt"), by_kind(report)));
    [Block::Heading(HEADING.into()), Block::Table(all), meaning(first)].into_iter().chain(folded).collect()
}
