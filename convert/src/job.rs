//! One conversion, from the first check to the rename.

use std::path::{Path, PathBuf};

use denforge_formats::{ContainerKind, Context, Metadata, Result, Source, Tensor, Writer, ensure};
use denforge_kernels::Backend;
use denforge_quantize::{CalibrationText, Coverage, TypeRules, encode_calibrated, encode_parts};
use denforge_runtime::gate::{self, Text, Verdict};
use denforge_runtime::{Model, Progress};

use crate::{Evaluation, GateOptions, Located, Method, PendingFile, Plan, check_destination, memory};

pub struct Calibration {
    /// `None` lets the model write its own text.
    pub file: Option<PathBuf>,
    pub tokens: usize,
}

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
    pub rules: TypeRules,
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
        let container = ContainerKind::for_output(&self.output)?;
        self.check_output(&[])?;
        let given = self
            .calibration
            .as_ref()
            .and_then(|calibration| calibration.file.as_deref())
            .map(Text::read)
            .transpose()?;
        let find = if self.dry_run { Located::find_headers } else { Located::find };
        let source = find(&self.source, progress)?;
        let model = source.open_with(self.tokenizer.as_deref(), progress)?;
        self.check_output(&[model.weight_files(), std::slice::from_ref(&model.tokenizer_path)].concat())?;

        let calibration = self.calibration.as_ref().map(|calibration| {
            (
                given.map_or_else(|| CalibrationText::default_for(&model), CalibrationText::Given),
                calibration.tokens,
            )
        });
        let described = calibration.as_ref().map(|(text, tokens)| describe(text, *tokens));
        let metadata = self.metadata(&model, progress)?;
        let activations = (self.gate != Gate::Never).then(|| backend.activations());
        let (mut plan, writer) =
            Plan::new(&source, &model, container, &self.rules, described.as_deref(), activations, metadata)?;
        let gated = self.gate == Gate::Always || (self.gate == Gate::IfRounded && plan.rounds());
        let calibration = calibration.filter(|_| plan.method == Some(Method::Best));
        let (gate_tokens, calibration_tokens) =
            (self.gate_options.most_tokens(), calibration.as_ref().map(|given| given.1));
        plan.peak_memory = memory::estimate(
            &model,
            &plan.choices,
            if gated { gate_tokens } else { 0 },
            calibration_tokens.unwrap_or(0),
            matches!(calibration, Some((CalibrationText::Sampled, _))),
        );
        announce(&plan);
        if self.dry_run {
            return Ok(Outcome { plan, written: None, coverage: Vec::new() });
        }

        let pending = PendingFile::beside(&self.output, plan.bytes)?;
        check_weights(&model, &plan, gated, progress)?;
        let (evaluation, windows) = self.prepare_texts(backend, &model, gated, calibration, progress)?;
        let coverage = self.write(backend, (&model, &plan), windows, (writer, &pending), progress)?;

        let trial = evaluation.as_ref().map(|evaluation| evaluation.trial(&model));
        let verdict = gate::verify(backend, pending.path(), trial.as_ref(), progress)?;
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
        let mut name = self.output.clone().into_os_string();
        name.push(".rejected");
        name.into()
    }

    fn check_output(&self, weight_files: &[PathBuf]) -> Result<()> {
        let texts = [
            self.calibration.as_ref().and_then(|calibration| calibration.file.as_ref()),
            self.gate_options.text.as_ref(),
        ];
        let inputs: Vec<&Path> = texts
            .into_iter()
            .flatten()
            .chain([&self.source])
            .chain(weight_files)
            .map(PathBuf::as_path)
            .collect();
        check_destination(&self.output, &inputs, self.force || self.dry_run)?;
        check_destination(&self.rejected_path(), &inputs, true)
    }

    /// The gate's windows and calibration's, where the job needs them.
    fn prepare_texts<B: Backend>(
        &self,
        backend: &B,
        model: &Model,
        gated: bool,
        calibration: Option<(CalibrationText, usize)>,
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
        let Some((text, tokens)) = calibration else { return Ok((evaluation, Vec::new())) };
        let windows =
            text.windows(backend, model, &tokenizer, tokens, progress).within(model.path.display())?;
        if let (CalibrationText::Given(text), Some(evaluation)) = (&text, &evaluation) {
            ensure!(
                !evaluation.overlaps(&windows),
                "{} and {} overlap, so the gate would flatter the file; calibrate and evaluate on different texts",
                text.name,
                evaluation.text.name
            );
        }
        Ok((evaluation, windows))
    }

    fn write<B: Backend>(
        &self,
        backend: &B,
        (model, plan): (&Model, &Plan),
        calibration: Vec<Vec<u32>>,
        (mut writer, pending): (Writer, &PendingFile),
        progress: &dyn Progress,
    ) -> Result<Vec<Coverage>> {
        let mut put =
            |name: &str, tensor: &Tensor| match writer.put(pending.file(), &self.output, name, tensor) {
                // A damaged weight is best reported in the source's own names.
                Err(error) => model.check_values().and(Err(error)),
                done => done,
            };
        let mut coverage = Vec::new();
        if calibration.is_empty() {
            progress.begin("writing", model.parameters() as u64);
            for (spec, choice) in model.specs.iter().zip(&plan.choices) {
                encode_parts(model, spec, choice, progress, &mut put)?;
                progress.advance(choice.target.elements() as u64);
            }
        } else {
            coverage = encode_calibrated(backend, model, &plan.choices, &calibration, progress, &mut put)?;
        }
        plan.carried.iter().try_for_each(|info| put(&info.name, &model.tensor(&info.name)?))?;
        writer.finish(pending.file(), &self.output).map(|()| coverage)
    }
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

fn describe(text: &CalibrationText, tokens: usize) -> String {
    match text {
        CalibrationText::Sampled => format!("{tokens} tokens that the model wrote"),
        CalibrationText::Given(text) => format!(
            "up to {tokens} tokens of a text with CRC-32 {:08x}",
            crc32fast::hash(text.content.as_bytes())
        ),
    }
}
