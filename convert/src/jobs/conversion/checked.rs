//! A job that has passed its checks, and the steps that it can then take.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_quantize::{CalibrationText, GateTokens, Mix, Piloting, Sensitivity, TypeRules, WorkFiles};
use denforge_runtime::gate::{self, Verdict};
use denforge_runtime::{Phase, Progress};

use super::rung::Rung;
use super::texts::Texts;
use crate::jobs::evaluation::Hearing;
use crate::jobs::mmproj::MmprojFile;
use crate::memory::Allotment;
use crate::output::Destination;
use crate::output::Layout;
use crate::plan::Plan;
use crate::plan::{Draft, Estimate, Planner};
use crate::work::Dependencies;

/// How a message names that dependency.
pub const CALIBRATION: &str = "the calibration (--method, --calib, --calib-tokens, --train-tokens or --time)";

pub struct Checked<'a> {
    pub planner: Planner<'a>,
    /// One for each rung.
    pub destinations: Vec<Destination>,
    pub allotment: Allotment,
    pub texts: Texts,
    /// `None` unless it calibrates on text.
    pub text: Option<&'a CalibrationText>,
    /// `None` unless it measures the KLD.
    pub gate_tokens: Option<GateTokens>,
    pub mixes: bool,
    /// Whether it may train a file's scales.
    pub trains: bool,
    /// Whether only a share of the layers gets FP4 activations.
    pub narrows_fp4: bool,
    /// Whether it measures activations, for channel scales or for a share.
    pub prepares_fp4: bool,
    /// Set once every weight has been read and found sound.
    pub is_sound: Cell<bool>,
    pub mmproj: Option<MmprojFile<'a>>,
    /// The reference pack that a ladder saves beside its files.
    pub pack: Option<PathBuf>,
}

impl Checked<'_> {
    /// Gives each rung that has a size its best mix. `weigh` finds out which matrices matter, once for all.
    pub fn settle(
        &self,
        rungs: Vec<Rung>,
        weigh: impl FnOnce(&Mix, &TypeRules) -> Result<Sensitivity>,
    ) -> Result<Vec<Draft>> {
        let planner = &self.planner;
        let first = rungs.iter().find(|rung| rung.budget.is_some());
        let sensitivity = first.map(|rung| weigh(&planner.mix(&rung.rules)?, &rung.rules)).transpose()?;
        let settle = |Rung { rules, budget, draft, .. }| match budget.zip(sensitivity.as_ref()) {
            Some((bytes, sensitivity)) => planner.best_mix(&rules, draft, bytes, sensitivity),
            None => Ok(draft),
        };
        rungs.into_iter().map(settle).collect()
    }

    pub fn plan(&self, draft: Draft, estimate: &Estimate) -> Result<(Plan, Box<dyn Layout>)> {
        let (mut plan, layout) = self.planner.plan(draft, self.allotment, estimate)?;
        if let Some(file) = &self.mmproj {
            plan.mmproj = Some((file.path.clone(), file.bytes()?));
        }
        Ok((plan, layout))
    }

    pub fn judge<B: Backend>(
        &self,
        backend: &B,
        files: &[&Path],
        progress: &dyn Progress,
    ) -> Result<Vec<Verdict>> {
        let Some(evaluation) = self.texts.evaluation.as_ref().filter(|_| self.gate_tokens.is_some()) else {
            return gate::verify(backend, files, None, progress);
        };
        let reference = self.planner.model;
        let hearing =
            Hearing { reference, files, allotment: self.allotment, public_pack: self.pack.as_deref() };
        evaluation.judge(backend, &hearing, progress)
    }

    pub fn measure<B: Backend>(
        &self,
        backend: &B,
        mix: &Mix,
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Sensitivity> {
        self.begin_measuring(progress)?;
        let experts_at_once = self.allotment.piloted_experts_at_once;
        let piloting = self.text.map(|text| Piloting { effort: text.effort, experts_at_once });
        mix.measure(backend, piloting, work_files, progress)
    }

    /// Damage is best reported before it shows as strange measurements.
    pub fn begin_measuring(&self, progress: &dyn Progress) -> Result<()> {
        if !self.is_sound.get() {
            progress.enter(Phase::Checking);
            progress.begin("checking the weights", 0);
            self.planner.model.check_values()?;
            self.is_sound.set(true);
        }
        progress.enter(Phase::Measuring);
        Ok(())
    }

    /// Adds what the calibration's tokens, or the importance matrix, depend on.
    pub fn calibration_dependencies(&self, source: Dependencies) -> Result<Dependencies> {
        let Planner { model, calibration, .. } = self.planner;
        let tokenizer = self.texts.tokenizer.as_ref().map(|_| model.vocabulary()).transpose()?;
        let is_tokenizer = |(key, _): &(&str, _)| key.starts_with("tokenizer.");
        let keys: Vec<_> = tokenizer.iter().flat_map(|keys| keys.iter()).filter(is_tokenizer).collect();
        let settings = (calibration.describe(), calibration.text().map(|text| text.effort));
        Ok(source.with(CALIBRATION, settings).with("the tokenizer", keys))
    }
}
