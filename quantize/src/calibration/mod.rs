//! `--method best`: the source and the partly quantized model run side by side, one stage at a time.

mod group;
mod routed;
mod statistics;
mod text;
mod writer;

use std::collections::{BTreeMap, HashMap};

use denforge_archs::{Batch, Pass, Role, Stage, Tapped, TensorSpec};
use denforge_formats::{Result, Source, Tensor, invalid};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Progress, sweep};

use crate::encode::Sink;
use crate::overlay::Overlay;
use crate::{Choice, encode_parts};
use group::Group;
pub use group::{Coverage, MIN_TOKENS};
pub use text::{CalibrationText, embedded_text};

/// One model's residual stream, for each batch, at the start of the current stage.
struct Side<'a, B: Backend> {
    backend: &'a B,
    streams: Vec<B::Buf>,
}

impl<'a, B: Backend> Side<'a, B> {
    fn new(backend: &'a B, batches: &[Batch]) -> Result<Self> {
        let streams = batches.iter().map(|_| sweep::no_input(backend)).collect::<Result<_>>()?;
        Ok(Self { backend, streams })
    }

    /// What the layer with this weight is given. With `advance`, the stream also moves past the stage.
    fn tap(
        &mut self,
        stage: &dyn Stage<B>,
        (index, batch): (usize, &Batch),
        weight: &str,
        advance: bool,
    ) -> Result<Tapped<B>> {
        let mut pass = Pass::new(self.backend, batch).tapping(weight, !advance);
        if let Some(out) = pass.run_fresh(stage, self.backend.copy(&self.streams[index])?)? {
            self.streams[index] = out;
        }
        pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {weight}"))
    }

    fn advance(&mut self, stage: &dyn Stage<B>, batches: &[Batch]) -> Result<()> {
        let step = |(x, batch)| sweep::forward(self.backend, stage, batch, x);
        self.streams =
            std::mem::take(&mut self.streams).into_iter().zip(batches).map(step).collect::<Result<_>>()?;
        Ok(())
    }

    /// Advances from what a layer was given for each batch, without running the stage again. That works
    /// if the stage ends by adding the layer's product to the stream, which the first batch shows.
    fn resume(
        &mut self,
        stage: &dyn Stage<B>,
        batches: &[Batch],
        weight: Tensor,
        taps: Vec<Tapped<B>>,
    ) -> Result<()> {
        let (backend, weight) = (self.backend, self.backend.matrix(weight)?);
        let finish = |Tapped { input, stream, .. }| {
            let mut stream = stream.ok_or_else(|| invalid!("a layer does not always add to the stream"))?;
            backend.add(&mut stream, &backend.matmul(&input, [&weight])?[0], 1.0)?;
            Ok(stream)
        };
        let streams = taps.into_iter().map(finish).collect::<Result<Vec<_>>>()?;
        let whole = sweep::forward(backend, stage, &batches[0], backend.copy(&self.streams[0])?)?;
        if backend.download(&whole)? != backend.download(&streams[0])? {
            return self.advance(stage, batches);
        }
        self.streams = streams;
        Ok(())
    }
}

/// Which of its stage's inputs a tensor is calibrated on, if it is.
fn input_of(spec: &TensorSpec, choice: &Choice) -> Option<usize> {
    match spec.role {
        _ if !choice.is_searched() || spec.stage == TensorSpec::DRAFT => None,
        Role::Linear { group } | Role::Experts { group } | Role::Grouped { group, .. } => Some(group),
        Role::Head => Some(usize::MAX),
        _ => None,
    }
}

/// Hands `sink` every tensor in its chosen type. `choices` matches the model's specs.
pub fn encode_calibrated<B: Backend>(
    backend: &B,
    model: &Model,
    choices: &[Choice],
    windows: &[Vec<u32>],
    progress: &dyn Progress,
    sink: &mut Sink,
) -> Result<Vec<Coverage>> {
    let batches = sweep::batches(windows);
    let fine = backend.with_activations(Activations::Int16);
    // Int8 is what stock runtimes use, so its noise is corrected for too; it is also faster.
    let rounding = backend.with_activations(Activations::Int8);
    let (mut source, mut quantized) = (Side::new(&fine, &batches)?, Side::new(&rounding, &batches)?);
    let calibrated =
        || model.specs.iter().zip(choices).filter(|(spec, choice)| input_of(spec, choice).is_some());
    let last_stage = calibrated().map(|(spec, _)| spec.stage).max().unwrap_or(0);
    progress.begin(
        "quantizing",
        calibrated().map(|(_, choice)| (choice.target.elements() * batches.len()) as u64).sum(),
    );

    let in_stage = |index| model.specs.iter().zip(choices).filter(move |(spec, _)| spec.stage == index);
    let mut coverage = Vec::new();
    for index in 0..=last_stage {
        let mut overlay = Overlay { model, finished: HashMap::new() };
        let mut groups: BTreeMap<usize, Vec<(&TensorSpec, &Choice)>> = BTreeMap::new();
        for (spec, choice) in in_stage(index) {
            match input_of(spec, choice) {
                Some(input) => groups.entry(input).or_default().push((spec, choice)),
                None => overlay.encode(spec, choice, progress)?,
            }
        }
        let (source_stage, goes_on) = (model.stage(index, &fine)?, index < last_stage);
        // The weight of the stage's last layer and its inputs, if it adds to the stream.
        let (mut last_layer, mut last_taps) = (None, Vec::new());
        for (position, members) in groups.values().enumerate() {
            let (name, stage) = (&members[0].0.name, model.arch.stage(index, &rounding, &overlay)?);
            let mut group = Group::new(&fine, model, members)?;
            let advances = goes_on && position + 1 == groups.len();
            for batch in batches.iter().enumerate() {
                let expected = source.tap(&*source_stage, batch, name, advances)?;
                let found = quantized.tap(&*stage, batch, name, false)?;
                group.add(expected, &found, batch.1)?;
                if advances && found.stream.is_some() {
                    last_layer = Some(name);
                    last_taps.push(found);
                }
                progress.advance(members.iter().map(|(_, choice)| choice.target.elements() as u64).sum());
            }
            let names = members.iter().map(|(spec, _)| spec.name.clone());
            overlay.finished.extend(names.zip(group.encode(progress, &mut coverage)?));
        }
        for (name, parts) in &overlay.finished {
            parts.iter().try_for_each(|part| sink(name, part))?;
        }
        if goes_on {
            if groups.is_empty() {
                source.advance(&*source_stage, &batches)?;
            }
            let stage = model.arch.stage(index, &rounding, &overlay)?;
            match last_layer {
                Some(name) => quantized.resume(&*stage, &batches, overlay.tensor(name)?, last_taps)?,
                None => quantized.advance(&*stage, &batches)?,
            }
        }
        model.release_stage(index);
    }
    for (spec, choice) in model.specs.iter().zip(choices).filter(|(spec, _)| spec.stage > last_stage) {
        encode_parts(model, spec, choice, None, progress, sink)?;
    }
    Ok(coverage)
}
