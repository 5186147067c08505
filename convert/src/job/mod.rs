//! One conversion, from the first check to the rename.

mod checks;
mod writing;

use std::path::PathBuf;

use denforge_formats::{ContainerKind, Result, Writer, ensure};
use denforge_kernels::Backend;
use denforge_quantize::Coverage;
use denforge_runtime::gate::{self, Verdict};
use denforge_runtime::{Progress, Silent};

use crate::guidance::Guidance;
use crate::target::Layout;
use crate::workspace::Workspace;
use crate::{Calibration, Format, GateOptions, Located, Part, Plan, Types, plan_file};
use checks::Checked;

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
    pub force: bool,
}

pub struct Outcome {
    pub plan: Plan,
    /// The verdict and where the file was put, unless this was a dry run.
    pub written: Option<(Verdict, PathBuf)>,
    /// One for each calibrated stack of experts.
    pub coverage: Vec<Coverage>,
}

fn check_can_split(format: Format) -> Result<()> {
    ensure!(
        format == Format::Container(ContainerKind::Gguf),
        "--split-size cuts a GGUF; leave it out, or write a .gguf"
    );
    Ok(())
}

pub(crate) fn split(writer: Writer, size: Option<u64>) -> Result<Writer> {
    let Some(bytes) = size else { return Ok(writer) };
    check_can_split(Format::Container(writer.contents().0))?;
    writer.split(bytes)
}

impl Job {
    /// `announce` sees the plan before anything is written.
    pub fn run<B: Backend>(
        &self,
        backend: &B,
        progress: &dyn Progress,
        announce: impl FnOnce(&Plan),
    ) -> Result<Outcome> {
        self.check_options()?;
        let guidance = Guidance::read(self.calibration.as_ref())?;
        // Sensitivity is measured on the weights themselves.
        let needs_weights = !self.dry_run || self.types.size.is_some();
        let mut source = Located::find_headers(&self.source, needs_weights, progress)?;
        if needs_weights && source.lacks_weights() {
            // A job that would be refused should not wait for its weights to download.
            let check = |model| self.check(backend, (&source, &model, &guidance), &Silent).map(drop);
            self.open(&source, &Silent).and_then(check).map_err(|error| source.explain(error))?;
            source = Located::find(&self.source, progress)?;
        }
        let model = self.open(&source, progress).map_err(|error| source.explain(error))?;
        let (checked, draft) = self
            .check(backend, (&source, &model, &guidance), progress)
            .map_err(|error| source.explain(error))?;
        if self.dry_run {
            let (plan, _) = self.settle(backend, (&checked, draft), None, progress)?;
            announce(&plan);
            return Ok(Outcome { plan, written: None, coverage: Vec::new() });
        }
        Workspace::run(&self.output, self.fingerprint(backend, &checked), progress, |workspace| {
            let (mut plan, layout) = self.settle(backend, (&checked, draft), Some(workspace), progress)?;
            layout.check_shards(&self.output, &self.inputs(&checks::model_files(&model)), self.force)?;
            announce(&plan);
            let mut target = layout.begin(workspace, &self.output)?;
            let coverage =
                writing::write(backend, (&checked, &mut plan), (workspace, &mut target), progress)?;
            let written = target.finish()?;

            let held_tokens = checked.allotment.held_tokens;
            let trial = checked.evaluation.as_ref().map(|evaluation| evaluation.trial(&model, held_tokens));
            let verdict = gate::verify(backend, &[written.path()], trial.as_ref(), progress)?.remove(0);
            let path = written.keep(verdict.passed())?;
            Ok(Outcome { plan, written: Some((verdict, path)), coverage })
        })
    }

    /// The final plan: mixed to its size, saved, and cut to a part or into shards.
    fn settle<B: Backend>(
        &self,
        backend: &B,
        (Checked { planner, rules, allotment, budget, .. }, draft): (&Checked, (Plan, Layout)),
        workspace: Option<&Workspace>,
        progress: &dyn Progress,
    ) -> Result<(Plan, Layout)> {
        let (mut plan, mut layout) = match *budget {
            Some(bytes) => planner.mix(backend, (rules, draft, bytes), workspace, progress)?,
            None => draft,
        };
        if let Some(path) = &self.save_plan {
            plan_file::save(path, planner.model, &plan.choices, workspace)?;
        }
        if let Layout::Container(mut writer) = layout {
            if let Some(part) = self.part {
                writer = part.narrow(planner, &mut plan, &writer)?;
            }
            writer = split(writer, self.split_size)?;
            plan.shards = writer.file_bytes().len();
            layout = Layout::Container(writer);
        }
        (plan.bytes, plan.peak_memory) = (layout.bytes(), allotment.peak);
        Ok((plan, layout))
    }
}
