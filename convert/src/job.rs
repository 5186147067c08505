//! One conversion, from the first check to the rename.

use std::path::{Path, PathBuf};

use denforge_formats::{Context, Metadata, Result, Source, Tensor, companion_path, ensure};
use denforge_kernels::Backend;
use denforge_quantize::{CalibrationText, Coverage, Imatrix, encode_calibrated, encode_parts, share_scales};
use denforge_runtime::gate::{self, Verdict};
use denforge_runtime::{Model, Progress};

use crate::guidance::Guidance;
use crate::output::check_folder_destination;
use crate::planner::Planner;
use crate::target::Target;
use crate::{
    Calibration, Evaluation, Format, GateOptions, Located, Plan, Types, check_destination, compat, memory,
    plan_file,
};

/// When the KLD gate runs. The structure is always checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Always,
    IfRounded,
    Never,
}

pub struct Job {
    pub source: PathBuf,
    pub tokenizer: Option<PathBuf>,
    pub output: PathBuf,
    pub format: Format,
    pub types: Types,
    pub save_plan: Option<PathBuf>,
    pub calibration: Option<Calibration>,
    pub gate: Gate,
    pub gate_options: GateOptions,
    pub dry_run: bool,
    pub force: bool,
}

pub struct Outcome {
    pub plan: Plan,
    /// The verdict and where the file was put, unless this was a dry run.
    pub written: Option<(Verdict, PathBuf)>,
    /// One for each calibrated stack of experts.
    pub coverage: Vec<Coverage>,
}

impl Job {
    /// `announce` sees the plan before any long work.
    pub fn run<B: Backend>(
        &self,
        backend: &B,
        progress: &dyn Progress,
        announce: impl FnOnce(&Plan),
    ) -> Result<Outcome> {
        self.check_output(&[])?;
        let guidance = Guidance::read(self.calibration.as_ref())?;
        // Sensitivity is measured on the weights themselves.
        let find =
            if self.dry_run && self.types.size.is_none() { Located::find_headers } else { Located::find };
        if self.format == Format::DenCompat {
            // A model that Den would not run should not wait for its weights to download.
            compat::admit(Located::find_headers(&self.source, progress)?.open()?)?;
        }
        let source = find(&self.source, progress)?;
        let mut model = source.open_with(self.tokenizer.as_deref(), progress)?;
        if self.format == Format::DenCompat {
            model = compat::admit(model)?;
        }
        let companion = model.container().filter(|file| file.is_bare).map(|_| companion_path(&model.path));
        let tokenizer = std::slice::from_ref(&model.tokenizer_path);
        self.check_output(&[model.weight_files(), tokenizer, companion.as_slice()].concat())?;

        let planner = Planner {
            source: &source,
            model: &model,
            format: self.format,
            guidance: &guidance,
            activations: (self.gate != Gate::Never).then(|| backend.activations()),
            metadata: self.metadata(&model, progress)?,
        };
        let (mut plan, layout) = planner.plan(backend, &self.types, progress)?;
        let gated = self.gate == Gate::Always || (self.gate == Gate::IfRounded && plan.rounds());
        let calibration = guidance.text().filter(|_| plan.method.is_some());
        let gate_tokens = if gated { self.gate_options.most_tokens() } else { 0 };
        plan.peak_memory = memory::estimate(
            &model,
            &plan.choices,
            gate_tokens,
            calibration.map_or(0, |text| text.tokens(&model)),
        );
        if let Some(imatrix) = guidance.imatrix()
            && let missing @ [first, ..] = &imatrix.check(&model, &plan.choices)?[..]
        {
            progress.warn(&format!(
                "{} lacks {} tensor(s), {first} among them; they are rounded without data",
                imatrix.name,
                missing.len()
            ));
        }
        if let Some(path) = &self.save_plan {
            plan_file::save(path, &model, &plan.choices)?;
        }
        announce(&plan);
        if self.dry_run {
            return Ok(Outcome { plan, written: None, coverage: Vec::new() });
        }

        let mut target = layout.begin(&model, &self.output)?;
        check_weights(&model, &plan, gated, progress)?;
        if self.format == Format::CompressedTensors {
            share_scales(&model, &mut plan.choices)?;
        }
        let (evaluation, windows) = self.prepare_texts(backend, &model, gated, calibration, progress)?;
        let coverage =
            write(backend, (&model, &plan), (&windows, guidance.imatrix()), &mut target, progress)?;
        let pending = target.finish()?;

        let trial = evaluation.as_ref().map(|evaluation| evaluation.trial(&model));
        let verdict = gate::verify(backend, &[pending.path()], trial.as_ref(), progress)?.remove(0);
        let path = if verdict.passed() { self.output.clone() } else { self.rejected_path() };
        pending.keep_as(&path)?;
        Ok(Outcome { plan, written: Some((verdict, path)), coverage })
    }

    /// A dry run needs no tokenizer.
    fn metadata(&self, model: &Model, progress: &dyn Progress) -> Result<Metadata> {
        if self.dry_run && !model.has_tokenizer() {
            progress
                .warn("there is no tokenizer, so the size leaves it out; a real run needs --tokenizer SRC");
            return Ok(model.arch.file_metadata());
        }
        model.tokenizer_warnings()?.iter().take(3).for_each(|warning| progress.warn(warning));
        model.metadata()
    }

    fn rejected_path(&self) -> PathBuf {
        // Going through the components drops a trailing slash.
        let mut name = self.output.components().collect::<PathBuf>().into_os_string();
        name.push(".rejected");
        name.into()
    }

    fn check_output(&self, weight_files: &[PathBuf]) -> Result<()> {
        let texts = [
            self.calibration.as_ref().and_then(|calibration| calibration.file.as_ref()),
            self.gate_options.text.as_ref(),
            self.types.saved_plan.as_ref(),
        ];
        let inputs: Vec<&Path> = texts
            .into_iter()
            .flatten()
            .chain([&self.source])
            .chain(weight_files)
            .map(PathBuf::as_path)
            .collect();

        if let Some(path) = &self.save_plan {
            ensure!(
                *path != self.output,
                "{}: is named for both the model and the plan; choose another",
                path.display()
            );
            check_destination(path, &inputs, self.force)?;
        }
        if self.format == Format::CompressedTensors {
            return check_folder_destination(&self.output)
                .and(check_folder_destination(&self.rejected_path()));
        }
        if self.format == Format::DenCompat {
            let companion = companion_path(&self.output);
            ensure!(
                self.save_plan.as_ref() != Some(&companion),
                "{}: is named for both the model's keys and the plan; choose another",
                companion.display()
            );
            check_destination(&companion, &inputs, self.force || self.dry_run)?;
            check_destination(&companion_path(&self.rejected_path()), &inputs, true)?;
        }
        check_destination(&self.output, &inputs, self.force || self.dry_run)?;
        check_destination(&self.rejected_path(), &inputs, true)
    }

    /// The gate's windows and calibration's, where the job needs them.
    fn prepare_texts<B: Backend>(
        &self,
        backend: &B,
        model: &Model,
        gated: bool,
        calibration: Option<&CalibrationText>,
        progress: &dyn Progress,
    ) -> Result<(Option<Evaluation>, Vec<Vec<u32>>)> {
        if !gated && calibration.is_none() {
            return Ok((None, Vec::new()));
        }
        let tokenizer = model.tokenizer()?;
        let evaluation =
            gated.then(|| Evaluation::prepare(model, &tokenizer, &self.gate_options)).transpose()?;
        if let Some(evaluation) = evaluation.as_ref().filter(|_| model.container().is_none()) {
            gate::check_import(model, &tokenizer, &evaluation.text.content)?;
        }
        let Some(calibration) = calibration else { return Ok((evaluation, Vec::new())) };
        let mut windows = calibration.given_windows(model, &tokenizer)?;
        if let Some((text, evaluation)) = calibration.given.as_ref().zip(evaluation.as_ref()) {
            ensure!(
                !evaluation.overlaps(&windows),
                "{} and {} overlap, so the gate would flatter the file; calibrate and evaluate on different texts",
                text.name,
                evaluation.text.name
            );
        }
        calibration.fill(&mut windows, backend, model, &tokenizer, progress).within(model.path.display())?;
        Ok((evaluation, windows))
    }
}

fn write<B: Backend>(
    backend: &B,
    (model, plan): (&Model, &Plan),
    (calibration, imatrix): (&[Vec<u32>], Option<&Imatrix>),
    target: &mut Target,
    progress: &dyn Progress,
) -> Result<Vec<Coverage>> {
    let (mut put, mut coverage) = (|name: &str, tensor: &Tensor| target.put(name, tensor), Vec::new());
    if calibration.is_empty() {
        progress.begin("writing", model.parameters() as u64);
        for (spec, choice) in model.specs.iter().zip(&plan.choices) {
            encode_parts(model, spec, choice, imatrix, progress, &mut put)?;
            progress.advance(choice.target.elements() as u64);
        }
    } else {
        coverage = encode_calibrated(backend, model, &plan.choices, calibration, progress, &mut put)?;
    }
    plan.carried.iter().try_for_each(|info| put(&info.name, &model.tensor(&info.name)?))?;
    Ok(coverage)
}

/// A plain copy of a checkpoint is no long work, and the writer checks its values on the way.
fn check_weights(model: &Model, plan: &Plan, gated: bool, progress: &dyn Progress) -> Result<()> {
    if gated || plan.rounds() || model.container().is_some() {
        progress.begin("checking the weights", 0);
        model.check_values()?;
    }
    for (spec, choice) in model.specs.iter().zip(&plan.choices).filter(|(_, choice)| choice.range().is_some())
    {
        for index in 0..spec.parts() {
            let part = model.stored_part(spec, index)?;
            choice.check_range(&part).within(model.path.display())?;
            part.release();
        }
    }
    Ok(())
}
