//! The text that is built in, for calibration and for measurements.

use denforge_formats::Result;
use denforge_runtime::Model;
use denforge_runtime::gate::Text;

pub const WINDOW_TOKENS: usize = 128;

pub fn embedded_text() -> Text {
    Text::embedded(include_str!("../texts/calibration.txt"))
}

/// So many windows from all over it, so that every kind of text counts.
pub fn embedded_windows(model: &Model, count: usize) -> Result<Vec<Vec<u32>>> {
    let length = WINDOW_TOKENS.min(model.arch.dimensions().context).max(2);
    let all = embedded_text().windows(&model.tokenizer()?, length, None)?;
    Ok((0..count).map(|index| all[index * all.len() / count].clone()).collect())
}
