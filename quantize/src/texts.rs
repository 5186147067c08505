//! The text that is built in, for calibration and for measurements.

use denforge_formats::Result;
use denforge_runtime::Model;
use denforge_runtime::gate::Text;

pub const WINDOW_TOKENS: usize = 128;

pub fn embedded_text() -> Text {
    Text::embedded(include_str!("../texts/calibration.txt"))
}

/// All of it, in windows of this length, or of the model's context if that is shorter.
pub fn all_embedded_windows(model: &Model, length: usize) -> Result<Vec<Vec<u32>>> {
    let length = length.min(model.arch.dimensions().context).max(2);
    embedded_text().windows(&model.tokenizer()?, length, None)
}

/// So many windows from all over a text, so that every kind in it counts. There is at least one.
pub fn spread(windows: &[Vec<u32>], count: usize) -> Vec<Vec<u32>> {
    let count = count.min(windows.len()).max(1);
    (0..count).map(|index| windows[index * windows.len() / count].clone()).collect()
}

pub fn embedded_windows(model: &Model, count: usize) -> Result<Vec<Vec<u32>>> {
    Ok(spread(&all_embedded_windows(model, WINDOW_TOKENS)?, count))
}
