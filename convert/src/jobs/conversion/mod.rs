//! One conversion: check, plan, write, judge, and move into place.

mod checked;
mod checks;
mod claiming;
mod effort;
mod fp4;
mod rung;
mod steps;
mod texts;
mod writing;

use std::path::{Path, PathBuf};
use std::time::Instant;

use denforge_formats::{Error, Result};
use denforge_kernels::Backend;
use denforge_quantize::{Coverage, WorkFiles};
use denforge_runtime::{Model, Phase, Progress, Silent};

use super::mmproj::MmprojFile;
use super::verification::following_own_marks;
use super::{GateOptions, Judged, Mmproj};
use crate::disk::{Claims, folder_of};
use crate::output::{Destination, Format, Pending, Written};
use crate::plan::{Calibration, CalibrationData, Draft, Estimate, Part, Plan, Types, saved};
use crate::source::Located;
use crate::work::{Dependencies, Stamp, WorkFolder};
use checked::{CALIBRATION, Checked};
use effort::Forecast;
use fp4::Memo;
use rung::Rung;
use steps::Steps;
use texts::Texts;
use writing::{Unfinished, Writing};

/// A dry run of a larger model guesses its mix, unless the plan is to be saved.
const MOST_MEASURED_IN_DRY_RUN: usize = 4_000_000_000;

/// When the KLD is measured. The structure is always checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Always,
    IfRounded,
    Never,
}

pub struct Conversion {
    pub source: PathBuf,
    /// In place of the one that an adapter names.
    pub base: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    pub splitter: Option<String>,
    pub output: PathBuf,
    pub format: Format,
    /// One for each file. With several, `output` begins their names or is their folder.
    pub types: Vec<Types>,
    pub mmproj: Mmproj,
    pub save_plan: Option<PathBuf>,
    pub save_imatrix: Option<PathBuf>,
    /// The tokens that llama.cpp is to have room for. `None` takes a usual number.
    pub context: Option<usize>,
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
    pub output: PathBuf,
    pub plan: Plan,
    /// `None` after a dry run.
    pub written: Option<Judged>,
    /// One for each calibrated stack of experts.
    pub coverage: Vec<Coverage>,
}

pub struct Outputs {
    /// One for each of the job's types.
    pub models: Vec<Converted>,
    pub mmproj: Option<Judged>,
}

impl Conversion {
    pub fn is_ladder(&self) -> bool {
        self.types.len() > 1
    }

    /// `announce` sees each file's plan before anything is written.
    pub fn run<B: Backend>(
        &self,
        backend: &B,
        progress: &dyn Progress,
        announce: &dyn Fn(&Path, &Plan),
    ) -> Result<Outputs> {
        self.check_options()?;
        let mut data = CalibrationData::read(self.calibration.as_ref())?;
        let mut source = Located::find_headers(&self.source, self.base.as_deref(), !self.dry_run, progress)?;
        if source.lacks_weights() {
            // A job that would be refused should not wait for its weights to download.
            let check = |model: Model| {
                let mut forecast = Forecast::new(backend, &model, Instant::now())?;
                let (checked, _) = self.prepare(&source, &model, &mut data, &mut forecast, &Silent)?;
                let measures = checked.mixes || self.fp4_share().is_some();
                Ok(!self.dry_run || (measures && !self.guesses(&model)))
            };
            let needs_weights =
                self.open(&source, &Silent).and_then(check).map_err(|error| source.explain(error))?;
            if needs_weights {
                source = Located::find_on(&self.source, self.base.as_deref(), progress)?;
            }
        }
        let started = Instant::now();
        let model = self.open(&source, progress).map_err(|error| source.explain(error))?;
        let mut forecast = Forecast::new(backend, &model, started)?;
        let checked = self.prepare(&source, &model, &mut data, &mut forecast, progress);
        let (checked, rungs) = checked.map_err(|error| source.explain(error))?;
        forecast.note_preparation();
        if self.dry_run {
            return Ok(Outputs {
                models: self.plan_only(&forecast, &checked, rungs, progress)?,
                mmproj: None,
            });
        }
        checked.mmproj.as_ref().map(MmprojFile::check).transpose()?;
        let outputs: Vec<&Path> = checked.destinations.iter().map(|destination| &*destination.path).collect();
        WorkFolder::run_all(&outputs, progress, |folders| {
            self.write(&forecast, &checked, rungs, folders, progress, announce)
        })
    }

    /// Checks the job, and settles its effort.
    fn prepare<'a, B: Backend>(
        &self,
        source: &'a Located,
        model: &'a Model,
        data: &'a mut CalibrationData,
        forecast: &mut Forecast<B>,
        progress: &dyn Progress,
    ) -> Result<(Checked<'a>, Vec<Rung>)> {
        let rules = forecast.backend.input_rules();
        let mut texts = Texts::default();
        data.set_effort(self.first_effort(model, B::HAS_OWN_MEMORY));
        let first = data.text().and_then(|_| self.first_output(source, model, data, rules).ok());
        if let Some(effort) = first.and_then(|path| self.effort_of_stopped_job(&path)) {
            data.set_effort(effort);
        } else if let Some(time) = self.time() {
            let (checked, rungs) = self.check(source, model, data, rules, texts, progress)?;
            let effort = forecast.best_within(time, &checked, rungs)?;
            texts = checked.texts;
            data.set_effort(effort);
        }
        self.check(source, model, data, rules, texts, progress)
    }

    fn guesses(&self, model: &Model) -> bool {
        self.save_plan.is_none() && model.parameters() > MOST_MEASURED_IN_DRY_RUN
    }

    fn plan_only<B: Backend>(
        &self,
        forecast: &Forecast<B>,
        checked: &Checked,
        rungs: Vec<Rung>,
        progress: &dyn Progress,
    ) -> Result<Vec<Converted>> {
        let model = checked.planner.model;
        let backend = forecast.backend;
        let guesses = self.guesses(model);
        let mixes: Vec<bool> = rungs.iter().map(|rung| rung.budget.is_some()).collect();
        // A dry run has no folder of its own. One that saves its plan may need more than the temporary folder holds.
        let folder =
            self.save_plan.as_deref().map_or_else(std::env::temp_dir, |plan| folder_of(plan).to_owned());
        let work_files = WorkFiles::new(&folder);
        let drafts = checked.settle(rungs, |mix, _| {
            if guesses { Ok(mix.guess()) } else { checked.measure(backend, mix, &work_files, progress) }
        })?;
        let estimate = forecast.estimate(checked, &drafts)?;
        let mut planned = Vec::new();
        for ((mut draft, destination), is_mix) in drafts.into_iter().zip(&checked.destinations).zip(mixes) {
            if guesses {
                self.guess_fp4(&checked.planner, &mut draft)?;
            } else if self.fp4_share().is_some() {
                self.prepare_fp4(backend, checked, &mut draft, None, progress)?;
            }
            draft.is_guess = guesses && (is_mix || self.fp4_share().is_some());
            let (plan, _) = checked.plan(draft, &estimate)?;
            self.save_plan.iter().try_for_each(|path| saved::save(path, model, &plan, None))?;
            planned.push(Converted {
                output: destination.path.clone(),
                plan,
                written: None,
                coverage: Vec::new(),
            });
        }
        Ok(planned)
    }

    /// `folders` has one for each rung. The first also keeps the text and the measurement.
    fn write<B: Backend>(
        &self,
        forecast: &Forecast<B>,
        checked: &Checked,
        rungs: Vec<Rung>,
        folders: &[WorkFolder],
        progress: &dyn Progress,
        announce: &dyn Fn(&Path, &Plan),
    ) -> Result<Outputs> {
        let model = checked.planner.model;
        let backend = forecast.backend;
        let shared = &folders[0];
        let files = model.weight_files();
        let stamps = || files.iter().map(|path| Stamp::of(path)).collect::<Vec<_>>();
        let stamps_before = stamps();
        let is_slow = checked.mixes || rungs.iter().any(|rung| rung.draft.method.is_some());
        let identify_source = || {
            let config =
                Dependencies::new("quantize or convert").with("the model's config", model.arch.metadata());
            if is_slow { config.with_contents_of(files, progress) } else { Ok(config.with_status_of(files)) }
        };
        progress.enter(Phase::Checking);
        let source = identify_source()?;
        let steps = Steps::of(checked, progress);
        let mut drafts = checked.settle(rungs, |mix, rules| {
            steps.next();
            let named: Vec<_> = model.specs.iter().map(|spec| rules.named(&spec.name)).collect();
            let dependencies = source.clone().with("the types", (rules.default, named));
            let dependencies =
                dependencies.with(CALIBRATION, checked.text.map(|text| text.effort.of_pilot()));
            shared.once("mix", &dependencies, || checked.measure(backend, mix, &shared.files, progress))
        })?;
        if checked.prepares_fp4 {
            steps.next();
        }
        let memo = Memo { folder: shared, source: &source };
        let folded = self.prepare_fp4(backend, checked, &mut drafts[0], Some(memo), progress)?;

        progress.enter(Phase::Preparing);
        let calibration = checked.calibration_dependencies(source.clone())?;
        let estimate = forecast.estimate(checked, &drafts)?;
        let begin = |((draft, work), destination)| {
            self.begin(checked, draft, &estimate, &calibration, work, destination)
        };
        let begun = drafts.into_iter().zip(folders).zip(&checked.destinations).map(begin);
        let mut outputs = begun.collect::<Result<Vec<_>>>()?;
        if let Some(text) = checked.text {
            self.remember_effort(shared, text.effort)?;
        }
        outputs
            .iter()
            .zip(&checked.destinations)
            .for_each(|(output, destination)| announce(&destination.path, &output.plan));
        let weights = folded.as_ref().unwrap_or(model);
        Writing { checked, weights, shared, progress, steps: &steps, imatrix: self.save_imatrix.as_deref() }
            .run(backend, &calibration, &mut outputs)?;
        let mut converted = Vec::new();
        let mut written = Vec::new();
        for (Unfinished { plan, pending, work, coverage }, destination) in
            outputs.into_iter().zip(&checked.destinations)
        {
            work.follow(shared);
            written.push(pending.finish()?);
            converted.push(Converted { output: destination.path.clone(), plan, written: None, coverage });
        }

        steps.next();
        let paths: Vec<&Path> = written.iter().map(Written::path).collect();
        let verdicts = checked.judge(&following_own_marks(backend), &paths, progress)?;
        progress.enter(Phase::Writing);
        // A file that was removed stays mapped as it was.
        let is_changed = |(before, now): (&Option<Stamp>, &Option<Stamp>)| now.is_some() && now != before;
        if let Some(index) = stamps_before.iter().zip(&stamps()).position(is_changed)
            && identify_source()? != source
        {
            folders.iter().for_each(WorkFolder::give_up);
            let path = files[index].display();
            return Err(Error::environment(format!("{path}: has changed during the job; run the job again")));
        }
        // It comes first, so that a job that is stopped here has not yet taken the models' names.
        let mmproj = checked.mmproj.as_ref().filter(|_| verdicts.iter().any(|verdict| verdict.passed()));
        let mmproj = mmproj.map(|file| file.write(progress)).transpose()?;
        let passed = verdicts.iter().map(|verdict| verdict.passed());
        let paths = Written::keep_all(written.into_iter().zip(passed), progress)?;
        for ((converted, path), verdict) in converted.iter_mut().zip(paths).zip(verdicts) {
            converted.written = Some(Judged { path, verdict });
        }
        Ok(Outputs { models: converted, mmproj })
    }

    fn begin<'a>(
        &self,
        checked: &Checked,
        draft: Draft,
        estimate: &Estimate,
        calibration: &Dependencies,
        work: &'a WorkFolder<'a>,
        destination: &'a Destination,
    ) -> Result<Unfinished<'a>> {
        let (plan, layout) = checked.plan(draft, estimate)?;
        // Neither the device nor anything in the header bears on whether a finished tensor is sound.
        let mut tensors = (calibration.clone())
            .with("the types", plan.choices.iter().map(|choice| &choice.target).collect::<Vec<_>>())
            .with("the format", self.format)
            .with("--part", self.part);
        if let names @ [_, ..] = &plan.names_in_fp4()[..] {
            // The same scales are folded in for any of them, and only an export has tensors for each.
            let names = (self.format == Format::CompressedTensors).then_some(names);
            tensors = tensors.with("the FP4 activations", names);
        }
        let pending = Pending::begin(layout, &plan.tensors, &tensors, work, destination)?;
        self.save_plan
            .iter()
            .try_for_each(|path| saved::save(path, checked.planner.model, &plan, Some(work)))?;
        Ok(Unfinished { plan, pending, work, coverage: Vec::new() })
    }
}
