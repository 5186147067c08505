//! All that can be refused from headers and small files, before any long work.

use std::cell::Cell;
use std::path::PathBuf;

use denforge_formats::{Metadata, Result, ensure};
use denforge_kernels::InputRules;
use denforge_quantize::{CalibrationText, Change, Choice, is_trainable};
use denforge_runtime::gate::Pack;
use denforge_runtime::tokenizer::{check_template, keys};
use denforge_runtime::{Model, Progress, Silent};

use super::checked::Checked;
use super::rung::Rung;
use super::texts::Texts;
use super::{Conversion, Gate};
use crate::disk::Claims;
use crate::jobs::Evaluation;
use crate::jobs::mmproj::MmprojFile;
use crate::memory::{self, PlannedFile, Work};
use crate::output::Format;
use crate::plan::{CalibrationData, Planner, Serving, Size, compat};
use crate::source::{Located, card, files_of};
use crate::work::WorkFolder;

impl Conversion {
    pub(super) fn check_options(&self) -> Result<()> {
        if self.split_size.is_some() {
            self.format.check_can_split()?;
        }
        ensure!(
            self.part.is_none() || matches!(self.format, Format::Gguf | Format::Den),
            "--part writes a GGUF or a .den; leave out --den-compat and --format compressed-tensors"
        );
        ensure!(
            !self.is_ladder() || matches!(self.format, Format::Gguf | Format::Den),
            "several sizes or types make GGUF or .den files; leave out --den-compat and --format compressed-tensors"
        );
        ensure!(
            !self.is_ladder() || (self.part.is_none() && self.save_plan.is_none()),
            "--part and --save-plan are for one file; give one size or type"
        );
        ensure!(
            !self.mmproj.is_demanded() || (self.format == Format::Gguf && self.part.is_none()),
            "an mmproj file goes beside a whole GGUF; leave out --mmproj, or with parts give it to `denforge merge`"
        );
        // A local source is opened at once, and may be among the shards that stand under the output's name.
        if self.source.exists() || self.is_ladder() {
            Ok(())
        } else {
            self.destinations(&self.claims(&[])?, &[&self.output]).map(drop)
        }
    }

    pub(super) fn open(&self, source: &Located, progress: &dyn Progress) -> Result<Model> {
        let model = source.open_with(self.tokenizer.as_deref(), progress)?;
        let model = model.with_splitter(self.splitter.as_deref())?;
        if self.format == Format::DenCompat { compat::admit(model) } else { Ok(model) }
    }

    fn planner<'a>(
        &self,
        source: &'a Located,
        model: &'a Model,
        data: &'a CalibrationData,
        rules: InputRules,
        progress: &dyn Progress,
    ) -> Result<Planner<'a>> {
        let mmproj = self.mmproj_file(source, model, &Claims::new(true), &Silent)?;
        let mmproj_bytes = mmproj.as_ref().map_or(Ok(0), MmprojFile::bytes)?;
        Ok(Planner {
            serving: Serving { context: self.context, mmproj_bytes },
            source,
            model,
            format: self.format,
            calibration: data,
            activations: (self.gate != Gate::Never).then_some(rules.activations),
            metadata: self.metadata(source, model, progress)?,
            part: self.part,
            split_size: self.split_size,
        })
    }

    fn mmproj_file<'a>(
        &self,
        source: &Located,
        model: &'a Model,
        claims: &Claims,
        progress: &dyn Progress,
    ) -> Result<Option<MmprojFile<'a>>> {
        if self.format != Format::Gguf || self.part.is_some() {
            return Ok(None);
        }
        let file = MmprojFile::plan(self.mmproj, model, &self.start_of_names(source), claims, progress)?;
        Ok(file.map(|file| file.in_upload_folder(self.ladder_folder())))
    }

    fn warn_of_context(&self, model: &Model, progress: &dyn Progress) {
        const LONG_WINDOW: usize = 4096;
        let trained = model.arch.dimensions().context;
        if self.context.is_some_and(|context| context > trained) {
            progress.warn(&format!("--context is over the {trained} tokens that the model was trained for"));
        }
        let is_long =
            self.context.is_some() || self.gate_options.window.is_some_and(|window| window >= LONG_WINDOW);
        if is_long && self.types.iter().any(|types| matches!(types.size, Some(Size::Bytes(_)))) {
            progress.warn(
                "--target-size is the size of the file, which needs more memory than that to run; --fit with \
                 --context leaves room for the cache",
            );
        }
    }

    /// The output whose work folder keeps what the job's files share.
    pub(super) fn first_output(
        &self,
        source: &Located,
        model: &Model,
        data: &CalibrationData,
        rules: InputRules,
    ) -> Result<PathBuf> {
        if !self.is_ladder() {
            return Ok(self.output.clone());
        }
        Ok(self.rung(&self.planner(source, model, data, rules, &Silent)?, &self.types[0])?.path)
    }

    pub(super) fn check<'a>(
        &self,
        source: &'a Located,
        model: &'a Model,
        data: &'a CalibrationData,
        rules: InputRules,
        texts: Texts,
        progress: &dyn Progress,
    ) -> Result<(Checked<'a>, Vec<Rung>)> {
        let activations = rules.activations;
        let planner = self.planner(source, model, data, rules, progress)?;
        if let Some(window) = planner.shortened_context() {
            progress.warn(&format!(
                "llama.cpp ignores this model's sliding window, so the file claims a context of {window} tokens, \
                 within which it is exact; a .den keeps the window"
            ));
        }
        self.warn_of_context(model, progress);
        let rungs = self.types.iter().map(|types| self.rung(&planner, types));
        let rungs = rungs.collect::<Result<Vec<_>>>()?;
        let claims = self.claims(&files_of(model))?;
        let destinations =
            self.destinations(&claims, &rungs.iter().map(|rung| &rung.path).collect::<Vec<_>>())?;
        let mmproj = self.mmproj_file(source, model, &claims, progress)?;
        let has_fp4 = rungs.iter().any(|rung| rung.draft.choices.iter().any(|choice| choice.fp4_inputs));
        ensure!(
            !has_fp4 || !self.is_ladder(),
            "FP4 activations are for one file, into whose tensors scales are folded; give one size or type"
        );
        ensure!(
            !has_fp4 || rules.follows_marks || activations.has_fp4(),
            "--activations {activations} would not measure the FP4 activations that the file is to have; leave it out"
        );
        self.check_fp4_share(model, &rungs[0].draft)?;
        // It needs all that the others do.
        let draft = &rungs.iter().find(|rung| rung.draft.method.is_some()).unwrap_or(&rungs[0]).draft;
        let mixes = rungs.iter().any(|rung| rung.budget.is_some());
        self.part.map(|part| part.stages(model)).transpose()?;
        if let Some(imatrix) = data.imatrix()
            && let missing @ [first, ..] = &imatrix.check(model, &draft.choices)?[..]
        {
            progress.warn(&format!(
                "{} lacks {} tensor(s), {first} among them; they are rounded without data",
                imatrix.name,
                missing.len()
            ));
        }
        let rounds = draft.choices.iter().any(Choice::rounds);
        let gated = self.gate == Gate::Always || (self.gate == Gate::IfRounded && (rounds || has_fp4));
        let text = data.text().filter(|_| draft.method.is_some());
        ensure!(
            self.save_imatrix.is_none() || (text.is_some() && self.part.is_none()),
            "--save-imatrix needs a whole job that calibrates on text; use --method best with a type of under eight \
             bits, and leave out --part and any importance matrix"
        );
        let texts = self.read_texts(model, texts, gated, text.is_some(), progress)?;
        texts.check_given(model, text)?;
        // Parts are gated when they have been merged.
        let gate_tokens = (gated && self.part.is_none()).then(|| self.gate_tokens(&texts));
        let most_gate_tokens =
            texts.evaluation.as_ref().map_or(self.gate_options.most_tokens(), Evaluation::tokens);
        let files = rungs
            .iter()
            .map(|rung| PlannedFile { choices: &rung.draft.choices, is_mix: rung.budget.is_some() });
        let trained_bytes = self.trained_bytes(model, text, &rungs)?;
        let measured = [mixes.then_some(Change::Restored), self.fp4_share().map(|_| Change::Fp4Inputs)];
        let work = Work {
            files: files.collect(),
            gate: gate_tokens.map(|_| most_gate_tokens),
            answers: texts.evaluation.as_ref().map(Evaluation::answer_lengths).unwrap_or_default(),
            calibration_tokens: text.map_or(0, |text| text.effort.tokens),
            trained_tokens: text.filter(|_| trained_bytes > 0).map_or(0, |text| text.effort.trained_tokens),
            trained_bytes,
            measured: measured.into_iter().flatten().collect(),
            tower_bytes: mmproj.as_ref().map_or(0, MmprojFile::held_bytes),
            ..Work::default()
        };
        let allotment = memory::allot(model, &work, self.max_memory, !self.dry_run)?;
        if !self.dry_run {
            let bytes: u64 = rungs.iter().map(|rung| rung.budget.unwrap_or(rung.draft.bytes)).sum();
            let share = bytes / self.part.map_or(1, |part| part.count.into());
            let bytes = share
                + allotment.scratch_bytes
                + source.download_beside(&WorkFolder::path_for(&rungs[0].path));
            let bytes = bytes + mmproj.as_ref().map_or(Ok(0), MmprojFile::bytes)?;
            let begun: u64 = rungs[1..].iter().map(|rung| WorkFolder::bytes_for(&rung.path)).sum();
            WorkFolder::check_space(&rungs[0].path, bytes.saturating_sub(begun))?;
        }
        let prepares_fp4 = has_fp4 && (text.is_some() || self.fp4_share().is_some());
        let pack = self.pack_of_ladder(source, &claims)?;
        let is_sound = Cell::new(false);
        Ok((
            Checked {
                planner,
                destinations,
                allotment,
                texts,
                text,
                gate_tokens,
                mixes,
                trains: trained_bytes > 0,
                narrows_fp4: self.fp4_share().is_some(),
                prepares_fp4,
                is_sound,
                mmproj,
                pack,
            },
            rungs,
        ))
    }

    /// The size of the files whose scales may be trained. A mix's types are not yet chosen.
    fn trained_bytes(&self, model: &Model, text: Option<&CalibrationText>, rungs: &[Rung]) -> Result<u64> {
        let has_one_stream = model.arch.has_one_stream();
        let may_train = |rung: &&Rung| {
            (rung.budget.is_some() && has_one_stream) || is_trainable(model, &rung.draft.choices)
        };
        let bytes = rungs.iter().filter(may_train).map(|rung| rung.budget.unwrap_or(rung.draft.bytes)).sum();
        if self.asked_training().is_some_and(|tokens| tokens > 0) {
            let path = model.path.display();
            ensure!(
                has_one_stream,
                "{path}: has a residual of several streams, which denforge cannot train; leave out --train-tokens"
            );
            ensure!(
                bytes > 0,
                "--train-tokens trains the F16 scales of the K, IQ, Q4_0 and Q5_0 types, and this file has too few; \
                 leave it out, or give a mix such as --type Q4_K_M"
            );
        }
        Ok(if text.is_some_and(|text| text.effort.trained_tokens > 0) { bytes } else { 0 })
    }

    /// One that an earlier ladder left under the same name stays, unless the job is forced.
    fn pack_of_ladder(&self, source: &Located, claims: &Claims) -> Result<Option<PathBuf>> {
        let mut path = self.start_of_names(source).into_os_string();
        path.push(format!(".{}", Pack::ENDING));
        let path = PathBuf::from(path);
        if !self.is_ladder()
            || self.gate_options.save_reference.is_some()
            || (path.exists() && !claims.is_forced())
        {
            return Ok(None);
        }
        claims.clone().write(&path).map(|()| Some(path))
    }

    /// A dry run needs no tokenizer.
    fn metadata(&self, source: &Located, model: &Model, progress: &dyn Progress) -> Result<Metadata> {
        if self.dry_run && !model.has_tokenizer() {
            progress
                .warn("there is no tokenizer, so the size leaves it out; a real run needs --tokenizer SRC");
            return Ok(model.arch.file_metadata());
        }
        model.tokenizer_warnings()?.iter().for_each(|warning| progress.warn(warning));
        let mut metadata = model.metadata()?;
        let tokenizer = model.tokenizer_folders.templates().display();
        if metadata.value(keys::CHAT_TEMPLATE).is_none() {
            progress.warn(&format!(
                "{tokenizer}: has no chat template, so llama.cpp will chat in ChatML; if the model is made for \
                 chat, add one with `denforge edit --chat-template`"
            ));
        }
        if let Some(warning) = check_template(&metadata).unwrap_or_else(|error| Some(error.to_string())) {
            progress.warn(&format!("{tokenizer}: {warning}"));
        }
        if model.container().is_none() {
            card::record(&mut metadata, source, progress);
        }
        Ok(metadata)
    }
}
