//! Checks a job's options, runs it, and gathers its outcome.

use std::fs;
use std::path::Path;
use std::time::Instant;

use denforge_convert::{
    Amount, Calibration, Claims, Conversion, Converted, Format, Gate, GateOptions, Judged, Method,
    NamedSource, Outputs, Size, Types, Verification,
};
use denforge_formats::{ContainerKind, Encoding, Result, ensure};
use denforge_kernels::{Activations, Backend};
use denforge_quantize::{Fp4Inputs, TypeRules};

use super::events::{Event, Listener};
use super::job::{Job, Kind, Quantizing, Rung, Writing};
use super::stopwatch::Stopwatch;
use super::{Comparison, Error, FileReport, Ladder, Neighbours, Outcome, PlanReport, WriteReport};
use crate::device::{Backends, Work, measured_on};
use crate::page::{Findings, Pages, Subject};

impl Job {
    /// Does the work, on threads of its own. A file that fails its checks is an [`Outcome`], not an error.
    pub fn run(&self) -> Result<Outcome, Error> {
        self.execute().map_err(|error| Error::new(&error))
    }

    pub(crate) fn execute(&self) -> Result<Outcome> {
        self.check_ranges()?;
        self.check_combination()?;
        let Some(folder) = self.ladder_folder().or(self.folder_with_report()) else {
            return self.claim_and_run();
        };
        match fs::create_dir(folder) {
            Ok(()) => {}
            Err(_) if folder.exists() => return self.claim_and_run(),
            Err(error) => return Err(denforge_formats::Error::writing(folder, &error)),
        }
        let outcome = self.claim_and_run();
        // It goes again only if nothing was written.
        let _ = fs::remove_dir(folder);
        outcome
    }

    fn ladder_folder(&self) -> Option<&Path> {
        let output = self.files[0].as_path();
        (!self.quantizing.more.is_empty() && ContainerKind::for_output(output).is_err()).then_some(output)
    }

    /// An export's folder, if its card is to lie in it.
    fn folder_with_report(&self) -> Option<&Path> {
        let output = self.files[0].as_path();
        let whole = |path: &Path| std::path::absolute(path).ok();
        let has_report = self.reports.iter().any(|report| report.parent().and_then(whole) == whole(output));
        (has_report && self.writing.format == Some(Format::CompressedTensors)).then_some(output)
    }

    fn claim_and_run(&self) -> Result<Outcome> {
        let mut claims = Claims::new(self.force);
        claims.read(&self.source)?;
        if self.kind == Kind::Verify {
            claims.read(&self.files)?;
        }
        // One name on the hub may list several files.
        let lists = self
            .files
            .iter()
            .filter(|file| self.kind == Kind::Verify && file.to_string_lossy().contains(','));
        let files = lists.count() + self.files.len() + self.quantizing.more.len();
        let pages = Pages::claim(&self.reports, files, self.command_line.clone(), &mut claims)?;
        let listener = Listener::new(&self.callback, &self.cancellation);
        let running = Running { job: self, pages, claims, listener: &listener };
        self.machine.run(&running, &listener)
    }

    /// The command's parser refuses these too.
    fn check_ranges(&self) -> Result<()> {
        let counts = [
            ("--calib-tokens", self.quantizing.calibration_tokens, 1..=1 << 22),
            (
                "--train-tokens, unless it is 0,",
                self.quantizing.trained_tokens.filter(|&count| count > 0),
                1024..=1 << 22,
            ),
            ("--ctx", self.gate.window, 3..=1 << 24),
            ("--context", self.quantizing.context, 1..=1 << 24),
            ("--windows", self.gate.windows, 1..=usize::MAX),
            ("--answer-tokens", self.gate.answer_tokens, 1..=1 << 24),
            ("--threads", self.machine.threads, 1..=1024),
        ];
        for (name, count, range) in counts {
            let (least, most) = range.clone().into_inner();
            ensure!(
                count.is_none_or(|count| range.contains(&count)),
                "{name} must be from {least} to {most}"
            );
        }
        let sizes =
            self.quantizing.size.map(Rung::Mix).into_iter().chain(self.quantizing.more.iter().copied());
        let bits = sizes
            .map(|rung| ("--bits", if let Rung::Mix(Size::Bits(bits)) = rung { Some(bits) } else { None }));
        for (name, number) in bits.chain([("--max-kld", self.gate.max_kld)]) {
            ensure!(number.is_none_or(|number| (0.0..1e30).contains(&number)), "{name} must be zero or more");
        }
        ensure!(
            self.quantizing.fp4_share.is_none_or(|share| (0.0..=1.0).contains(&share)),
            "--fp4-share must be from 0 to 1"
        );
        ensure!(self.writing.split_size != Some(0), "--split-size must be more than zero");
        let activations = self.machine.activations;
        ensure!(
            activations.is_none_or(|kind| Activations::ALL.contains(&kind)),
            "no model runs with these activations"
        );
        Ok(())
    }

    fn has_gate_options(&self) -> bool {
        self.gate != GateOptions::default() || !self.reports.is_empty()
    }

    fn check_combination(&self) -> Result<()> {
        let Self { quantizing, writing, .. } = self;
        ensure!(
            self.kind == Kind::Quantize || *quantizing == Quantizing::default(),
            "--method, --calib, --calib-tokens, --train-tokens, --time, --fp4-share, --context, --save-imatrix and a size are options of quantize; leave them out"
        );
        if self.kind == Kind::Verify {
            ensure!(*writing == Writing::default(), "verify writes no model; leave out the options for that");
            ensure!(
                self.source.is_some()
                    || !(self.has_gate_options()
                        || self.base.is_some()
                        || self.tokenizer.is_some()
                        || self.pre_tokenizer.is_some()),
                "--text, --ctx, --windows, --max-kld, --answers, --prompts, --save-reference, --report, --base, \
                 --tokenizer and --splitter need a source to measure against; add --reference SRC"
            );
            return Ok(());
        }
        ensure!(self.files.len() == 1, "only verify takes several files; leave out the others");
        ensure!(
            quantizing.method != Some(Method::Fast)
                || (quantizing.calibration.is_none() && quantizing.calibration_tokens.is_none()),
            "--method fast uses no calibration; leave out --calib and --calib-tokens, or use --method best"
        );
        self.check_time()?;
        ensure!(
            quantizing.trained_tokens.is_none_or(|count| count == 0)
                || (quantizing.method != Some(Method::Fast) && writing.part.is_none()),
            "--train-tokens needs a whole calibrated model; leave it out, or else --method fast and --part"
        );
        ensure!(
            !(self.gate.has_answers() || self.gate.save_reference.is_some())
                || !(writing.no_verify || writing.part.is_some()),
            "--answers, --prompts and --save-reference are part of verification; leave out --no-verify, and with parts \
             give them to `denforge merge`"
        );
        ensure!(
            self.reports.is_empty() || !(writing.no_verify || writing.dry_run),
            "--report shows the measured KLD; leave out --no-verify and --dry-run"
        );
        ensure!(
            writing.part.is_none() || (writing.split_size.is_none() && self.reports.is_empty()),
            "a part has no shards and no report; give --split-size and --report to `denforge merge`"
        );
        Ok(())
    }

    fn check_time(&self) -> Result<()> {
        let Self { quantizing, writing, .. } = self;
        if quantizing.time.is_none() {
            return Ok(());
        }
        ensure!(
            quantizing.method != Some(Method::Fast),
            "--method fast uses no calibration, so --time has nothing to choose; leave out one of them"
        );
        ensure!(
            quantizing.calibration_tokens.is_none() && quantizing.trained_tokens.is_none(),
            "--time chooses the number of tokens; leave out --time or --calib-tokens and --train-tokens"
        );
        ensure!(
            writing.part.is_none(),
            "--time chooses by each machine's speed, but parts must agree; give every part the same --calib-tokens, \
             whose time --dry-run shows"
        );
        Ok(())
    }

    fn gate_options(&self) -> GateOptions {
        GateOptions { detailed: !self.reports.is_empty(), ..self.gate.clone() }
    }

    fn chosen_format(&self, output: &Path) -> Result<Format> {
        let by_name = ContainerKind::for_output(output);
        ensure!(
            self.writing.format != Some(Format::DenCompat) || matches!(by_name, Ok(ContainerKind::Den)),
            "{}: --den-compat writes a .den; end the name in .den",
            output.display()
        );
        let by_name = if self.ladder_folder().is_some() { Ok(ContainerKind::Gguf) } else { by_name };
        self.writing.format.map_or_else(|| by_name.map(Format::from), Ok)
    }

    /// Those of each file. Beside a size, a type is the coarsest that every mix may use.
    fn types(&self) -> Result<Vec<Types>> {
        let Self { quantizing, writing, .. } = self;
        let overrides: Vec<_> =
            writing.tensor_types.iter().map(|(pattern, kind)| (pattern.as_str(), kind.0)).collect();
        let types = |default: Option<Encoding>, size: Option<Size>| {
            let mut rules = TypeRules::new(default, &overrides)?;
            rules.fp4_inputs = match (self.machine.activations, quantizing.fp4_share) {
                (Some(Activations::Fp4Experts), _) => Fp4Inputs::Experts,
                (Some(Activations::Fp4), _) | (_, Some(_)) => Fp4Inputs::All,
                _ => Fp4Inputs::None,
            };
            Ok(Types { rules, saved_plan: writing.plan.clone(), size, fp4_share: quantizing.fp4_share })
        };
        let given = writing.matrix_type.map(|kind| kind.0);
        let default = (self.kind == Kind::Quantize && quantizing.size.is_none()).then_some(Encoding::NVFP4);
        let more = quantizing.more.iter().map(|&rung| match rung {
            Rung::Mix(size) => types(given.filter(|_| quantizing.size.is_some()), Some(size)),
            Rung::Pure(kind) => types(Some(kind.0), None),
        });
        [types(given.or(default), quantizing.size)].into_iter().chain(more).collect()
    }

    fn conversion(&self, claims: Claims) -> Result<Conversion> {
        let Self { quantizing, writing, .. } = self;
        let quantizes = self.kind == Kind::Quantize;
        let amount = match (quantizing.calibration_tokens, quantizing.time) {
            (Some(tokens), _) => Amount::Tokens(tokens),
            (None, Some(time)) => Amount::Time(time),
            (None, None) => Amount::Usual,
        };
        let calibration = Calibration {
            file: quantizing.calibration.clone(),
            amount,
            trained_tokens: quantizing.trained_tokens,
        };
        Ok(Conversion {
            source: self.source.clone().unwrap_or_default(),
            base: self.base.clone(),
            tokenizer: self.tokenizer.clone(),
            splitter: self.pre_tokenizer.clone(),
            output: self.files[0].clone(),
            format: self.chosen_format(&self.files[0])?,
            types: self.types()?,
            mmproj: writing.mmproj,
            save_plan: writing.save_plan.clone(),
            save_imatrix: quantizing.save_imatrix.clone(),
            context: quantizing.context,
            calibration: (quantizes && quantizing.method != Some(Method::Fast)).then_some(calibration),
            gate: match writing.no_verify {
                true => Gate::Never,
                false if quantizes || self.has_gate_options() => Gate::Always,
                false => Gate::IfRounded,
            },
            gate_options: self.gate_options(),
            part: writing.part,
            split_size: writing.split_size,
            max_memory: self.max_memory,
            dry_run: writing.dry_run,
            claims,
        })
    }
}

struct Running<'a> {
    job: &'a Job,
    pages: Pages,
    claims: Claims,
    listener: &'a Listener<'a>,
}

impl Work for Running<'_> {
    type Output = Outcome;

    fn run<B: Backend>(&self, backends: &Backends<B>) -> Result<Outcome> {
        if self.job.kind == Kind::Verify { self.verify(&backends.exact) } else { self.write(&backends.exact) }
    }
}

impl Running<'_> {
    fn write_page(&self, backend: &impl Backend, subjects: &[Subject]) -> Result<()> {
        // Files that differ in it each have a row for their own.
        let shares = subjects.iter().map(|subject| subject.judged.verdict.fp4_share);
        let findings = Findings {
            measured_on: &measured_on(backend, shares.fold(0.0, f64::max)),
            subjects,
            warnings: &self.listener.warnings(),
        };
        self.pages.write(&findings, self.listener)
    }

    fn write(&self, backend: &impl Backend) -> Result<Outcome> {
        let started = Instant::now();
        let stopwatch = Stopwatch::start(backend, self.listener);
        let conversion = self.job.conversion(self.claims.clone())?;
        let report_of = |output: &Path, plan: &_| {
            PlanReport::new(&conversion, output, plan, started, self.listener.warnings())
        };
        let announce = |output: &Path, plan: &_| self.listener.tell(Event::Planned(&report_of(output, plan)));
        let Outputs { models: mut all, mmproj } = conversion.run(backend, &stopwatch, &announce)?;
        let mut subjects = Vec::new();
        for Converted { written, coverage, plan, .. } in &all {
            subjects.extend(written.iter().map(|judged| Subject {
                judged,
                coverage,
                fp4_curve: &plan.fp4_curve,
            }));
        }
        if !subjects.is_empty() {
            let beside = mmproj.iter().map(Subject::of);
            self.write_page(backend, &subjects.iter().copied().chain(beside).collect::<Vec<_>>())?;
        }
        let warnings = self.listener.warnings();
        let costs = stopwatch.costs();
        let seconds = started.elapsed().as_secs_f64();
        if conversion.is_ladder() {
            let report = |judged: &Judged| {
                FileReport::new(backend, judged, judged.verdict.warnings.clone())
                    .with_mmproj(backend, mmproj.as_ref())
            };
            let files: Vec<FileReport> = subjects.iter().map(|subject| report(subject.judged)).collect();
            let planned = all.iter().filter(|converted| converted.written.is_none());
            let plans = planned.map(|converted| report_of(&converted.output, &converted.plan)).collect();
            let passed = files.iter().all(|file| file.passed);
            let neighbours =
                Neighbours::among(&Vec::from_iter(subjects.iter().map(|subject| subject.judged)));
            return Ok(Outcome::Ladder(Ladder {
                passed,
                files,
                neighbours,
                plans,
                warnings,
                seconds,
                costs,
            }));
        }
        let Converted { output, plan, written, coverage } = all.remove(0);
        let Some(judged) = written else { return Ok(Outcome::Planned(report_of(&output, &plan))) };
        let file = FileReport::new(backend, &judged, warnings).with_mmproj(backend, mmproj.as_ref());
        Ok(Outcome::Written(WriteReport {
            file: FileReport { costs: Some(costs), ..file },
            method: plan.method,
            shards: plan.shards,
            memory: plan.footprint,
            expert_coverage: coverage,
            seconds,
        }))
    }

    fn verify(&self, backend: &impl Backend) -> Result<Outcome> {
        let job = self.job;
        let verification = Verification {
            files: job.files.clone(),
            reference: job.source.clone(),
            base: job.base.clone(),
            tokenizer: job.tokenizer.clone(),
            splitter: job.pre_tokenizer.clone(),
            gate_options: job.gate_options(),
            max_memory: job.max_memory,
            claims: self.claims.clone(),
        };
        let stopwatch = Stopwatch::start(backend, self.listener);
        let all = verification.run(backend, &stopwatch)?;
        self.write_page(backend, &Vec::from_iter(all.iter().map(Subject::of)))?;
        let warnings = self.listener.warnings();
        let costs = stopwatch.costs();
        let report_with = |judged: &Judged, warnings| FileReport {
            source: NamedSource::of(&judged.path).filter(|_| job.source.is_none()),
            ..FileReport::new(backend, judged, warnings)
        };
        if let [only] = &all[..] {
            let file = report_with(only, warnings);
            return Ok(Outcome::Verified(FileReport { costs: Some(costs), ..file }));
        }
        let report = |judged: &Judged| report_with(judged, judged.verdict.warnings.clone());
        let files: Vec<FileReport> = all.iter().map(report).collect();
        let passed = files.iter().all(|file| file.passed);
        let neighbours = Neighbours::among(&Vec::from_iter(&all));
        Ok(Outcome::Compared(Comparison { passed, files, neighbours, warnings, costs }))
    }
}
