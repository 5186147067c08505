//! Settles how much effort a job spends on calibration, and estimates its time.

use std::path::Path;
use std::time::{Duration, Instant};

use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_quantize::{Effort, Estimator, Workload, tokens_in};
use denforge_runtime::{Costs, Model, Phase};

use super::Conversion;
use super::checked::Checked;
use super::rung::Rung;
use crate::memory::MOST_HELD_ROW_BYTES;
use crate::plan::{Amount, Draft, Estimate, best_within};
use crate::work::WorkFolder;

/// Estimates a job's time.
pub struct Forecast<'a, B: Backend> {
    pub backend: &'a B,
    estimator: Estimator<'a, B>,
    /// When the source was at hand.
    started: Instant,
    /// What the job's checks took.
    preparing: Duration,
}

impl<'a, B: Backend> Forecast<'a, B> {
    pub fn new(backend: &'a B, model: &'a Model, started: Instant) -> Result<Self> {
        Ok(Self { backend, estimator: Estimator::new(backend, model)?, started, preparing: Duration::ZERO })
    }

    /// Says that all the time so far went into preparing.
    pub fn note_preparation(&mut self) {
        self.preparing = self.started.elapsed();
    }

    fn costs(&self, workload: &Workload, effort: Option<Effort>) -> Result<Costs> {
        let mut costs = self.estimator.estimate(workload, effort)?;
        costs.add(Phase::Preparing, self.preparing.as_secs_f64(), None);
        Ok(costs)
    }

    /// Of the whole job, which writes these.
    pub fn estimate(&self, checked: &Checked, drafts: &[Draft]) -> Result<Estimate> {
        let workload = checked.workload(drafts)?;
        let effort = checked.text.map(|text| text.effort);
        Estimate::new(effort, &Effort::ladder(checked.planner.model), &|effort| self.costs(&workload, effort))
    }

    /// A mix is not yet measured, so its types are guessed.
    pub fn best_within(&mut self, time: Duration, checked: &Checked, rungs: Vec<Rung>) -> Result<Effort> {
        let drafts = checked.settle(rungs, |mix, _| Ok(mix.guess()))?;
        let workload = checked.workload(&drafts)?;
        let ladder = Effort::ladder(checked.planner.model);
        if checked.text.is_none() {
            return Ok(ladder[0]);
        }
        // The first estimate times most of the operations, which is a part of the job too.
        self.costs(&workload, Some(ladder[0]))?;
        self.note_preparation();
        best_within(time, &ladder, &|effort| self.costs(&workload, effort))
    }
}

impl Checked<'_> {
    fn workload<'a>(&self, drafts: &'a [Draft]) -> Result<Workload<'a>> {
        let planner = &self.planner;
        let given = self.text.and_then(|text| text.given.as_ref());
        Ok(Workload {
            files: drafts.iter().map(|draft| &draft.choices[..]).collect(),
            stages: planner.part.map_or(Ok(0..=usize::MAX), |part| part.stages(planner.model))?,
            given_tokens: given.map_or(0, |text| tokens_in(text.content.len())),
            held_row_bytes: MOST_HELD_ROW_BYTES,
            mixes: self.mixes,
            narrows_fp4: self.narrows_fp4,
            surveys: planner.folds(&drafts[0].choices),
            gate: self.gate_tokens,
        })
    }
}

impl Conversion {
    fn amount(&self) -> Amount {
        self.calibration.as_ref().map_or(Amount::Usual, |calibration| calibration.amount)
    }

    pub(super) fn time(&self) -> Option<Duration> {
        if let Amount::Time(time) = self.amount() { Some(time) } else { None }
    }

    /// With `--time` it is the least, for the checks that come before the choice.
    pub(super) fn first_effort(&self, model: &Model, is_on_card: bool) -> Effort {
        self.with_asked_training(match self.amount() {
            Amount::Usual => Effort::usual(model, is_on_card),
            Amount::Tokens(tokens) => Effort::with_tokens(tokens),
            Amount::Time(_) => Effort::ladder(model)[0],
        })
    }

    pub(super) fn asked_training(&self) -> Option<usize> {
        self.calibration.as_ref().and_then(|calibration| calibration.trained_tokens)
    }

    /// A part lacks the other parts' layers, and so cannot be trained.
    fn with_asked_training(&self, effort: Effort) -> Effort {
        let usual = if self.part.is_some() { 0 } else { effort.trained_tokens };
        Effort { trained_tokens: self.asked_training().unwrap_or(usual), ..effort }
    }

    /// Where a job notes an effort that follows the device. It keeps that, so that it can go on anywhere.
    fn effort_file(&self) -> Option<String> {
        match self.amount() {
            Amount::Usual => Some(
                self.asked_training()
                    .map_or("effort".to_owned(), |tokens| format!("effort-trained-{tokens}")),
            ),
            Amount::Tokens(_) => None,
            Amount::Time(time) => Some(format!("effort-{}", time.as_millis())),
        }
    }

    /// Tells a stopped job's source from another. A work folder may get uploaded, so it holds no path.
    fn source_checksum(&self) -> u32 {
        crc32fast::hash(self.source.as_os_str().as_encoded_bytes())
    }

    pub(super) fn remember_effort(&self, folder: &WorkFolder, effort: Effort) -> Result<()> {
        let Some(name) = self.effort_file() else { return Ok(()) };
        folder.files.remember(&name, &(self.source_checksum(), effort))
    }

    pub(super) fn effort_of_stopped_job(&self, first_output: &Path) -> Option<Effort> {
        let (source, effort): (u32, Effort) =
            WorkFolder::files_for(first_output).recall(&self.effort_file()?)?;
        (source == self.source_checksum()).then_some(effort)
    }
}
