//! One page that needs no other file and runs no script.

use super::{Block, Table};

const OPENING: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --line: #8884; --mark: #3b7dd8 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2rem auto; padding: 0 1rem }
header { font-size: 2rem; font-weight: 700; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-top: 2.5rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin-top: 2rem }
h1 span { color: #fff; border-radius: 6px; padding: .1em .5em; font-size: .8em }
.passed { background: #1a7f37 } .failed { background: #c4262e }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; margin: .6rem 0 }
th, td { text-align: left; vertical-align: top; padding: .25rem .6rem; border-bottom: 1px solid var(--line); unicode-bidi: isolate }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
th.number { white-space: normal }
pre { background: #8882; padding: .8rem; border-radius: 6px; white-space: pre-wrap; overflow-wrap: anywhere }
summary { cursor: pointer }
svg { width: 100%; font-size: 12px; fill: currentColor }
svg path { stroke: var(--line) } svg rect, svg circle { fill: var(--mark) }
</style>
"#;

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\n', "↵")
}

fn table(table: &Table) -> String {
    let row = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
        let cell = |(text, &(_, number)): (&str, &(_, bool))| {
            format!("<{tag}{}>{}</{tag}>", if number { " class=\"number\"" } else { "" }, escape(text))
        };
        format!("<tr>{}</tr>\n", cells.zip(&table.headers).map(cell).collect::<String>())
    };
    let body: String =
        table.rows.iter().map(|cells| row("td", &mut cells.iter().map(String::as_str))).collect();
    format!(
        "<div class=\"wide\"><table>\n{}{body}</table></div>\n",
        row("th", &mut table.headers.iter().map(|header| header.0))
    )
}

pub(super) fn render(title: &str, blocks: &[Block]) -> String {
    let block = |block: &Block| match block {
        Block::Heading(text) => format!("<h2>{}</h2>\n", escape(text)),
        Block::Verdict { passed, subject } => {
            let word = if *passed { "passed" } else { "failed" };
            format!("<h1>{} <span class=\"{word}\">{word}</span></h1>\n", escape(subject))
        }
        Block::Paragraph(text) => format!("<p>{}</p>\n", escape(text)),
        Block::Table(rows) | Block::Files(rows, _) => table(rows),
        Block::Folded(summary, rows) => {
            format!("<details><summary>{}</summary>\n{}</details>\n", escape(summary), table(rows))
        }
        Block::Code(text) => format!("<pre>{}</pre>\n", escape(text)),
        Block::Chart(chart) => chart.svg(),
        Block::Image(..) => String::new(),
    };
    let title = escape(title);
    format!("{OPENING}<title>{title}</title>\n<header>{title}</header>\n")
        + &blocks.iter().map(block).collect::<String>()
        + "</html>\n"
}
