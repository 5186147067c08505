//! All that can be refused from headers and small files, before any long work.

use std::path::{Path, PathBuf};

use denforge_formats::{Digest, Metadata, Result, companion_path, ensure};
use denforge_kernels::Backend;
use denforge_quantize::TypeRules;
use denforge_runtime::tokenizer::{Tokenizer, check_template};
use denforge_runtime::{Model, Progress, gate};

use super::{Gate, Job, check_can_split};
use crate::guidance::Guidance;
use crate::memory::{self, Allotment, Work};
use crate::output::check_folder_destination;
use crate::planner::Planner;
use crate::target::{Layout, rejected_path, was_moving};
use crate::workspace::{self, Workspace};
use crate::{Evaluation, Format, Located, Plan, card, check_destination, compat, plan_file};

/// A job that has passed its checks.
pub struct Checked<'a> {
    pub planner: Planner<'a>,
    pub rules: TypeRules,
    pub allotment: Allotment,
    pub evaluation: Option<Evaluation>,
    /// Where it calibrates: the tokenizer, and the given text's windows.
    pub calibration: Option<(Tokenizer, Vec<Vec<u32>>)>,
    /// The size for a mix to meet.
    pub budget: Option<u64>,
}

impl Job {
    pub(super) fn check_options(&self) -> Result<()> {
        if self.split_size.is_some() {
            check_can_split(self.format)?;
        }
        ensure!(
            self.part.is_none() || matches!(self.format, Format::Container(_)),
            "--part writes a GGUF or a .den; leave out --den-compat and --format compressed-tensors"
        );
        self.check_output(&[])
    }

    pub(super) fn open(&self, source: &Located, progress: &dyn Progress) -> Result<Model> {
        let mut model =
            source.open_with(self.tokenizer.as_deref(), progress)?.with_splitter(self.splitter.as_deref())?;
        if self.format == Format::DenCompat {
            model = compat::admit(model)?;
        }
        self.check_output(&model_files(&model))?;
        Ok(model)
    }

    /// With the plan, or for a mix the smallest one.
    pub(super) fn check<'a, B: Backend>(
        &self,
        backend: &B,
        (source, model, guidance): (&'a Located, &'a Model, &'a Guidance),
        progress: &dyn Progress,
    ) -> Result<(Checked<'a>, (Plan, Layout))> {
        let planner = Planner {
            source,
            model,
            format: self.format,
            guidance,
            activations: (self.gate != Gate::Never).then(|| backend.activations()),
            metadata: self.metadata(model, progress)?,
        };
        let rules = planner.rules(&self.types)?;
        let ((plan, layout), budget) = planner.draft(&rules, self.types.size)?;
        self.part.map(|part| part.stages(model)).transpose()?;
        if let Some(imatrix) = guidance.imatrix()
            && let missing @ [first, ..] = &imatrix.check(model, &plan.choices)?[..]
        {
            progress.warn(&format!(
                "{} lacks {} tensor(s), {first} among them; they are rounded without data",
                imatrix.name,
                missing.len()
            ));
        }
        let gated = self.gate == Gate::Always || (self.gate == Gate::IfRounded && plan.rounds());
        let text = guidance.text().filter(|_| plan.method.is_some());
        let tokenizer =
            (!self.dry_run && (gated || text.is_some())).then(|| model.tokenizer()).transpose()?;
        let evaluate = |tokenizer| self.prepare_evaluation(model, tokenizer, progress);
        let evaluation = tokenizer.as_ref().filter(|_| gated).map(evaluate).transpose()?;
        let mut calibration = None;
        if let Some((text, tokenizer)) = text.zip(tokenizer) {
            let windows = text.given_windows(model, &tokenizer)?;
            if let Some((given, evaluation)) = text.given.as_ref().zip(evaluation.as_ref()) {
                ensure!(
                    !evaluation.overlaps(&windows),
                    "{} and {} overlap, so the gate would flatter the file; calibrate and evaluate on different texts",
                    given.name,
                    evaluation.text.name
                );
            }
            calibration = Some((tokenizer, windows));
        }
        // Parts are gated when they have been merged.
        let gate_tokens = evaluation.as_ref().map_or(self.gate_options.most_tokens(), Evaluation::tokens);
        let evaluation = evaluation.filter(|_| self.part.is_none());
        let work = Work {
            choices: &plan.choices,
            gate: (gated && self.part.is_none()).then_some(gate_tokens),
            calibration_tokens: text.map_or(0, |text| text.tokens(model)),
            mixes: budget.is_some(),
            ..Work::default()
        };
        let allotment = memory::allot(model, &work, self.max_memory, !self.dry_run)?;
        if !self.dry_run {
            let share = budget.unwrap_or(plan.bytes) / self.part.map_or(1, |part| part.count.into());
            let bytes = share + memory::scratch_bytes(model, &work);
            Workspace::check_space(&self.output, bytes + source.download_beside(&self.output))?;
        }
        Ok((Checked { planner, rules, allotment, evaluation, calibration, budget }, (plan, layout)))
    }

    fn prepare_evaluation(
        &self,
        model: &Model,
        tokenizer: &Tokenizer,
        progress: &dyn Progress,
    ) -> Result<Evaluation> {
        let evaluation = Evaluation::prepare(model, tokenizer, &self.gate_options)?;
        match model
            .container()
            .is_none()
            .then(|| gate::check_import(model, tokenizer, &evaluation.text.content))
        {
            Some(Err(error)) if self.splitter.is_some() => {
                progress.warn(&format!("with this --splitter, {error}"))
            }
            checked => checked.unwrap_or(Ok(()))?,
        }
        Ok(evaluation)
    }

    /// A dry run needs no tokenizer.
    fn metadata(&self, model: &Model, progress: &dyn Progress) -> Result<Metadata> {
        if self.dry_run && !model.has_tokenizer() {
            progress
                .warn("there is no tokenizer, so the size leaves it out; a real run needs --tokenizer SRC");
            return Ok(model.arch.file_metadata());
        }
        model.tokenizer_warnings()?.iter().take(3).for_each(|warning| progress.warn(warning));
        let mut metadata = model.metadata()?;
        if let Some(warning) = check_template(&metadata).unwrap_or_else(|error| Some(error.to_string())) {
            progress.warn(&format!("{}: {warning}", model.tokenizer_path.display()));
        }
        if model.container().is_none() {
            card::record(&mut metadata, &model.path, progress);
        }
        Ok(metadata)
    }

    pub(super) fn inputs<'a>(&'a self, model_files: &'a [PathBuf]) -> Vec<&'a Path> {
        let texts = [
            self.calibration.as_ref().and_then(|calibration| calibration.file.as_ref()),
            self.gate_options.text.as_ref(),
            self.types.saved_plan.as_ref(),
        ];
        texts.into_iter().flatten().chain([&self.source]).chain(model_files).map(PathBuf::as_path).collect()
    }

    fn check_output(&self, model_files: &[PathBuf]) -> Result<()> {
        let (inputs, rejected) = (self.inputs(model_files), rejected_path(&self.output));
        if let Some(path) = &self.save_plan {
            ensure!(
                *path != self.output,
                "{}: is named for both the model and the plan; choose another",
                path.display()
            );
            check_destination(path, &inputs, self.force || plan_file::was_saved_by(path, &self.output))?;
        }
        if self.format == Format::CompressedTensors {
            return check_folder_destination(&self.output).and(check_folder_destination(&rejected));
        }
        if self.format == Format::DenCompat {
            let companion = companion_path(&self.output);
            ensure!(
                self.save_plan.as_ref() != Some(&companion),
                "{}: is named for both the model's keys and the plan; choose another",
                companion.display()
            );
            check_destination(&companion, &inputs, self.force || self.dry_run || was_moving(&self.output))?;
            check_destination(&companion_path(&rejected), &inputs, true)?;
        }
        check_destination(&self.output, &inputs, self.force || self.dry_run)?;
        check_destination(&rejected, &inputs, true)
    }

    /// All that the output's bytes depend on. The gate's options are not among it.
    pub(super) fn fingerprint<B: Backend>(
        &self,
        backend: &B,
        Checked { planner, rules, .. }: &Checked,
    ) -> Digest {
        let Planner { source, model, guidance, .. } = planner;
        let mut digest = workspace::fingerprint(model.weight_files());
        digest.metadata(&planner.metadata);
        digest.debug((&source.name, &source.revision, guidance.describe(model), guidance.method()));
        digest.debug((self.format, self.types.size, self.part, self.split_size, rules.default));
        digest.debug((backend.name(), planner.activations.map(|kind| kind.to_string())));
        model.specs.iter().for_each(|spec| digest.debug((spec, rules.named(&spec.name))));
        digest
    }
}

pub fn model_files(model: &Model) -> Vec<PathBuf> {
    let companion = model.container().filter(|file| file.is_bare).map(|_| companion_path(&model.path));
    [model.weight_files(), std::slice::from_ref(&model.tokenizer_path), companion.as_slice()].concat()
}
