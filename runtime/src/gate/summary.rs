//! A verdict in plain words.

use super::Verdict;

impl Verdict {
    /// How much was lost, and against what.
    pub fn summary(&self) -> Option<String> {
        let scores = self.scores.filter(|scores| !scores.kld.mean.is_nan())?;
        let amount = match scores.kld.mean {
            ..1e-6 => "nothing that can be measured",
            ..0.01 => "very little",
            ..0.1 => "a little",
            ..0.4 => "a noticeable amount",
            _ => "a great deal",
        };
        let changed = 100.0 * (1.0 - scores.same_top_token);
        let mut sentence = format!(
            "Against the source in F32 it loses {amount}: the top token changes at {changed:.1}% of positions"
        );
        if let Some(control) = self.control.filter(|control| control.kld >= 1e-6) {
            let ratio = control.file_kld / control.kld;
            sentence +=
                &format!(", and its KLD is {ratio:.2} times that of plain rounding to the same types");
        }
        Some(sentence + ".")
    }
}
