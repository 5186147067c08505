//! What the gate found, and the limit on a file's KLD.

use denforge_formats::{Container, Encoding, Fault, Result, invalid};

use super::scores::{Measured, subtotals, summarise};
use super::uncertainty::{Mean, Subtotal};
use super::{AnswerReport, ControlScores, Details, Reference, Scores, TensorError};

/// The subject of the one fault that is no damage.
pub(super) const TYPES: &str = "types";
/// Sound files of llama.cpp's types mostly have less KLD than their control, and at most about twice.
const CONTROL_MARGIN: f64 = 3.0;
/// What summing in another order and 16-bit weights may cost.
pub(super) const LEAST_LIMIT: f64 = 1e-4;
/// A model is ruined if it keeps under half of the top tokens and its KLD is over this. Where many tokens
/// are about as likely, the top one changes at no loss.
const RUINOUS_KLD: f64 = 0.5;

#[derive(Default)]
pub struct Verdict {
    pub faults: Vec<Fault>,
    /// What a user should know of a file that may pass all the same.
    pub warnings: Vec<String>,
    pub bytes: u64,
    /// The whole file over the number of weights.
    pub bits_per_weight: f64,
    /// Whether checksums covered every tensor.
    pub checksummed: bool,
    pub max_kld: Option<f64>,
    /// The share of the blocks' multiplications that were measured with FP4 activations.
    pub fp4_share: f64,
    pub scores: Option<Scores>,
    /// `None` where nothing is rounded.
    pub control: Option<ControlScores>,
    /// Of the draft head against the source's. It has no limit, because a poor head only costs speed.
    pub draft_scores: Option<Scores>,
    pub worst_tensor: Option<TensorError>,
    pub first_divergent_layer: Option<String>,
    pub details: Details,
    pub reference: Reference,
    /// What reports call the text that it was scored on.
    pub text: String,
    /// Of the KLD, by passage.
    pub subtotals: Vec<Subtotal>,
    pub answers: Option<AnswerReport>,
    /// What only the whole source could have shown.
    pub unchecked: Vec<String>,
}

/// What bears on the limit, besides the scores.
pub(super) struct Standard {
    /// The publisher's own, which takes the place of the default.
    pub max_kld: Option<f64>,
    /// The default where there is no control.
    pub least_limit: f64,
    pub coarsest: Encoding,
}

impl Standard {
    pub fn coarsest_of(encodings: impl Iterator<Item = Encoding>) -> Encoding {
        encodings.min_by(|a, b| a.bits().total_cmp(&b.bits())).unwrap_or(Encoding::F32)
    }
}

impl Verdict {
    /// Checks the values and checksums alone.
    pub fn of_container(container: &Container) -> Self {
        let weights: usize = container.tensors.values().map(|tensor| tensor.rows() * tensor.columns()).sum();
        Self {
            faults: container.check(),
            bytes: container.bytes,
            bits_per_weight: 8.0 * container.bytes as f64 / weights.max(1) as f64,
            checksummed: container.is_sealed(),
            ..Self::default()
        }
    }

    pub fn passed(&self) -> bool {
        self.faults.is_empty()
    }

    pub(super) fn note_worst_tensor(&mut self) {
        let errors = self.details.tensors.iter().rev();
        self.worst_tensor = errors.max_by(|a, b| a.relative_error.total_cmp(&b.relative_error)).cloned();
    }

    /// Its mean KLD less the other's, passage by passage.
    pub fn excess_over(&self, other: &Self) -> Option<Mean> {
        Mean::of_difference(&self.subtotals, &other.subtotals).filter(|mean| mean.value.is_finite())
    }

    pub(super) fn judge(&mut self, measured: &[Measured], standard: &Standard) -> Result<()> {
        let scores = summarise(measured)
            .ok_or_else(|| invalid!("no token could be scored; give a longer --text or a larger --ctx"))?;
        let limit = standard.max_kld.unwrap_or_else(|| self.default_limit(&scores, standard.least_limit));
        self.subtotals = subtotals(measured);
        self.scores = Some(scores);
        self.max_kld = Some(limit);
        let mean = scores.kld.mean;
        let is_ruined = standard.max_kld.is_none() && scores.same_top_token < 0.5 && mean > RUINOUS_KLD;
        // Under two and a half bits, llama.cpp has types that are worse than the coarsest control.
        let types_explain_it = mean <= limit || standard.coarsest.bits() < 2.5;
        if mean.is_nan() {
            self.faults.push(Fault::new("mean KLD", "is not a number"));
        } else if is_ruined && types_explain_it && self.passed() {
            let problem = format!(
                "{} is too coarse for this model, which then keeps only {:.0}% of its top tokens; every tensor is \
                 as near to the source as its type allows, so choose finer types",
                standard.coarsest,
                100.0 * scores.same_top_token
            );
            self.faults.push(Fault::new(TYPES, problem));
        } else if mean > limit {
            let origin = if standard.max_kld.is_some() { "--max-kld sets" } else { "its types explain" };
            let problem = format!("{mean:.4e} is over the limit of {limit}, which {origin}");
            self.faults.push(Fault::new("mean KLD", problem));
        }
        Ok(())
    }

    fn default_limit(&self, scores: &Scores, least: f64) -> f64 {
        let explained = |control: ControlScores| {
            CONTROL_MARGIN * control.kld + 2.0 * (CONTROL_MARGIN * control.stderr).hypot(scores.token_stderr)
        };
        let limit = least.max(self.control.map_or(0.0, explained));
        // Three digits, so that the limit that is shown is the one that is applied.
        format!("{limit:.2e}").parse().unwrap_or(limit)
    }
}
