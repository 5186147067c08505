//! Blocks as Markdown.

use super::{Block, Table};

/// Leaves no markup, link or HTML in the text.
pub(super) fn escape(text: &str) -> String {
    let letter = |letter: char| match letter {
        '\n' => "↵".to_owned(),
        '&' | '<' | '>' | '@' => format!("&#{};", u32::from(letter)),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' | '!' => format!("\\{letter}"),
        other => other.to_string(),
    };
    text.chars().map(letter).collect::<String>().replace("://", "\\://").replace("www.", "www\\.")
}

fn in_address(byte: u8) -> String {
    if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
        char::from(byte).into()
    } else {
        format!("%{byte:02X}")
    }
}

fn table(table: &Table, links: &[Option<String>]) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = table.headers.iter().map(|&(_, number)| if number { "---:" } else { "---" }.to_owned());
    let row = |(index, cells): (usize, &Vec<String>)| {
        let mut cells: Vec<String> = cells.iter().map(|cell| escape(cell)).collect();
        if let Some(Some(path)) = links.get(index) {
            cells[0] = format!("[{}](./{})", cells[0], path.bytes().map(in_address).collect::<String>());
        }
        line(cells)
    };
    let body: String = table.rows.iter().enumerate().map(row).collect();
    line(table.headers.iter().map(|header| header.0.to_owned()).collect()) + &line(rule.collect()) + &body
}

pub(super) fn render(blocks: &[Block]) -> String {
    let block = |block: &Block| {
        Some(match block {
            Block::Heading(text) => format!("### {}\n", escape(text)),
            Block::Verdict { passed, subject } => {
                format!("## {}: {}\n", escape(subject), if *passed { "passed" } else { "failed" })
            }
            Block::Paragraph(text) => escape(text) + "\n",
            Block::Table(rows) => table(rows, &[]),
            Block::Files(rows, links) => table(rows, links),
            Block::Folded(summary, rows) => {
                format!(
                    "<details><summary>{}</summary>\n\n{}\n</details>\n",
                    escape(summary),
                    table(rows, &[])
                )
            }
            Block::Code(text) => format!("    {}\n", text.replace('\n', "\n    ")),
            Block::Image(name, shows) => {
                format!("![{shows}]({})\n", name.bytes().map(in_address).collect::<String>())
            }
            Block::Chart(_) => return None,
        })
    };
    blocks.iter().filter_map(block).collect::<Vec<_>>().join("\n")
}
