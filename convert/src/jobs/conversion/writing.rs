//! The long part of a job: reads the weights, rounds them and stores them. Each step is skipped if an earlier
//! run finished it.

use std::path::Path;

use denforge_archs::TensorSpec;
use denforge_formats::{Context, Result};
use denforge_kernels::Backend;
use denforge_quantize::{
    CalibrationJob, Choice, Coverage, Held, Importance, Output, encode_calibrated, encode_runs, share_scales,
    train,
};
use denforge_runtime::{Model, Phase, Progress};

use super::checked::Checked;
use super::steps::Steps;
use crate::output::{Format, Pending, write_tensors};
use crate::plan::{Plan, Planner};
use crate::work::{Dependencies, WorkFolder};

const CHECKED: &str = "checked";

/// An output whose tensors are still to come.
pub struct Unfinished<'a> {
    pub plan: Plan,
    pub pending: Pending<'a>,
    pub work: &'a WorkFolder<'a>,
    pub coverage: Vec<Coverage>,
}

pub struct Writing<'a> {
    pub checked: &'a Checked<'a>,
    /// The source, with any scales folded into it.
    pub weights: &'a Model,
    /// Keeps the calibration's text.
    pub shared: &'a WorkFolder<'a>,
    pub progress: &'a dyn Progress,
    pub steps: &'a Steps<'a>,
    /// Where to save an importance matrix.
    pub imatrix: Option<&'a Path>,
}

impl Writing<'_> {
    /// `text_dependencies` are those of the calibration's tokens.
    pub fn run<B: Backend>(
        &self,
        backend: &B,
        text_dependencies: &Dependencies,
        outputs: &mut [Unfinished],
    ) -> Result<()> {
        let Self { checked, weights, shared, progress, steps, imatrix } = *self;
        steps.next();
        progress.enter(Phase::Checking);
        let Planner { model, format, .. } = checked.planner;
        // Other jobs take little longer than reading the source, so they check each tensor as they come to it.
        let checks_first = checked.text.is_some() || format == Format::CompressedTensors;
        for Unfinished { plan, work, .. } in &mut *outputs {
            plan.carried.iter().try_for_each(|info| model.check_tensor(&info.name))?;
            if checks_first && work.files.recall(CHECKED) != Some(true) {
                progress.begin("checking the weights", 0);
                own(model, plan).try_for_each(|(spec, choice)| check_weights(model, spec, choice))?;
                work.files.remember(CHECKED, &true)?;
            }
            // Shared scales come from the weights, which planning never reads.
            if format == Format::CompressedTensors {
                share_scales(weights, &mut plan.choices)?;
            }
        }
        if let Some((text, tokenizer)) = checked.text.zip(checked.texts.tokenizer.as_ref()) {
            progress.enter(Phase::Sampling);
            let windows = shared.once("windows", text_dependencies, || {
                text.windows(backend, model, tokenizer, checked.allotment.sampling, &shared.files, progress)
                    .within(model.path.display())
            })?;
            let stages = outputs[0].plan.stages.clone();
            let job = CalibrationJob {
                model: weights,
                has_static_scales: format == Format::CompressedTensors,
                stages,
                windows: &windows,
                effort: text.effort,
                held_bytes: checked.allotment.held_row_bytes,
                experts_at_once: checked.allotment.experts_at_once,
            };
            let mut held = Vec::new();
            let mut coverages = Vec::new();
            for Unfinished { plan, pending, work, coverage } in &mut *outputs {
                held.push(Held::new(weights, &plan.choices, pending, &work.files, plan.trained_tokens > 0));
                coverages.push(coverage);
            }
            let mut files =
                Vec::from_iter(held.iter_mut().zip(coverages).map(|(held, coverage)| held.file(coverage)));
            steps.next();
            progress.enter(Phase::Passes);
            encode_calibrated(backend, &job, &mut files, progress)?;
            self.train(backend, text_dependencies, held)?;
            if let Some(path) = imatrix {
                let Importance { metadata, tensors } =
                    Importance::measure(backend, model, &windows, progress)?;
                write_tensors(path, metadata, &tensors)?;
            }
            steps.next();
        }
        progress.enter(Phase::Writing);
        outputs
            .iter_mut()
            .try_for_each(|output| self.write_the_rest(&output.plan, checks_first, &mut output.pending))
    }

    fn train<B: Backend>(
        &self,
        backend: &B,
        text_dependencies: &Dependencies,
        mut held: Vec<Held>,
    ) -> Result<()> {
        let Self { checked, weights, shared, progress, steps, .. } = *self;
        let text = checked.text.zip(checked.texts.tokenizer.as_ref());
        let Some((text, tokenizer)) = text.filter(|_| checked.trains) else { return Ok(()) };
        steps.next();
        held.retain(Held::needs_training);
        if held.is_empty() {
            return Ok(());
        }
        progress.enter(Phase::Training);
        let model = checked.planner.model;
        let windows = shared.once("lessons", text_dependencies, || {
            let sampling = checked.allotment.sampling;
            text.training_windows(backend, model, tokenizer, sampling, &shared.files, progress)
                .within(model.path.display())
        })?;
        train(backend, weights, &windows, held, progress)
    }

    fn write_the_rest(&self, plan: &Plan, is_checked: bool, output: &mut Pending) -> Result<()> {
        let Self { checked, weights, progress, .. } = *self;
        let Planner { model, calibration, .. } = checked.planner;
        let left: Vec<_> = own(model, plan).filter(|(spec, _)| !output.has(&spec.name)).collect();
        let infos = left.iter().map(|(_, choice)| &choice.target).chain(&plan.carried);
        progress.begin("writing", infos.map(|info| info.elements() as u64).sum());
        for (spec, choice) in left {
            // The writer checks a plain copy's values on the way, but not a source's checksums.
            if !is_checked && (!choice.is_copy() || model.container().is_some()) {
                check_weights(model, spec, choice)?;
            }
            let written =
                encode_runs(weights, spec, choice, calibration.imatrix(), progress, &mut |name, rows| {
                    progress.step((rows.rows() * rows.columns()) as u64)?;
                    output.put(name, rows)
                });
            // A damaged weight is best reported in the source's own names.
            written.or_else(|error| model.check_tensor(&spec.name).and(Err(error)))?;
        }
        output.copy(&plan.carried, model, progress)
    }
}

fn own<'a>(model: &'a Model, plan: &'a Plan) -> impl Iterator<Item = (&'a TensorSpec, &'a Choice)> {
    model.specs.iter().zip(&plan.choices).filter(|(spec, _)| plan.stages.contains(&spec.stage))
}

fn check_weights(model: &Model, spec: &TensorSpec, choice: &Choice) -> Result<()> {
    model.check_tensor(&spec.name)?;
    (0..spec.parts()).try_for_each(|part| {
        let runs = spec.runs().into_iter().map(|run| model.stored_run(spec, part, run));
        choice.check_range(runs).within(model.path.display())
    })
}
