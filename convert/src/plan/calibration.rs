//! What guides the rounding: a text, an importance matrix, or nothing.

use std::path::PathBuf;
use std::time::Duration;

use denforge_formats::{Result, ensure};
use denforge_quantize::{CalibrationText, Effort, Imatrix};
use denforge_runtime::gate::Text;
use serde::Serialize;

use super::Method;

pub struct Calibration {
    /// A text or an importance matrix. `None` leaves only the model's own text.
    pub file: Option<PathBuf>,
    pub amount: Amount,
    /// For the block scales, in place of what the amount brings with it.
    pub trained_tokens: Option<usize>,
}

/// How much calibration on text the user asks for.
#[derive(Clone, Copy)]
pub enum Amount {
    Usual,
    Tokens(usize),
    /// As much as lets the whole job end within this time.
    Time(Duration),
}

/// The calibration that a job will do.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CalibrationPlan {
    /// From all texts together.
    pub tokens: usize,
    /// An estimate for this device, from sampling to the last calibrated tensor, with any training.
    pub seconds: f64,
}

pub enum CalibrationData {
    Nothing,
    Text(CalibrationText),
    Imatrix(Imatrix),
}

impl CalibrationData {
    pub fn read(calibration: Option<&Calibration>) -> Result<Self> {
        let Some(Calibration { file, amount, trained_tokens }) = calibration else {
            return Ok(Self::Nothing);
        };
        if let Some(imatrix) = file.as_deref().map(Imatrix::read).transpose()?.flatten() {
            ensure!(
                !matches!(amount, Amount::Time(_)),
                "{}: is an importance matrix, with which the model is not run, so --time has nothing to choose; \
                 leave out one of them",
                imatrix.name
            );
            ensure!(
                trained_tokens.is_none_or(|tokens| tokens == 0),
                "{}: is an importance matrix, with which the model is not run; leave out it or --train-tokens",
                imatrix.name
            );
            return Ok(Self::Imatrix(imatrix));
        }
        Ok(Self::Text(CalibrationText {
            given: file.as_deref().map(Text::read).transpose()?,
            effort: Effort::default(),
        }))
    }

    /// It depends on the model, which is opened after the data is read.
    pub fn set_effort(&mut self, effort: Effort) {
        if let Self::Text(text) = self {
            text.effort = effort;
        }
    }

    pub fn method(&self) -> Method {
        if matches!(self, Self::Nothing) { Method::Fast } else { Method::Best }
    }

    pub fn text(&self) -> Option<&CalibrationText> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn imatrix(&self) -> Option<&Imatrix> {
        if let Self::Imatrix(imatrix) = self { Some(imatrix) } else { None }
    }

    /// For the file's record of how it was made.
    pub fn describe(&self) -> Option<String> {
        let writes = self.text().is_some_and(|text| text.effort.writes);
        let own = if writes { "the model's own and the embedded text" } else { "the embedded text" };
        match self {
            Self::Nothing => None,
            Self::Imatrix(imatrix) => {
                Some(format!("an importance matrix with CRC-32 {:08x}", imatrix.checksum))
            }
            Self::Text(calibration @ CalibrationText { given: None, .. }) => {
                Some(format!("up to {} tokens of {own}", calibration.effort.tokens))
            }
            Self::Text(calibration @ CalibrationText { given: Some(text), .. }) => {
                let tokens = calibration.effort.tokens;
                let checksum = crc32fast::hash(text.content.as_bytes());
                Some(format!("up to {tokens} tokens, from a text with CRC-32 {checksum:08x} and from {own}"))
            }
        }
    }
}
