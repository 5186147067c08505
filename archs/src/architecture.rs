//! Any supported architecture, as the other crates see it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use denforge_formats::safetensors::Shards;
use denforge_formats::{Container, Error, Metadata, Result, Source, bail, invalid};
use denforge_kernels::{Activations, Backend, Cpu, Isa};

use crate::config::Config;
use crate::family::{Family, Part};
use crate::layers::{Builder, DraftHead, Scope, Stream, Symmetries, Table, Weights};
use crate::params::{EXPERTS_USED, GgufExport, Keys, Outline, Params, unread};
use crate::pass::{Memory, Stage};
use crate::registry::{ENTRIES, Entry, Model};
use crate::stages::{build_draft, build_stage};
use crate::tensors::{Checkpoint, Extras, Role, Stored, TensorSpec, read_storage};
use crate::vllm::VllmNeeds;

#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub context: usize,
    /// Values for each token that pass from stage to stage.
    pub stream_width: usize,
}

pub struct Architecture {
    family: &'static Family,
    model: Model,
    outline: Outline,
    draft_outline: Outline,
    extras: Extras,
    export: GgufExport,
    specs: Vec<TensorSpec>,
    /// For each stage, without the draft blocks.
    memories: Vec<Vec<Memory>>,
    symmetries: Symmetries,
    unread_keys: Metadata,
}

const LIST: &str = "docs/architectures.md";

fn entry_for(config: Config) -> Result<&'static Entry> {
    let name = config.architecture_name()?;
    let claims = |family: &Family| {
        name.is_some_and(|name| family.config_names.contains(&name)) || (family.claims_unnamed)(config)
    };
    if let Some(entry) = ENTRIES.iter().find(|entry| claims(entry.family)) {
        return Ok(entry);
    }
    let Some(name) = name else {
        bail!("it names no architecture; add `architectures`, with one from {LIST}")
    };
    Err(unsupported(name, ENTRIES.iter().flat_map(|entry| entry.family.config_names.iter().copied())))
}

fn unsupported<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    // Nearly all classes end alike, which says nothing of their family.
    let bare = |name: &str| name.split("For").next().unwrap_or(name).to_lowercase();
    let likeness = |other: &str| strsim::jaro_winkler(&bare(name), &bare(other));
    let nearest = known.reduce(|best, other| if likeness(other) > likeness(best) { other } else { best });
    invalid!(
        "the architecture {name} is not supported; the nearest is {}, and {LIST} lists them all",
        nearest.unwrap_or_default()
    )
}

impl Architecture {
    /// The values of `general.architecture` that can be run.
    pub fn gguf_names() -> BTreeSet<&'static str> {
        ENTRIES.iter().map(|entry| entry.family.gguf_name).collect()
    }

    /// Refuses an unknown architecture or quantization from the config alone, before any weights are fetched.
    pub fn recognise(config: &serde_json::Value) -> Result<&'static str> {
        let name = entry_for(Config::new(config))?.family.gguf_name;
        read_storage(Config::new(config))?;
        Ok(name)
    }

    /// The tensors under the layers' names.
    pub fn checkpoint(config: &serde_json::Value, shards: Shards) -> Result<Checkpoint> {
        let config = Config::new(config);
        Checkpoint::new(shards, entry_for(config)?.family, config)
    }

    /// Whether the checkpoint must be given its `token_map`.
    pub fn needs_token_map(config: &serde_json::Value) -> bool {
        let config = Config::new(config);
        entry_for(config).is_ok_and(|entry| (entry.family.needs_token_map)(config))
    }

    pub fn from_checkpoint(config: &serde_json::Value, checkpoint: &Checkpoint) -> Result<Self> {
        let config = Config::new(config);
        Self::read(entry_for(config)?, config, &Metadata::default(), Stored::Checkpoint(checkpoint))
    }

    pub fn from_container(container: &Container) -> Result<Self> {
        let name: &str = container.metadata.require("general.architecture")?;
        let Some(entry) = ENTRIES.iter().find(|entry| entry.family.gguf_name == name) else {
            return Err(unsupported(name, Self::gguf_names().into_iter()));
        };
        Self::read(entry, Config::EMPTY, &container.metadata, Stored::File(container))
    }

    fn read(entry: &Entry, config: Config, metadata: &Metadata, stored: Stored) -> Result<Self> {
        let family = entry.family;
        let asked = RefCell::default();
        let keys = Keys { metadata, architecture: family.gguf_name, asked: &asked };
        let mut params = Params::new(config, keys, stored, family)?;
        let model = (entry.read)(&mut params)?;
        let Params { outline, extras, export, .. } = params;
        let unread_keys = unread::changing_llama_cpp(keys, &export.keys_with_drafts);
        let unlisted = Self {
            family,
            model,
            draft_outline: outline.of_drafts(),
            outline,
            extras,
            export,
            specs: Vec::new(),
            memories: Vec::new(),
            symmetries: Symmetries::default(),
            unread_keys,
        };
        unlisted.listed(Weights::Listed(stored))
    }

    /// Builds every stage with placeholders, and keeps what its layers declare.
    fn listed(mut self, weights: Weights) -> Result<Self> {
        let cpu = Cpu::new(Isa::best(), Activations::F32);
        let Outline { layers, drafts, centred_norms, .. } = self.outline;
        // A layer of an architecture's own may treat the stream's channels in any way.
        let can_rotate = matches!(self.model, Model::List(_)) && !centred_norms;
        self.symmetries.stream = can_rotate.then(Stream::default);
        for index in 0..layers * self.family.parts.len() + 2 {
            let mut table = Table::new(index);
            if let Some(rope) = self.outline.stored_rope.as_ref().filter(|_| index == 1) {
                table.declare_divisors(rope);
            }
            let build = self.builder(&cpu, weights, &mut table);
            build_stage(self.model.stages(), self.family, build, index)?;
            table.allow_fusions(self.family.fusions);
            self.symmetries.extend(&mut table);
            self.specs.extend(table.specs);
            self.memories.push(table.memories);
        }
        for block in layers..layers + drafts {
            let mut table = Table::new(TensorSpec::DRAFT);
            let build = self.builder(&cpu, weights, &mut table);
            build_draft(self.model.stages(), self.family, build, block)?;
            table.allow_fusions(self.family.fusions);
            self.symmetries.extend(&mut table);
            self.specs.extend(table.specs);
        }
        Ok(self)
    }

    fn builder<'a, B>(
        &'a self,
        backend: &'a B,
        weights: Weights<'a>,
        table: &'a mut Table,
    ) -> Builder<'a, B> {
        let names = &self.family.names;
        let outline = if table.is_of_draft() { &self.draft_outline } else { &self.outline };
        Builder { backend, weights, outline, names, table, scope: Scope::default() }
    }

    /// Loads one stage's weights from `source`.
    pub fn stage<B: Backend>(
        &self,
        index: usize,
        backend: &B,
        source: &dyn Source,
    ) -> Result<Box<dyn Stage<B>>> {
        let mut table = Table::new(index);
        let build = self.builder(backend, Weights::Loaded(source), &mut table);
        let stage = build_stage(self.model.stages(), self.family, build, index)?;
        Ok(table.finish(stage))
    }

    /// Loads the first draft block.
    pub fn draft_head<B: Backend>(&self, backend: &B, source: &dyn Source) -> Result<DraftHead<B>> {
        let mut table = Table::new(TensorSpec::DRAFT);
        let build = self.builder(backend, Weights::Loaded(source), &mut table);
        build_draft(self.model.stages(), self.family, build, self.outline.layers)
    }

    /// The first stage embeds tokens and the last gives logits.
    pub fn stage_names(&self) -> Vec<String> {
        let mut names = vec!["token_embd".to_owned()];
        for layer in 0..self.outline.layers {
            names.extend(self.family.parts.iter().map(|part| match part {
                Part::Whole => format!("blk.{layer}"),
                Part::Mixer => format!("blk.{layer}.attn"),
                Part::FeedForward => format!("blk.{layer}.ffn"),
            }));
        }
        names.push("output".to_owned());
        names
    }

    /// Every tensor, in the order of the stages.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        self.specs.clone()
    }

    /// Each kind is in the order of the stages.
    pub fn symmetries(&self) -> &Symmetries {
        &self.symmetries
    }

    /// The keys of its file that change what llama.cpp computes, and that denforge does not implement.
    pub fn unread_keys(&self) -> &Metadata {
        &self.unread_keys
    }

    pub fn dimensions(&self) -> Dimensions {
        let Outline { vocabulary, context, width, streams, carried, .. } = self.outline;
        Dimensions { vocabulary, context, stream_width: streams * width + carried }
    }

    /// Whether its residual is one stream, with no hyper-connections or mixers.
    pub fn has_one_stream(&self) -> bool {
        self.outline.streams == 1 && self.outline.mixer_rank.is_none()
    }

    /// The share of the tokens that go through each matrix of this tensor.
    pub fn share_of_tokens(&self, spec: &TensorSpec) -> f64 {
        let key = format!("{}.{}", self.family.gguf_name, EXPERTS_USED.key);
        match (spec.role, self.export.keys.get::<u32>(&key)) {
            (Role::Experts { .. }, Ok(Some(used))) => f64::from(used) / spec.parts() as f64,
            _ => 1.0,
        }
    }

    /// What a stage keeps of a sequence.
    pub fn memories(&self, stage: usize) -> &[Memory] {
        &self.memories[stage]
    }

    /// Values that a sequence of so many tokens keeps, over all stages.
    pub fn state_floats(&self, tokens: usize) -> usize {
        self.memories.iter().flatten().map(|memory| memory.floats(tokens)).sum()
    }

    /// Whether it caches keys and values for each head, which is what a `KvFormat` applies to.
    pub fn caches_heads(&self) -> bool {
        self.memories.iter().flatten().any(|memory| matches!(memory, Memory::Cache { .. }))
    }

    /// The hyperparameters under their GGUF keys. Models that compute the same give the same keys.
    pub fn metadata(&self) -> Metadata {
        self.export.keys.clone()
    }

    /// The same keys, counting the draft blocks that the file carries.
    pub fn file_metadata(&self) -> Metadata {
        self.export.keys_with_drafts.clone()
    }

    /// Why llama.cpp would not compute this model from a GGUF.
    pub fn gguf_obstacle(&self) -> Option<String> {
        self.export.obstacle.clone()
    }

    /// The shortest sliding window, if llama.cpp has none for this architecture. It is exact up to that length.
    pub fn window_that_gguf_ignores(&self) -> Option<usize> {
        self.export.ignored_window
    }

    /// For releases that come with none.
    pub fn chat_template(&self, folder: &Path) -> Option<&'static str> {
        self.family.chat_template.map(|for_release| for_release(folder))
    }

    /// Whether llama.cpp has its vocabulary from tokenizer.model, even beside a tokenizer.json.
    pub fn prefers_sentencepiece(&self) -> bool {
        self.family.prefers_sentencepiece
    }

    pub fn vllm_needs(&self) -> VllmNeeds {
        self.family.vllm
    }

    /// Why a checkpoint's tensor that no layer declares may be left out.
    pub fn drop_rule(&self, source_name: &str) -> Option<&'static str> {
        self.extras.drop_rule(source_name)
    }

    /// Whether a file may hold this tensor, which no layer declares.
    pub fn tolerates(&self, name: &str) -> bool {
        self.extras.tolerates(name)
    }
}
