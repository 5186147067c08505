//! Everything about the output that is known before a weight is read.

use std::fmt;

use denforge_formats::{ContainerKind, Context, Metadata, Result, Source, TensorInfo, Writer, bail};
use denforge_kernels::Activations;
use denforge_quantize::{Choice, TypeRules};
use denforge_runtime::Model;

use crate::{Located, provenance};

/// How NVFP4 values are chosen.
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
    pub container: ContainerKind,
    /// One for each of the model's specs.
    pub choices: Vec<Choice>,
    /// A source file's tensors that the forward pass does not use. They are copied.
    pub carried: Vec<TensorInfo>,
    /// Each source tensor that is left out, with the rule that allows it.
    pub dropped: Vec<(String, &'static str)>,
    /// `None` where no NVFP4 values have to be chosen.
    pub method: Option<Method>,
    /// The size of the file.
    pub bytes: u64,
    /// An estimate, for the CPU.
    pub peak_memory: u64,
}

impl Plan {
    /// `calibration` describes the text, for a calibrated job. `activations` are the gate's, unless it is off.
    pub(crate) fn new(
        source: &Located,
        model: &Model,
        container: ContainerKind,
        rules: &TypeRules,
        calibration: Option<&str>,
        activations: Option<Activations>,
        mut metadata: Metadata,
    ) -> Result<(Self, Writer)> {
        if let Some(obstacle) = model.arch.gguf_obstacle().filter(|_| container == ContainerKind::Gguf) {
            bail!(
                "{}: cannot become a GGUF: {obstacle}; write a .den, which denforge runs",
                model.path.display()
            );
        }
        let choices = rules.choose(model, container)?;
        let carried =
            model.extra_tensors().map(|name| Ok(model.tensor(name)?.info(name))).collect::<Result<_>>()?;
        let method = choices.iter().any(Choice::is_searched).then_some(if calibration.is_some() {
            Method::Best
        } else {
            Method::Fast
        });
        let mut plan = Self {
            container,
            choices,
            carried,
            dropped: model.dropped.clone(),
            method,
            bytes: 0,
            peak_memory: 0,
        };

        // Only changing the container leaves the metadata as it is, so that the way back is exact.
        if model.container().is_none() || !plan.choices.iter().all(Choice::is_copy) {
            provenance::record(&mut metadata, source, &plan, calibration);
            provenance::mark_activations(&mut metadata, model, &plan, activations.filter(|_| plan.rounds()));
        }
        let writer = plan.writer(model, metadata).within(model.path.display())?;
        plan.bytes = writer.bytes();
        Ok((plan, writer))
    }

    fn writer(&self, model: &Model, metadata: Metadata) -> Result<Writer> {
        let mut tensors: Vec<TensorInfo> = self.tensors().cloned().collect();
        if let Some(source) = model.container() {
            tensors.sort_by_key(|info| source.tensors.get_index_of(&info.name));
        }
        Writer::new(self.container, metadata, tensors)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.choices.iter().map(|choice| &choice.target).chain(&self.carried)
    }

    pub fn rounds(&self) -> bool {
        self.choices.iter().any(Choice::rounds)
    }

    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.tensors().map(TensorInfo::elements).sum::<usize>() as f64
    }
}
