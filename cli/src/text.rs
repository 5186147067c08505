//! Figures and names as people read them. Text from a model file passes through here and stays text.

use denforge_runtime::gate::{AnswerScores, Conduct, Distribution};

/// Control characters, those that break a line, and those that reorder the text around them.
fn is_active(letter: char) -> bool {
    (letter.is_control() && !matches!(letter, '\n' | '\t'))
        || matches!(letter, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Spells out active characters the way JSON does, so that it is safe on JSON too.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if is_active(letter) { format!("\\u{:04x}", u32::from(letter)) } else { letter.into() })
        .collect()
}

/// For names that must not start a line of their own.
pub fn one_line(text: &str) -> String {
    text.replace('\n', "\\n")
}

pub fn json_line(json: &serde_json::Value) -> String {
    format!("{json:#}\n")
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
pub fn type_counts<'a>(types: impl IntoIterator<Item = &'a str>) -> String {
    let mut counts = std::collections::BTreeMap::new();
    types.into_iter().for_each(|name| *counts.entry(name).or_insert(0) += 1);
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

/// Four significant digits, in whichever notation is shorter to read.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        1e-3..1e5 => format!("{value:.*}", (3 - value.abs().log10().floor() as i32).max(0) as usize),
        _ => format!("{value:.2e}"),
    }
}

/// A round number for an axis, with no exponent.
pub fn plain(value: f64) -> String {
    format!("{}", (value * 1e9).round() / 1e9)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub const BAR_LENGTH: usize = 24;

pub fn bar(value: f64, largest: f64) -> String {
    let length = BAR_LENGTH as f64;
    "#".repeat((length * value / largest.max(f64::MIN_POSITIVE)).clamp(0.0, length).ceil() as usize)
}

/// How closely a draft head follows the source's.
pub fn agreement(mean_kld: f64, same_top_token: f64) -> String {
    format!("mean KLD {}, same top token {}", figure(mean_kld), percent(same_top_token))
}

/// `chosen` is the value of `--activations`, which a file's marks may have outranked.
pub fn activations_text(chosen: &str, fp4_share: f64) -> String {
    if fp4_share > 0.0 {
        format!("fp4 activations in {} of the multiplications", percent(fp4_share))
    } else if chosen.starts_with("fp4") {
        "no fp4 activations".to_owned()
    } else {
        format!("{chosen} activations")
    }
}

pub fn interval(kld: &Distribution) -> String {
    format!("{} to {}", figure(kld.interval[0]), figure(kld.interval[1]))
}

/// A file's loops, unfinished answers and broken calls, each with the source's in brackets.
pub fn conduct(scores: &AnswerScores) -> [String; 3] {
    let counts = |of: Conduct| {
        [of.loops.to_string(), of.unfinished.to_string(), format!("{} of {}", of.broken_calls, of.calls)]
    };
    let [file, source] = [scores.file, scores.reference].map(counts);
    let mut cells = std::array::from_fn(|index| format!("{} ({})", file[index], source[index]));
    if scores.file.calls + scores.reference.calls == 0 {
        cells[2] = "no calls".to_owned();
    }
    cells
}

/// As a shell would take it.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty()
        && word.chars().all(|letter| letter.is_alphanumeric() || "-_./=@:,+".contains(letter));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}
