//! The text that is built in, for calibration and for measuring sensitivity.

use denforge_runtime::gate::Text;

pub fn embedded_text() -> Text {
    Text::embedded(include_str!("../texts/calibration.txt"))
}
