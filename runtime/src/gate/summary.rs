//! A verdict in plain words.

use std::fmt;

use super::{Scores, Verdict};

/// How much a file has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    Nothing,
    VeryLittle,
    Little,
    Noticeable,
    Great,
}

impl Loss {
    /// The worse of what the KLD says and what the top tokens say.
    pub fn of(mean_kld: f64, same_top_token: f64) -> Self {
        let by_kld = match mean_kld {
            ..1e-6 => Self::Nothing,
            ..0.01 => Self::VeryLittle,
            ..0.1 => Self::Little,
            ..0.4 => Self::Noticeable,
            _ => Self::Great,
        };
        let by_top_token = match 1.0 - same_top_token {
            ..0.001 => Self::Nothing,
            ..0.05 => Self::VeryLittle,
            ..0.1 => Self::Little,
            ..0.2 => Self::Noticeable,
            _ => Self::Great,
        };
        by_kld.max(by_top_token)
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nothing => "nothing that can be measured",
            Self::VeryLittle => "very little",
            Self::Little => "a little",
            Self::Noticeable => "a noticeable amount",
            Self::Great => "a great deal",
        })
    }
}

impl Verdict {
    fn sound_scores(&self) -> Option<Scores> {
        self.scores.filter(|scores| !scores.kld.mean.is_nan())
    }

    pub fn loss(&self) -> Option<Loss> {
        self.sound_scores().map(|scores| Loss::of(scores.kld.mean, scores.same_top_token))
    }

    /// How much was lost and against what, or that this is unknown.
    pub fn summary(&self) -> Option<String> {
        if self.scores.is_none() && self.worst_tensor.is_none() {
            return Some(
                "The weights were not compared with a source, so they may be wrong or too coarse.".into(),
            );
        }
        let changed = 100.0 * (1.0 - self.sound_scores()?.same_top_token);
        let mut sentence = format!(
            "Against {} it loses {}: the top token changes at {changed:.1}% of positions",
            self.reference,
            self.loss()?
        );
        if let Some(control) = self.control.filter(|control| control.kld >= 1e-6) {
            let ratio = control.file_kld / control.kld;
            sentence +=
                &format!(", and its KLD is {ratio:.2} times that of plain rounding to the same types");
        }
        Some(sentence + ".")
    }
}
