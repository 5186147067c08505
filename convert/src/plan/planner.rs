//! Settles each tensor's type, from the rules, a saved plan or a size to meet, and lays the output out.

use std::path::PathBuf;

use denforge_archs::{Role, TOWER_RULES, TensorSpec};
use denforge_formats::{
    CompatWriter, ContainerKind, Context, Encoding, Metadata, Result, Source, TensorInfo, Writer, bail,
    ensure,
};
use denforge_kernels::Activations;
use denforge_quantize::{Choice, FP8, ShareCost, Smoothing, TypeRules};
use denforge_runtime::transform::ChannelSteps;
use denforge_runtime::{Model, Phase};

use super::{
    CalibrationData, CalibrationPlan, Estimate, Method, Part, Plan, Size, compat, provenance, saved,
};
use super::{Fit, Footprint, Serving};
use crate::memory::Allotment;
use crate::output::export::{self, Export};
use crate::output::{Format, Layout};
use crate::public;
use crate::source::Located;

pub struct Types {
    pub rules: TypeRules,
    pub saved_plan: Option<PathBuf>,
    pub size: Option<Size>,
    /// The share of the multiplications to which the rules' FP4 activations are narrowed.
    pub fp4_share: Option<f64>,
}

pub struct Planner<'a> {
    pub source: &'a Located,
    pub model: &'a Model,
    pub format: Format,
    pub calibration: &'a CalibrationData,
    /// The gate's, unless it is off.
    pub activations: Option<Activations>,
    pub metadata: Metadata,
    pub part: Option<Part>,
    pub split_size: Option<u64>,
    pub serving: Serving,
}

/// The whole model with its types, before it is cut to a part or into shards.
pub struct Draft {
    /// One for each of the model's specs.
    pub choices: Vec<Choice>,
    pub method: Option<Method>,
    pub bytes: u64,
    pub rules: TypeRules,
    pub is_guess: bool,
    /// The memory that it is to run in.
    pub fit: Option<Fit>,
    /// Empty unless the layers with FP4 activations were chosen by measurement.
    pub fp4_curve: Vec<ShareCost>,
    /// The channel scales that are folded in. They are all one until they have been measured.
    pub scales: ChannelSteps,
    pub(super) carried: Vec<TensorInfo>,
    /// In the order of the file.
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) metadata: Metadata,
}

impl Planner<'_> {
    /// The container whose limits on types apply.
    pub(super) fn container(&self) -> ContainerKind {
        if self.format == Format::Den { ContainerKind::Den } else { ContainerKind::Gguf }
    }

    /// llama.cpp ignores some sliding windows, so a GGUF claims only the context within which it is exact.
    pub fn shortened_context(&self) -> Option<usize> {
        let window = self.model.arch.window_that_gguf_ignores()?;
        (self.format == Format::Gguf && window < self.model.arch.dimensions().context).then_some(window)
    }

    /// With the saved plan's types.
    pub fn rules(&self, types: &Types) -> Result<TypeRules> {
        let model = self.model;
        let mut rules = types.rules.clone();
        if let Some(path) = &types.saved_plan {
            saved::load(path, model, &mut rules)?;
        }
        if types.size.is_some() && rules.default.is_none() {
            // A mix does not choose for the draft head, which would otherwise keep its source's size.
            for spec in model.specs.iter().filter(|spec| spec.stage == TensorSpec::DRAFT) {
                if spec.role != Role::Float && model.info(spec)?.encoding.bits() >= 8.0 {
                    rules.pinned.entry(spec.name.clone()).or_insert(Encoding::Q8_0);
                }
            }
        }
        if types.size.is_none() && rules.default.is_none() {
            // Merging gives F32, but a conversion should have the base's size.
            for spec in &model.specs {
                if let Some(stored) = model.type_before_merging(spec) {
                    let float = if stored.is_float() { stored } else { Encoding::Bf16 };
                    rules.pinned.entry(spec.name.clone()).or_insert(float);
                }
            }
        }
        Ok(rules)
    }

    fn choose(&self, rules: &TypeRules) -> Result<Vec<Choice>> {
        let model = self.model;
        let mut choices = rules.choose(model, self.container())?;
        match self.format {
            Format::CompressedTensors => export::restrict(model, rules, &mut choices)?,
            Format::DenCompat => compat::restrict(model, rules, &mut choices)?,
            _ if model.container().is_some_and(|file| file.is_bare) => {
                compat::widen_vectors(model, &mut choices)
            }
            _ => {}
        }
        for (spec, choice) in model.specs.iter().zip(&mut choices) {
            ensure!(
                choice.target.encoding != FP8 || self.format == Format::CompressedTensors,
                "only --format compressed-tensors holds FP8; use q8_0 for {}",
                spec.name
            );
            choice.fp4_inputs = rules.fp4_inputs.covers(spec, choice);
        }
        if self.format == Format::CompressedTensors {
            export::align_fp4_inputs(model, &mut choices);
            ensure!(
                self.calibration.text().is_some() || !choices.iter().any(|choice| choice.fp4_inputs),
                "vLLM needs the range of FP4 activations, which only calibration on text finds; use quantize with \
                 --method best and no importance matrix"
            );
        }
        Ok(choices)
    }

    /// Whether channel scales are folded into the source first.
    pub fn folds(&self, choices: &[Choice]) -> bool {
        self.calibration.text().is_some()
            && choices.iter().any(|choice| choice.fp4_inputs && choice.is_searched())
    }

    /// Reads no weight.
    pub fn draft(&self, rules: &TypeRules) -> Result<Draft> {
        let model = self.model;
        if let Some(obstacle) = model.arch.gguf_obstacle().filter(|_| self.format == Format::Gguf) {
            let path = model.path.display();
            bail!("{path}: cannot become a GGUF: {obstacle}; write a .den, which denforge runs");
        }
        let choices = self.choose(rules)?;
        let method = choices.iter().any(Choice::is_searched).then_some(self.calibration.method());
        let carried = model.extra_tensors().map(|name| Ok(model.tensor(name)?.info(name)));
        let carried: Vec<TensorInfo> = carried.collect::<Result<_>>()?;
        let mut tensors: Vec<TensorInfo> =
            choices.iter().map(|choice| &choice.target).chain(&carried).cloned().collect();
        if let Some(source) = model.container().filter(|_| self.format != Format::DenCompat) {
            tensors.sort_by_key(|info| source.tensors.get_index_of(&info.name));
        }

        let mut metadata = self.metadata.clone();
        if let Some(window) = self.shortened_context() {
            let architecture: &str = self.metadata.require("general.architecture")?;
            metadata.set(format!("{architecture}.context_length"), window as u32);
        }
        if self.format == Format::DenCompat {
            compat::restate(&mut metadata, model)?;
        }
        // Only changing the container leaves the metadata as it is, so that the way back is exact.
        if model.container().is_none() || choices.iter().any(|choice| !choice.is_copy() || choice.fp4_inputs)
        {
            provenance::record(&mut metadata, self, &choices, rules.label, method);
            provenance::mark_activations(&mut metadata, &choices);
        }
        public::keys(&mut metadata);
        let scales = if self.folds(&choices) {
            Smoothing::unmeasured(model, &choices).0
        } else {
            ChannelSteps::default()
        };
        let mut with_scales = metadata.clone();
        scales.write(&mut with_scales);
        let bytes = self.layout(&choices, with_scales, &tensors, None)?.bytes();
        Ok(Draft {
            choices,
            method,
            bytes,
            rules: rules.clone(),
            is_guess: false,
            fit: None,
            fp4_curve: Vec::new(),
            scales,
            carried,
            tensors,
            metadata,
        })
    }

    pub(super) fn footprint(&self, draft: &Draft) -> Footprint {
        Footprint::of(self.model, &draft.tensors, self.serving, draft.fit)
    }

    fn layout(
        &self,
        choices: &[Choice],
        metadata: Metadata,
        tensors: &[TensorInfo],
        split_size: Option<u64>,
    ) -> Result<Box<dyn Layout>> {
        let path = self.model.path.display();
        Ok(match self.format {
            Format::Gguf | Format::Den => {
                let writer = Writer::new(self.container(), metadata, tensors.iter().cloned()).within(path)?;
                Box::new(writer.split(split_size.unwrap_or(u64::MAX))?)
            }
            Format::DenCompat => Box::new(CompatWriter::new(metadata, tensors).within(path)?),
            Format::CompressedTensors => Box::new(Export::new(self.model, choices, &metadata, split_size)?),
        })
    }

    /// Cuts the draft to the job's part or into its shards.
    pub fn plan(
        &self,
        draft: Draft,
        allotment: Allotment,
        estimate: &Estimate,
    ) -> Result<(Plan, Box<dyn Layout>)> {
        let footprint = self.footprint(&draft);
        let Draft {
            choices,
            method,
            rules,
            is_guess,
            fp4_curve,
            mut scales,
            mut carried,
            mut tensors,
            mut metadata,
            ..
        } = draft;
        let mut stages = 0..=usize::MAX;
        if let Some(part) = self.part {
            stages = part.stages(self.model)?;
            part.record(&mut metadata, self, &tensors);
            let is_last = part.index == part.count;
            carried.retain(|_| is_last);
            tensors.retain(|info| {
                self.model.spec(&info.name).map_or(is_last, |spec| stages.contains(&spec.stage))
            });
            // Each machine measures all the scales, a little differently, and uses its own.
            scales.retain(|name| self.model.spec(name).is_some_and(|spec| stages.contains(&spec.stage)));
        }
        scales.write(&mut metadata);
        let layout = self.layout(&choices, metadata, &tensors, self.split_size)?;
        let shards = if self.format == Format::DenCompat { 1 } else { layout.file_bytes().len() };
        let mut dropped = self.model.dropped.clone();
        dropped.retain(|(_, rule)| self.format != Format::CompressedTensors || !TOWER_RULES.contains(rule));
        let in_fp4 = self.model.specs.iter().zip(&choices).filter(|(_, choice)| choice.fp4_inputs);
        let fp4_share = self.model.share_of(in_fp4.map(|(spec, _)| spec));
        let bytes = layout.bytes();
        let calibrating = Phase::Sampling..=Phase::Training;
        let phases = estimate.costs.phases.iter().filter(|phase| calibrating.contains(&phase.name));
        let seconds = phases.map(|phase| phase.seconds).sum();
        let text = self.calibration.text().filter(|_| method.is_some());
        let calibration = text.map(|text| CalibrationPlan { tokens: text.effort.tokens, seconds });
        let trained_tokens = text.map_or(0, |text| text.effort.for_file(self.model, &choices).trained_tokens);
        Ok((
            Plan {
                choices,
                carried,
                tensors,
                dropped,
                method,
                label: rules.label,
                trained_tokens,
                fp4_share,
                fp4_curve,
                is_guess,
                calibration,
                estimate: estimate.clone(),
                mmproj: None,
                footprint,
                bytes,
                peak_memory: allotment.peak,
                scratch_bytes: allotment.scratch_bytes,
                shards,
                stages,
            },
            layout,
        ))
    }
}
