//! Joins the parts that several machines made, and gates the whole.

use std::path::{Path, PathBuf};

use denforge_formats::{
    Container, ContainerKind, Context, Result, Source, Tensor, Writer, bail, ensure, invalid,
};
use denforge_kernels::Backend;
use denforge_runtime::gate;
use denforge_runtime::transform::ChannelSteps;
use denforge_runtime::{Model, Progress, part_of};

use super::mmproj::{Mmproj, MmprojFile};
use super::verification::following_own_marks;
use super::{Evaluation, GateOptions, Judged};
use crate::disk::Claims;
use crate::memory::{self, Work};
use crate::output::{Destination, Format, Rewrite};
use crate::plan::part::{ACTIVATIONS_KEY, BASE_KEY, JOB_KEY, ORDER_KEY, PREFIX, SOURCE_KEY};
use crate::source::{Located, files_of};
use crate::work::Dependencies;

pub struct Merge {
    pub parts: Vec<PathBuf>,
    pub output: PathBuf,
    /// `None` takes the source that the parts name.
    pub reference: Option<PathBuf>,
    /// `None` checks only the structure.
    pub gate: Option<GateOptions>,
    /// It is made from the reference.
    pub mmproj: Mmproj,
    pub split_size: Option<u64>,
    pub max_memory: Option<u64>,
    /// With the outputs of the caller's own, such as a report.
    pub claims: Claims,
}

struct Opened<'a> {
    path: &'a Path,
    file: Container,
    index: u32,
    /// The number of parts, and the job's hash.
    job: (u32, String),
}

/// All the parts of one job, in order.
struct Parts<'a>(Vec<Opened<'a>>);

impl<'a> Parts<'a> {
    fn open(paths: &'a [PathBuf]) -> Result<Self> {
        let open = |path: &'a PathBuf| {
            let file = Container::open(path)?;
            let name = path.display();
            let Some((index, count)) = part_of(&file).filter(|&(index, count)| (1..=count).contains(&index))
            else {
                bail!("{name}: is not a part; name only files that were made with --part");
            };
            let hash = file.metadata.require::<&str>(JOB_KEY).within(name)?.to_owned();
            Ok(Opened { path, file, index, job: (count, hash) })
        };
        let mut parts: Vec<Opened> = paths.iter().map(open).collect::<Result<_>>()?;
        parts.sort_by_key(|part| part.index);
        let peers = |part: &&Opened| parts.iter().filter(|other| other.job == part.job).count();
        let usual = parts.iter().rev().max_by_key(peers).ok_or_else(|| invalid!("name the parts to join"))?;
        if let Some(foreign) = parts.iter().find(|part| part.job != usual.job) {
            bail!(
                "{}: is part {} of {} of another job than {}; make it again from the same source with the same options",
                foreign.path.display(),
                foreign.index,
                foreign.job.0,
                usual.path.display()
            );
        }
        if let Some([first, second]) = parts.windows(2).find(|pair| pair[0].index == pair[1].index) {
            bail!(
                "{} and {} are both part {}; name each part once",
                first.path.display(),
                second.path.display(),
                first.index
            );
        }
        let count = usual.job.0;
        let missing = (1..=count).filter(|&index| parts.iter().all(|part| part.index != index)).take(16);
        let missing: Vec<String> = missing.map(|index| format!("part {index} of {count}")).collect();
        ensure!(missing.is_empty(), "missing: {}; make it with --part and name it too", missing.join(", "));
        Ok(Self(parts))
    }

    /// The merged file gets new checksums, which must not hide damage.
    fn check(&self, progress: &dyn Progress) -> Result<()> {
        progress.begin("checking the parts", 0);
        self.0.iter().try_for_each(|Opened { path, file, .. }| match file.check().first() {
            Some(fault) => bail!("{}: {fault}; make this part again", path.display()),
            None => Ok(()),
        })
    }
}

impl Source for Parts<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let found = self.0.iter().find_map(|part| part.file.tensors.get(name));
        found.cloned().ok_or_else(|| invalid!("no part holds {name}; make the parts again"))
    }
}

impl Merge {
    /// Gives the model, and then any `mmproj` file.
    pub fn run<B: Backend>(&self, backend: &B, progress: &dyn Progress) -> Result<(Judged, Option<Judged>)> {
        let kind = ContainerKind::for_output(&self.output)?;
        let parts = Parts::open(&self.parts)?;
        let Opened { path, file: first, .. } = &parts.0[0];
        ensure!(
            kind == first.kind,
            "{}: the parts are {}; end its name in .{1}",
            self.output.display(),
            first.kind
        );
        let order: Vec<&str> = first.metadata.require(ORDER_KEY).within(path.display())?;
        let tensors =
            order.iter().map(|name| Ok(parts.tensor(name)?.info(name))).collect::<Result<Vec<_>>>()?;
        let mut metadata = first.metadata.clone();
        metadata.remove_prefixed(PREFIX);
        let mut scales = ChannelSteps::default();
        parts.0.iter().for_each(|part| scales.extend(ChannelSteps::read(&part.file.metadata)));
        scales.write(&mut metadata);
        if self.split_size.is_some() {
            Format::from(kind).check_can_split()?;
        }
        let writer = Writer::new(kind, metadata, tensors)?.split(self.split_size.unwrap_or(u64::MAX))?;

        let judge = |options| -> Result<_> {
            let reference = self.reference(backend, path, first, progress)?;
            let evaluation = Evaluation::prepare(&reference, &reference.tokenizer()?, options)?;
            let work = Work {
                gate: Some(evaluation.tokens()),
                answers: evaluation.answer_lengths(),
                ..Work::default()
            };
            memory::allot(&reference, &work, self.max_memory, true)?;
            Ok((reference, evaluation))
        };
        let judge = self.gate.as_ref().map(judge).transpose()?;
        let part_files: Vec<PathBuf> = parts.0.iter().flat_map(|part| part.file.files.clone()).collect();
        let mut claims = self.claims.clone();
        claims.read(&part_files)?;
        claims.read(judge.iter().flat_map(|(reference, _)| files_of(reference)))?;
        self.gate.iter().try_for_each(|gate| gate.claim(&mut claims))?;
        let destination = Destination::claim(&self.output, kind.into(), claims, false)?;
        let mut mmproj = None;
        if let Some((reference, _)) = judge.as_ref().filter(|_| kind == ContainerKind::Gguf) {
            mmproj = MmprojFile::plan(
                self.mmproj,
                reference,
                &self.output.with_extension(""),
                &self.claims,
                progress,
            )?;
        }
        mmproj.as_ref().map(MmprojFile::check).transpose()?;
        parts.check(progress)?;

        let dependencies = Dependencies::new("merge").with_status_of(&part_files);
        Rewrite { writer, source: &parts, dependencies, destination: &destination }.run(progress, |written| {
            let files = [written.path()];
            let backend = &following_own_marks(backend);
            let mut verdicts = match &judge {
                Some((reference, evaluation)) => {
                    reference.check_values()?;
                    evaluation.judge(
                        backend,
                        &evaluation.hearing(reference, &files, self.max_memory)?,
                        progress,
                    )?
                }
                None => gate::verify(backend, &files, None, progress)?,
            };
            let verdict = verdicts.remove(0);
            let mmproj = mmproj.filter(|_| verdict.passed()).map(|file| file.write(progress)).transpose()?;
            let path = written.keep(verdict.passed(), progress)?;
            Ok((Judged { path, verdict }, mmproj))
        })
    }

    fn reference<B: Backend>(
        &self,
        backend: &B,
        path: &Path,
        part: &Container,
        progress: &dyn Progress,
    ) -> Result<Model> {
        // A file tells llama.cpp which tensors were gated with 4-bit activations.
        if let Some(kind) = part.metadata.get::<&str>(ACTIVATIONS_KEY)?.filter(|kind| kind.starts_with("fp4"))
        {
            ensure!(
                backend.activations().to_string() == kind,
                "{}: was made for --activations {kind}; add that",
                path.display()
            );
        }
        let base = part.metadata.get::<&str>(BASE_KEY)?.map(Path::new);
        let model = match &self.reference {
            Some(source) => Located::find(source, progress)?.open()?,
            None => Located::find_on(part.metadata.require::<&str>(SOURCE_KEY)?.as_ref(), base, progress)
                .and_then(|source| source.open())
                .remedy("name the parts' source with --reference SRC")?,
        };
        // The parts were then given a tokenizer or a splitter, and have it.
        if model.container().is_none() && model.vocabulary().is_err() {
            model.with_tokenizer(path)
        } else {
            Ok(model)
        }
    }
}
