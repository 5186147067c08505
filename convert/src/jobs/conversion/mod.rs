//! One conversion: check, plan, write, judge, and move into place.

mod checks;
mod steps;
mod writing;

use std::path::PathBuf;

use denforge_formats::{Error, Result};
use denforge_kernels::Backend;
use denforge_quantize::Coverage;
use denforge_runtime::{Progress, Silent, gate};

use super::{GateOptions, Judged};
use crate::disk::Claims;
use crate::output::{Format, Pending};
use crate::plan::{Calibration, CalibrationData, Draft, Part, Plan, Types, saved};
use crate::source::Located;
use crate::work::{Dependencies, Stamp, WorkFolder};
use checks::Checked;
use steps::Steps;
use writing::Writing;

const STARTED_ON_CARD: &str = "started-on-card";

/// When the KLD is measured. The structure is always checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Always,
    IfRounded,
    Never,
}

pub struct Conversion {
    pub source: PathBuf,
    pub tokenizer: Option<PathBuf>,
    pub splitter: Option<String>,
    pub output: PathBuf,
    pub format: Format,
    pub types: Types,
    pub save_plan: Option<PathBuf>,
    pub calibration: Option<Calibration>,
    pub gate: Gate,
    pub gate_options: GateOptions,
    pub part: Option<Part>,
    pub split_size: Option<u64>,
    pub max_memory: Option<u64>,
    pub dry_run: bool,
    /// With the outputs of the caller's own, such as a report.
    pub claims: Claims,
}

pub struct Converted {
    pub plan: Plan,
    /// `None` after a dry run.
    pub written: Option<Judged>,
    /// One for each calibrated stack of experts.
    pub coverage: Vec<Coverage>,
}

impl Conversion {
    /// `announce` sees the plan before anything is written.
    pub fn run<B: Backend>(
        &self,
        backend: &B,
        progress: &dyn Progress,
        announce: &dyn Fn(&Plan),
    ) -> Result<Converted> {
        self.check_options()?;
        let data = CalibrationData::read(self.calibration.as_ref(), self.started_on_card::<B>())?;
        let activations = backend.activations();
        // Sensitivity is measured on the weights themselves.
        let needs_weights = !self.dry_run || self.types.size.is_some();
        let mut source = Located::find_headers(&self.source, needs_weights, progress)?;
        if needs_weights && source.lacks_weights() {
            // A job that would be refused should not wait for its weights to download.
            let check = |model| self.check(&source, &model, &data, activations, &Silent).map(drop);
            self.open(&source, &Silent).and_then(check).map_err(|error| source.explain(error))?;
            source = Located::find(&self.source, progress)?;
        }
        let model = self.open(&source, progress).map_err(|error| source.explain(error))?;
        let checked = self.check(&source, &model, &data, activations, progress);
        let (checked, draft) = checked.map_err(|error| source.explain(error))?;
        if !self.dry_run {
            return WorkFolder::run(&self.output, progress, |work| {
                self.write(backend, &checked, draft, work, progress, announce)
            });
        }
        let draft = checked.settle(backend, draft, None, &Dependencies::default(), progress)?;
        let (plan, _) = checked.planner.plan(backend, draft, checked.allotment.peak)?;
        if let Some(path) = &self.save_plan {
            saved::save(path, &model, &plan.choices, None)?;
        }
        Ok(Converted { plan, written: None, coverage: Vec::new() })
    }

    /// The default number of tokens follows the device. A stopped job keeps its own, so that it can go on anywhere.
    fn started_on_card<B: Backend>(&self) -> bool {
        let stopped: Option<(String, bool)> = WorkFolder::files_for(&self.output).recall(STARTED_ON_CARD);
        let stopped = stopped.filter(|(source, _)| *source == self.source.to_string_lossy());
        stopped.map_or(B::HAS_OWN_MEMORY, |(_, on_card)| on_card)
    }

    fn write<B: Backend>(
        &self,
        backend: &B,
        checked: &Checked,
        draft: Draft,
        work: &WorkFolder,
        progress: &dyn Progress,
        announce: &dyn Fn(&Plan),
    ) -> Result<Converted> {
        let model = checked.planner.model;
        let files = model.weight_files();
        let stamps = || files.iter().map(|path| Stamp::of(path)).collect::<Vec<_>>();
        let stamps_before = stamps();
        let is_slow = draft.method.is_some() || checked.budget.is_some();
        let identify_source = || {
            let config =
                Dependencies::new("quantize or convert").with("the model's config", model.arch.metadata());
            if is_slow { config.with_contents_of(files, progress) } else { Ok(config.with_status_of(files)) }
        };
        let source = identify_source()?;
        let steps = Steps::of(checked, progress);
        if checked.budget.is_some() {
            steps.next();
        }
        let draft = checked.settle(backend, draft, Some(work), &source, progress)?;
        let (plan, layout) = checked.planner.plan(backend, draft, checked.allotment.peak)?;

        // Neither the device nor anything in the header bears on whether a finished tensor is sound.
        let calibration = checked.calibration_dependencies(source.clone())?;
        let tensors = calibration
            .clone()
            .with("the types", plan.choices.iter().map(|choice| &choice.target).collect::<Vec<_>>())
            .with("the format", self.format)
            .with("--part", self.part);
        let mut pending = Pending::begin(layout, &plan.tensors, &tensors, work, &checked.destination)?;
        if let Some(path) = &self.save_plan {
            saved::save(path, model, &plan.choices, Some(work))?;
        }
        if let Some(text) = checked.planner.calibration.text() {
            work.files.remember(STARTED_ON_CARD, &(self.source.to_string_lossy(), text.is_on_card))?;
        }
        announce(&plan);
        let writing = Writing { checked, plan: &plan, work, progress, steps: &steps };
        let coverage = writing.run(backend, &calibration, &mut pending)?;
        let written = pending.finish()?;

        steps.next();
        let held_tokens = checked.allotment.held_tokens;
        let trial = checked.evaluation.as_ref().map(|evaluation| evaluation.trial(model, held_tokens));
        let verdict = gate::verify(backend, &[written.path()], trial.as_ref(), progress)?.remove(0);
        // A file that was removed stays mapped as it was.
        let is_changed = |(before, now): (&Option<Stamp>, &Option<Stamp>)| now.is_some() && now != before;
        if let Some(index) = stamps_before.iter().zip(&stamps()).position(is_changed)
            && identify_source()? != source
        {
            work.give_up();
            let path = files[index].display();
            return Err(Error::environment(format!("{path}: has changed during the job; run the job again")));
        }
        let path = written.keep(verdict.passed(), progress)?;
        Ok(Converted { plan, written: Some(Judged { path, verdict }), coverage })
    }
}
