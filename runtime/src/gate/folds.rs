//! Tells folds from damage. A fold moves channel scales or an order of channels from one tensor into its
//! neighbours, so the layer computes what it did before. Damage does not cancel like that.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Fault, Result};
use denforge_kernels::Backend;

use super::control::{Control, Fold, Folds};
use super::fit;
use super::layers::Walk;
use super::rows::{ChannelScales, Difference, Original, Sums};
use super::tensors::{Compared, Comparison};
use crate::Model;

/// The scales that were found may cause this share of the error that plain rounding causes in the layer.
const RESCALED_MARGIN: f64 = 0.5;
/// A layer with another order of channels may have this many times the error of plain rounding.
const REARRANGED_MARGIN: f64 = 1.25;
/// Folded checkpoints are often saved in BF16, which leaves up to this error in a layer.
const STORAGE_ERROR: f64 = 0.01;
/// Channel scales that explain this share of a matrix's error are more than chance.
const MIN_EXPLAINED: f64 = 0.05;

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<Fault>,
    pub folds: Folds,
    /// The stages whose changes cancel.
    pub folded_stages: usize,
    /// Whether the embedding and every layer have changed, as by a rotation of the residual stream. Layers
    /// cannot be compared one by one then.
    pub is_rotated: bool,
}

/// The changes to one stage that might be a fold.
enum Claim {
    Rescaled(Folds),
    Rearranged,
}

pub struct Examination<'a> {
    pub reference: &'a Model,
    pub candidate: &'a Model,
    pub comparison: &'a Comparison,
}

impl Examination<'_> {
    /// Runs layers on `window`, and only if some tensor is further from the source than its type explains.
    pub fn run<B: Backend>(&self, backend: &B, window: &[u32]) -> Result<Findings> {
        let mut findings = Findings::default();
        let stages = self.comparison.tensors.chunk_by(|a, b| a.spec.stage == b.spec.stage);
        let mut changed: Vec<&[Compared]> = stages.filter(|stage| !self.faults(stage).is_empty()).collect();
        if self.is_rotated(&changed) {
            return Ok(Findings { is_rotated: true, ..findings });
        }
        let draft = changed.pop_if(|stage| stage[0].spec.stage == TensorSpec::DRAFT);
        let mut walk = Walk::new(backend, self.reference, window)?;
        for stage in changed {
            // No fold reaches a table, and none could be fitted to one.
            if stage.iter().any(|tensor| tensor.spec.role == Role::Table) {
                findings.faults.extend(self.faults(stage));
                continue;
            }
            if self.comparison.is_own_calibration
                && let Some(folds) = self.own_folds(stage)?
            {
                findings.folds.extend(folds);
                continue;
            }
            let claim = self.claim(stage)?;
            let cancels = claim.as_ref().map(|claim| self.cancels(&mut walk, stage[0].spec.stage, claim));
            if cancels.transpose()? != Some(true) {
                findings.faults.extend(self.faults(stage));
                continue;
            }
            findings.folded_stages += 1;
            if let Some(Claim::Rescaled(folds)) = claim {
                findings.folds.extend(folds);
            }
        }
        // A draft head is no stage that could be run here. Where the model is folded, so may it be.
        if let Some(draft) = draft.filter(|draft| findings.folded_stages == 0 || has_lost_values(draft)) {
            findings.faults.extend(self.faults(draft));
        }
        Ok(findings)
    }

    fn faults(&self, stage: &[Compared]) -> Vec<Fault> {
        stage.iter().filter_map(|tensor| tensor.fault(self.comparison.rounding)).collect()
    }

    fn is_rotated(&self, changed: &[&[Compared]]) -> bool {
        let in_model = changed.iter().filter(|stage| stage[0].spec.stage != TensorSpec::DRAFT);
        in_model.count() == self.reference.arch.stage_names().len()
            && !changed.iter().any(|stage| has_lost_values(stage))
    }

    /// `None` if the changes cannot be a fold, whatever the layer computes.
    fn claim(&self, stage: &[Compared]) -> Result<Option<Claim>> {
        if has_lost_values(stage) {
            return Ok(None);
        }
        let rounding = self.comparison.rounding;
        let offsets = self.offsetting_scales(stage)?;
        let mut folds = Folds::new();
        let mut changed = 0;
        let mut is_rearranged = false;
        for tensor in stage.iter().filter(|tensor| !tensor.is_exact()) {
            let is_off = tensor.fault(rounding).is_some();
            if is_vector(tensor) {
                folds.insert(tensor.spec.name.clone(), Fold::Replaced);
                changed += usize::from(is_off);
                continue;
            }
            let (fold, left) = self.rescale(tensor, &offsets)?;
            if is_off && left.iter().any(|part| part.problem(rounding).is_some()) {
                // Some rows or experts that are wrong among many that are right are damage.
                if !tensor.parts.iter().all(Difference::is_rearranged) {
                    return Ok(None);
                }
                is_rearranged = true;
            }
            changed += usize::from(is_off || scales_explain_much(tensor, &left));
            folds.insert(tensor.spec.name.clone(), fold);
        }
        let claim = if is_rearranged { Claim::Rearranged } else { Claim::Rescaled(folds) };
        // What one tensor gives, another must take.
        Ok((changed > 1).then_some(claim))
    }

    /// For each changed vector, such as a norm, the column scales that would undo the change.
    fn offsetting_scales(&self, stage: &[Compared]) -> Result<Vec<Vec<f32>>> {
        let mut all = Vec::new();
        for vector in stage.iter().filter(|tensor| is_vector(tensor) && !tensor.is_exact()) {
            let source = vector.source_part(self.reference, 0)?.to_f32();
            let found = self.candidate.part(&vector.spec, 0)?.to_f32();
            let ratios = source.iter().zip(found).map(|(source, found)| source / found);
            all.push(ratios.map(|ratio| if ratio.is_finite() { ratio } else { 1.0 }).collect());
        }
        Ok(all)
    }

    /// The best channel scales, and the difference that they leave in each part.
    fn rescale(&self, tensor: &Compared, offsets: &[Vec<f32>]) -> Result<(Fold, Vec<Difference>)> {
        let sums = tensor.sums();
        let tolerance = 0.05 * (sums.expected_energy / sums.source_energy).sqrt() as f32;
        let mut all_scales = Vec::new();
        let mut left = Vec::new();
        for part in 0..tensor.parts.len() {
            let source = tensor.source_part(self.reference, part)?;
            let found = self.candidate.part(&tensor.spec, part)?;
            let difference_with = |scales: &ChannelScales| {
                let mut difference = Difference::new(tensor.precision);
                difference.add(&Original { tensor: &source, scales: Some(scales) }, &found);
                difference
            };
            let mut scales = fit::channel_scales(&source, &found, tolerance);
            let mut difference = difference_with(&scales);
            // Rounding shrinks a column of small weights, which misleads the fit just where activations are
            // large. A norm is not rounded, so its scales are taken if they fit about as well. A free scale
            // absorbs one row's share of its column's noise.
            let as_good = difference.sums.error_energy * (1.01 + 3.0 / source.rows() as f64);
            for columns in offsets.iter().filter(|columns| columns.len() == source.columns()) {
                let known = fit::row_scales(&source, &found, columns);
                let with_known = difference_with(&known);
                if with_known.sums.error_energy <= as_good {
                    scales = known;
                    difference = with_known;
                    break;
                }
            }
            all_scales.push(scales);
            left.push(difference);
            source.release();
            found.release();
        }
        Ok((Fold::Rescaled(all_scales), left))
    }

    /// Whether the stage still computes what the source's does.
    fn cancels<B: Backend>(&self, walk: &mut Walk<B>, stage: usize, claim: &Claim) -> Result<bool> {
        let Self { reference, candidate, comparison } = *self;
        let no_folds = Folds::new();
        let control = Control { reference, candidate, comparison, folds: &no_folds, rounds: true };
        walk.go_to(stage)?;
        let (error, allowed) = match claim {
            // With the scales on the source's own weights, no rounding noise hides a small change.
            Claim::Rescaled(folds) => {
                let control = Control { folds, ..control };
                let unrounded = Control { rounds: false, ..control };
                (walk.errors(&unrounded)?.overall(), RESCALED_MARGIN * walk.errors(&control)?.overall())
            }
            Claim::Rearranged => {
                (walk.errors(candidate)?.overall(), REARRANGED_MARGIN * walk.errors(&control)?.overall())
            }
        };
        Ok(error <= allowed.max(STORAGE_ERROR))
    }
}

fn is_vector(tensor: &Compared) -> bool {
    tensor.spec.shape.iter().filter(|&&size| size > 1).count() == 1
}

fn has_lost_values(stage: &[Compared]) -> bool {
    stage.iter().flat_map(|tensor| &tensor.parts).any(Difference::has_lost_values)
}

/// Finds a mild fold in a coarse matrix, whose error alone would not stand out.
fn scales_explain_much(tensor: &Compared, left: &[Difference]) -> bool {
    let mut after = Sums::default();
    left.iter().for_each(|part| after.add(&part.sums));
    after.noise_energy() < (1.0 - MIN_EXPLAINED) * tensor.sums().noise_energy()
}
