//! Everything about the output that is known before a weight is read.

use std::fmt;
use std::ops::RangeInclusive;

use denforge_formats::{
    CompatWriter, ContainerKind, Context, Metadata, Result, Source, TensorInfo, Writer, bail,
};

use denforge_quantize::{Choice, TypeRules};
use denforge_runtime::Model;

use crate::export::{self, Export};
use crate::planner::Planner;
use crate::target::Layout;
use crate::{Format, compat, provenance};

/// How the values of the types under eight bits are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Fast,
    Best,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Fast { "fast" } else { "best" })
    }
}

pub struct Plan {
    /// One for each of the model's specs.
    pub choices: Vec<Choice>,
    /// A source file's tensors that the forward pass does not use. They are copied.
    pub carried: Vec<TensorInfo>,
    /// Each source tensor that is left out, with the rule that allows it.
    pub dropped: Vec<(String, &'static str)>,
    /// `None` where no values have to be chosen.
    pub method: Option<Method>,
    /// The size of the file.
    pub bytes: u64,
    /// An estimate, for the CPU.
    pub peak_memory: u64,
    /// How many files it is split into.
    pub shards: usize,
    /// The stages that it holds: all, unless it is a part. The last part has the carried tensors too.
    pub(crate) stages: RangeInclusive<usize>,
    /// The stage of each choice.
    staged: Vec<usize>,
}

impl Plan {
    pub(crate) fn new(planner: &Planner, rules: &TypeRules) -> Result<(Self, Layout)> {
        let (&Planner { source, model, format, guidance, activations, .. }, mut metadata) =
            (planner, planner.metadata.clone());
        if let Some(obstacle) =
            model.arch.gguf_obstacle().filter(|_| format == Format::Container(ContainerKind::Gguf))
        {
            bail!(
                "{}: cannot become a GGUF: {obstacle}; write a .den, which denforge runs",
                model.path.display()
            );
        }
        let mut choices = rules.choose(model, planner.container())?;
        match format {
            Format::CompressedTensors => export::restrict(model, rules, &mut choices)?,
            Format::DenCompat => {
                compat::restrict(model, rules, &mut choices)?;
                compat::restate(&mut metadata, model)?;
            }
            Format::Container(_) if model.container().is_some_and(|file| file.is_bare) => {
                compat::widen_vectors(model, &mut choices)
            }
            Format::Container(_) => {}
        }
        let carried =
            model.extra_tensors().map(|name| Ok(model.tensor(name)?.info(name))).collect::<Result<_>>()?;
        let method = choices.iter().any(Choice::is_searched).then_some(guidance.method());
        let mut plan = Self {
            choices,
            carried,
            dropped: model.dropped.clone(),
            method,
            bytes: 0,
            peak_memory: 0,
            shards: 1,
            stages: 0..=usize::MAX,
            staged: model.specs.iter().map(|spec| spec.stage).collect(),
        };

        // Only changing the container leaves the metadata as it is, so that the way back is exact.
        if model.container().is_none() || !plan.choices.iter().all(Choice::is_copy) {
            provenance::record(&mut metadata, source, &plan, guidance.describe(model).as_deref());
            provenance::mark_activations(&mut metadata, model, &plan, activations.filter(|_| plan.rounds()));
        }
        let layout = match format {
            Format::Container(kind) => {
                Layout::Container(plan.writer(model, kind, metadata).within(model.path.display())?)
            }
            Format::DenCompat => {
                let tensors: Vec<TensorInfo> = plan.tensors().cloned().collect();
                Layout::DenCompat(CompatWriter::new(metadata, &tensors).within(model.path.display())?)
            }
            Format::CompressedTensors => Layout::Export(Export::new(model, &plan.choices)?),
        };
        plan.bytes = layout.bytes();
        Ok((plan, layout))
    }

    fn writer(&self, model: &Model, kind: ContainerKind, metadata: Metadata) -> Result<Writer> {
        let mut tensors: Vec<TensorInfo> = self.tensors().cloned().collect();
        if let Some(source) = model.container() {
            tensors.sort_by_key(|info| source.tensors.get_index_of(&info.name));
        }
        Writer::new(kind, metadata, tensors)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        let own = self.choices.iter().zip(&self.staged).filter(|(_, stage)| self.stages.contains(stage));
        own.map(|(choice, _)| &choice.target).chain(&self.carried)
    }

    pub fn rounds(&self) -> bool {
        self.choices.iter().any(Choice::rounds)
    }

    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.tensors().map(TensorInfo::elements).sum::<usize>() as f64
    }
}
