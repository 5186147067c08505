//! A checkpoint folder, a GGUF or a `.den`, behind one set of names.

mod checkpoint;
mod inputs;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use denforge_archs::{Architecture, Checkpoint, DraftHead, Role, Stage, TensorSpec};
use denforge_formats::safetensors::Shards;
use denforge_formats::{
    Container, Context, Error, Fault, InputMark, Metadata, Result, RowTable, Source, Tensor, TensorInfo,
    bail, check_values, companion_path, ensure, invalid,
};
use denforge_kernels::Backend;

use crate::tokenizer::keys::TOKENS;
use crate::tokenizer::{self, Folders, Tokenizer};
use crate::transform::Edit;
use crate::{generation, vocabulary};

pub const PART_INDEX_KEY: &str = "denforge.part.index";
pub const PART_COUNT_KEY: &str = "denforge.part.count";

/// Which part of how many, from 1, if the file holds only a range of a model's blocks.
pub fn part_of(file: &Container) -> Option<(u32, u32)> {
    let [index, count] = [PART_INDEX_KEY, PART_COUNT_KEY].map(|key| file.metadata.get(key).ok().flatten());
    index.zip(count)
}

enum Storage {
    Checkpoint { checkpoint: Checkpoint, config: serde_json::Value, files: Vec<PathBuf> },
    File(Container),
}

pub struct Model {
    pub path: PathBuf,
    /// The checkpoint that the adapter at `path` is merged into.
    pub base: Option<PathBuf>,
    /// Those two, unless another tokenizer was named.
    pub tokenizer_folders: Folders,
    /// llama.cpp's name for the splitter, where the user chose it.
    pub splitter: Option<String>,
    pub arch: Architecture,
    /// In the order of the stages.
    pub specs: Vec<TensorSpec>,
    /// Each source tensor that is left out, with the rule that allows it.
    pub dropped: Vec<(String, &'static str)>,
    by_name: HashMap<String, usize>,
    storage: Storage,
    /// A checkpoint's tokenizer in GGUF's form. Read on demand: raw logits need none.
    imported: OnceLock<Result<tokenizer::Imported>>,
    /// One for each spec. Read on demand, as a dry run may have only the headers.
    marks: OnceLock<Result<Vec<InputMark>>>,
    /// What a transform does to each tensor, by its name.
    edits: HashMap<String, Edit>,
}

impl Model {
    /// Checks that every tensor is there with its shape; the values are not read.
    pub fn open(path: &Path) -> Result<Self> {
        if path.metadata().map_err(|error| Error::reading(path, &error))?.is_dir() {
            return Self::from_checkpoint(path, None);
        }
        let container = Container::open(path)?;
        if let Some(fault) = container.header_faults.first() {
            bail!("{}: {fault}; download or convert the file again", path.display());
        }
        Self::from_container(path, container).within(path.display())
    }

    fn new(path: &Path, arch: Architecture, storage: Storage) -> Self {
        let specs = arch.tensors();
        let by_name = specs.iter().enumerate().map(|(index, spec)| (spec.name.clone(), index)).collect();
        Self {
            path: path.to_owned(),
            base: None,
            tokenizer_folders: Folders::one(path),
            splitter: None,
            arch,
            specs,
            dropped: Vec::new(),
            by_name,
            storage,
            imported: OnceLock::new(),
            marks: OnceLock::new(),
            edits: HashMap::new(),
        }
    }

    /// Errors do not name the file.
    pub fn from_container(path: &Path, container: Container) -> Result<Self> {
        if let Some((index, count)) = part_of(&container) {
            bail!("is part {index} of {count} of a model; join the parts with `denforge merge`");
        }
        let dropped = container.unnamed().map(|name| (name.to_owned(), "Den skips its slot")).collect();
        let arch = Architecture::from_container(&container)?;
        let is_bare = container.is_bare;
        let model = Self { dropped, ..Self::new(path, arch, Storage::File(container)) };
        for spec in &model.specs {
            spec.check_shape(&model.info(spec)?.shape)?;
            let name = &spec.name;
            let tensor = model.load(spec, 0, None)?;
            spec.check_lookup(&tensor)?;
            let encoding = tensor.encoding();
            ensure!(
                encoding.is_decodable(),
                "{name} is {encoding}, which denforge cannot decode; use a file of another type"
            );
            ensure!(
                spec.takes_scale || spec.stage == TensorSpec::DRAFT || is_bare || tensor.scales().is_empty(),
                "{name} has a tensor scale, which llama.cpp does not accept there"
            );
        }
        if let Some(name) = model.extra_tensors().find(|name| !model.arch.tolerates(name)) {
            bail!("the tensor {name} has no place in this architecture");
        }
        Ok(model)
    }

    /// Leaves out the draft head, and a file's extra tensors, by this rule.
    pub fn without_extras(mut self, rule: &'static str) -> Self {
        // The draft head's come last, so the others keep their places.
        let drafts = self.specs.split_off(self.specs.partition_point(|spec| spec.stage != TensorSpec::DRAFT));
        self.by_name.retain(|_, &mut index| index < self.specs.len());
        let names: Vec<String> = match self.storage {
            Storage::File(_) => self.extra_tensors().map(str::to_owned).collect(),
            Storage::Checkpoint { .. } => drafts.into_iter().map(|spec| spec.name).collect(),
        };
        self.dropped.extend(names.into_iter().map(|name| (name, rule)));
        self
    }

    pub(crate) fn with_edits(self, edits: HashMap<String, Edit>) -> Self {
        Self { edits, ..self }
    }

    /// Takes a checkpoint's tokenizer from a folder, a GGUF or a `.den`.
    pub fn with_tokenizer(self, path: &Path) -> Result<Self> {
        if self.container().is_some() {
            self.vocabulary()?;
            bail!("{}: holds its own tokenizer; leave out --tokenizer", self.path.display());
        }
        Ok(Self { tokenizer_folders: Folders::one(path), imported: OnceLock::new(), ..self })
    }

    pub fn with_splitter(self, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else { return Ok(self) };
        ensure!(
            self.container().is_none(),
            "{}: holds its own tokenizer; leave out --splitter, or change it with `denforge edit`",
            self.path.display()
        );
        tokenizer::splitters::named(name)?;
        Ok(Self { splitter: Some(name.to_owned()), imported: OnceLock::new(), ..self })
    }

    /// `gguf`, `den`, `safetensors` or `pytorch`.
    pub fn format(&self) -> String {
        match &self.storage {
            Storage::File(container) => container.kind.to_string(),
            Storage::Checkpoint { checkpoint, .. } => checkpoint.shards.format().to_owned(),
        }
    }

    pub fn has_tokenizer(&self) -> bool {
        vocabulary::is_present(self.tokenizer_folders.vocabulary())
    }

    pub fn container(&self) -> Option<&Container> {
        match &self.storage {
            Storage::File(container) => Some(container),
            Storage::Checkpoint { .. } => None,
        }
    }

    /// A file's tensors that the forward pass does not use.
    pub fn extra_tensors(&self) -> impl Iterator<Item = &str> {
        self.container().into_iter().flat_map(|file| {
            let used = self.specs.iter().map(|spec| spec.name_in_file(file));
            let used: HashSet<&str> =
                used.chain(self.dropped.iter().map(|(name, _)| name.as_str())).collect();
            file.tensors.keys().map(String::as_str).filter(move |name| !used.contains(name))
        })
    }

    pub fn spec(&self, name: &str) -> Option<&TensorSpec> {
        self.by_name.get(name).map(|&index| &self.specs[index])
    }

    /// Its tensor for this one of another model: the embedding, for a head that only the other stores.
    pub(crate) fn counterpart(&self, other: &TensorSpec) -> Option<&TensorSpec> {
        let embedding = || self.specs.iter().find(|spec| spec.role == Role::Embedding);
        self.spec(&other.name).or_else(|| embedding().filter(|_| other.role == Role::Head))
    }

    /// The runs of `spec` in which `other` can give `other_spec` too. A checkpoint's are the stricter.
    pub(crate) fn runs_beside(
        &self,
        spec: &TensorSpec,
        other: &Self,
        other_spec: &TensorSpec,
    ) -> Vec<Option<Range<usize>>> {
        if other.container().is_some() { spec.runs() } else { other_spec.runs() }
    }

    /// The files that the weights' values depend on.
    pub fn weight_files(&self) -> &[PathBuf] {
        match &self.storage {
            Storage::Checkpoint { files, .. } => files,
            Storage::File(container) => &container.files,
        }
    }

    /// A tensor's type and shape. No value is read.
    pub fn info(&self, spec: &TensorSpec) -> Result<TensorInfo> {
        match &self.storage {
            Storage::Checkpoint { checkpoint, .. } => spec.info_in(checkpoint),
            Storage::File(container) => spec.info_in_file(container),
        }
    }

    /// One of a tensor's [parts](TensorSpec::parts).
    pub fn part(&self, spec: &TensorSpec, index: usize) -> Result<Tensor> {
        self.run(spec, index, None)
    }

    /// One of the [runs](TensorSpec::runs) of a part.
    pub fn run(&self, spec: &TensorSpec, part: usize, run: Option<Range<usize>>) -> Result<Tensor> {
        let rows = self.prepared(spec, part, run);
        if self.container().is_some() { rows } else { rows.within(self.path.display()) }
    }

    /// With its transform and its mark.
    fn prepared(&self, spec: &TensorSpec, part: usize, run: Option<Range<usize>>) -> Result<Tensor> {
        let rows = Edit::read(self.edits.get(&spec.name), part, run, |part, run| self.load(spec, part, run))?;
        Ok(rows.with_mark(self.mark(&spec.name)?))
    }

    fn load(&self, spec: &TensorSpec, part: usize, run: Option<Range<usize>>) -> Result<Tensor> {
        match &self.storage {
            Storage::Checkpoint { checkpoint, .. } => spec.load_from(checkpoint, part, run),
            Storage::File(container) => {
                let part = spec.part_in_file(container, part)?;
                Ok(run.map_or_else(|| part.clone(), |rows| part.slice(rows)))
            }
        }
    }

    /// As [`Self::run`], with the rows as they lie on disk.
    pub fn stored_run(&self, spec: &TensorSpec, part: usize, run: Option<Range<usize>>) -> Result<Tensor> {
        match &self.storage {
            Storage::Checkpoint { checkpoint, .. } => spec.stored_in(checkpoint, part, run),
            Storage::File(_) => self.run(spec, part, run),
        }
    }

    pub fn shards(&self) -> Option<&Shards> {
        match &self.storage {
            Storage::Checkpoint { checkpoint, .. } => Some(&checkpoint.shards),
            Storage::File(_) => None,
        }
    }

    /// Whether running it needs a copy of this tensor, and not merely the mapped file.
    pub fn is_copied(&self, spec: &TensorSpec) -> bool {
        match &self.storage {
            _ if self.edits.contains_key(&spec.name) => true,
            Storage::Checkpoint { checkpoint, .. } => !spec.is_view_of(checkpoint),
            Storage::File(_) => false,
        }
    }

    pub fn parameters(&self) -> usize {
        self.specs.iter().map(|spec| spec.shape.iter().product::<usize>()).sum()
    }

    fn imported(&self, config: &serde_json::Value) -> Result<&tokenizer::Imported> {
        let needs = tokenizer::Needs {
            prefers_sentencepiece: self.arch.prefers_sentencepiece(),
            config,
            rows: self.arch.dimensions().vocabulary,
            splitter: self.splitter.as_deref(),
            chat_template: self.arch.chat_template(self.base.as_ref().unwrap_or(&self.path)),
        };
        let import = || vocabulary::read(&self.tokenizer_folders, &needs);
        self.imported.get_or_init(import).as_ref().map_err(Clone::clone)
    }

    /// Metadata that holds the tokenizer's keys, among others.
    pub fn vocabulary(&self) -> Result<&Metadata> {
        match &self.storage {
            Storage::Checkpoint { config, .. } => Ok(&self.imported(config)?.metadata),
            Storage::File(container) if container.is_bare && container.metadata.value(TOKENS).is_none() => {
                bail!(
                    "{}: has no tokenizer; put a GGUF that has one beside it, as {}",
                    self.path.display(),
                    companion_path(&self.path).display()
                )
            }
            Storage::File(container) => Ok(&container.metadata),
        }
    }

    /// What GGUF cannot express of a checkpoint's tokenizer.
    pub fn tokenizer_warnings(&self) -> Result<&[String]> {
        match &self.storage {
            Storage::Checkpoint { config, .. } => Ok(&self.imported(config)?.warnings),
            Storage::File(_) => Ok(&[]),
        }
    }

    /// All that a file made from this model must carry.
    pub fn metadata(&self) -> Result<Metadata> {
        let mut metadata =
            if self.container().is_some() { Metadata::default() } else { self.arch.file_metadata() };
        metadata.extend(self.vocabulary()?.clone());
        metadata.extend(self.generation_keys()?);
        Ok(metadata)
    }

    /// How its makers want it sampled, under llama.cpp's keys.
    pub fn generation_keys(&self) -> Result<Metadata> {
        match self.container() {
            Some(file) => Ok(generation::keys_in(&file.metadata)),
            None => {
                let folders = Folders { own: self.path.clone(), base: self.base.clone() };
                generation::read(folders.generation(), self.arch.dimensions().vocabulary)
            }
        }
    }

    /// The tokenizer that a file's metadata describes, or would describe.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(self.vocabulary()?, self.arch.dimensions().vocabulary).within(self.path.display())
    }

    /// Reads every weight and refuses damage.
    pub fn check_values(&self) -> Result<()> {
        self.refuse(self.first_fault())
    }

    /// As [`Self::check_values`], for one tensor of the table or of the file.
    pub fn check_tensor(&self, name: &str) -> Result<()> {
        self.refuse(self.fault_in(name))
    }

    fn refuse(&self, fault: Option<Fault>) -> Result<()> {
        fault.map_or(Ok(()), |fault| Err(invalid!("{}: {fault}; get an intact copy", self.path.display())))
    }

    pub fn first_fault(&self) -> Option<Fault> {
        match &self.storage {
            Storage::File(container) => container.check().into_iter().next(),
            Storage::Checkpoint { .. } => self.specs.iter().find_map(|spec| self.fault_in(&spec.name)),
        }
    }

    fn fault_in(&self, name: &str) -> Option<Fault> {
        match &self.storage {
            Storage::File(file) => {
                file.check_one(self.spec(name).map_or(name, |spec| spec.name_in_file(file)))
            }
            Storage::Checkpoint { checkpoint, .. } => {
                let check =
                    |name: &String| check_values(checkpoint.stored_name(name), &checkpoint.raw(name).ok()?);
                self.spec(name)?.source_names(checkpoint).iter().find_map(check)
            }
        }
    }

    /// Lets the pages of a stage's weights leave memory until they are read again.
    pub fn release_stage(&self, index: usize) {
        self.specs.iter().filter(|spec| spec.stage == index).for_each(|spec| self.release(spec));
    }

    pub fn release(&self, spec: &TensorSpec) {
        match &self.storage {
            Storage::File(container) => {
                container.tensor(spec.name_in_file(container)).iter().for_each(Tensor::release)
            }
            Storage::Checkpoint { checkpoint, .. } => {
                let names = spec.source_names(checkpoint);
                names.iter().flat_map(|name| checkpoint.raw(name)).for_each(|raw| raw.release());
            }
        }
    }

    pub fn stage<B: Backend>(&self, index: usize, backend: &B) -> Result<Box<dyn Stage<B>>> {
        self.arch.stage(index, backend, self).within(self.path.display())
    }

    pub fn has_experts(&self) -> bool {
        self.specs.iter().any(|spec| matches!(spec.role, Role::Experts { .. }))
    }

    pub fn has_draft_head(&self) -> bool {
        self.specs.iter().any(|spec| spec.stage == TensorSpec::DRAFT)
    }

    pub(crate) fn draft_head<B: Backend>(&self, backend: &B) -> Result<DraftHead<B>> {
        self.arch.draft_head(backend, self).within(self.path.display())
    }
}

impl Source for Model {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        match (&self.storage, self.spec(name)) {
            (_, Some(spec)) if spec.parts() == 1 => self.prepared(spec, 0, None),
            (Storage::File(container), _) => container.tensor(name),
            _ => bail!("the tensor {name} is missing"),
        }
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        let spec = self.spec(name).ok_or_else(|| invalid!("the tensor {name} is missing"))?;
        (0..spec.parts()).map(|index| self.part(spec, index)).collect()
    }

    fn table(&self, name: &str) -> Result<RowTable> {
        if let (Some((checkpoint, _)), Some(spec)) = (self.checkpoint(), self.spec(name)) {
            return spec.table_in(checkpoint);
        }
        Ok(RowTable::of(self.tensor(name)?))
    }
}
