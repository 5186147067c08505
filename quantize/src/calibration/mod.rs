//! `--method best`: the source and the partly quantized model run side by side, one stage at a time.

mod statistics;
mod text;

use std::collections::{BTreeMap, HashMap};

use denforge_archs::{Batch, Pass, Role, Stage, Tapped, TensorSpec};
use denforge_formats::{Result, Source, Tensor, invalid};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Progress, sweep};
use faer::MatRef;

use crate::nvfp4::Solver;
use crate::{Choice, encode};
use statistics::Statistics;
pub use text::CalibrationText;

/// The source, with the current stage's finished tensors in place of its own.
struct Overlay<'a> {
    model: &'a Model,
    finished: HashMap<String, Tensor>,
}

impl Source for Overlay<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.finished.get(name).cloned().map_or_else(|| self.model.tensor(name), Ok)
    }
}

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
}

/// Which of its stage's inputs a tensor is calibrated on, if it is.
fn input_of(spec: &TensorSpec, choice: &Choice) -> Option<usize> {
    match spec.role {
        Role::Linear { group } if choice.rounds_to_nvfp4() => Some(group),
        Role::Head if choice.rounds_to_nvfp4() => Some(usize::MAX),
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
    sink: &mut dyn FnMut(&str, &Tensor) -> Result<()>,
) -> Result<()> {
    let batches = sweep::batches(windows);
    let exact = backend.with_activations(Activations::F32);
    // Int8 is what stock runtimes use, so its noise is corrected for too; it is also faster.
    let rounding = backend.with_activations(Activations::Int8);
    let (mut source, mut quantized) = (Side::new(&exact, &batches)?, Side::new(&rounding, &batches)?);
    let calibrated =
        || model.specs.iter().zip(choices).filter(|(spec, choice)| input_of(spec, choice).is_some());
    let last_stage = calibrated().map(|(spec, _)| spec.stage).max().unwrap_or(0);
    progress.begin(
        "quantizing",
        calibrated().map(|(_, choice)| (choice.target.elements() * batches.len()) as u64).sum(),
    );

    for index in 0..model.arch.stage_names().len() {
        let mut overlay = Overlay { model, finished: HashMap::new() };
        let mut groups: BTreeMap<usize, Vec<&Choice>> = BTreeMap::new();
        for (spec, choice) in model.specs.iter().zip(choices).filter(|(spec, _)| spec.stage == index) {
            match input_of(spec, choice) {
                Some(input) => groups.entry(input).or_default().push(choice),
                None => drop(
                    overlay.finished.insert(spec.name.clone(), encode(model.tensor(&spec.name)?, choice)?),
                ),
            }
        }
        let (source_stage, goes_on) = (model.stage(index, &exact)?, index < last_stage);
        for (position, group) in groups.values().enumerate() {
            let weights =
                group.iter().map(|choice| model.tensor(&choice.target.name)).collect::<Result<Vec<_>>>()?;
            let (name, stage) = (&group[0].target.name, model.arch.stage(index, &rounding, &overlay)?);
            let mut statistics = Statistics::new(&exact, &weights)?;
            for batch in batches.iter().enumerate() {
                let expected =
                    source.tap(&*source_stage, batch, name, goes_on && position + 1 == groups.len())?;
                statistics.add(expected, quantized.tap(&*stage, batch, name, false)?)?;
                progress.advance(group.iter().map(|choice| choice.target.elements() as u64).sum());
            }
            overlay.finished.extend(encode_group(backend, group, &weights, statistics, progress)?);
        }
        overlay.finished.iter().try_for_each(|(name, tensor)| sink(name, tensor))?;
        if goes_on {
            if groups.is_empty() {
                source.advance(&*source_stage, &batches)?;
            }
            quantized.advance(&*model.arch.stage(index, &rounding, &overlay)?, &batches)?;
        }
    }
    Ok(())
}

fn encode_group<B: Backend>(
    backend: &B,
    group: &[&Choice],
    weights: &[Tensor],
    statistics: Statistics<B>,
    progress: &dyn Progress,
) -> Result<Vec<(String, Tensor)>> {
    let (inputs, (gram, drifts)) = (weights[0].columns(), statistics.finish()?);
    let solver = Solver::new(MatRef::from_row_major_slice(&backend.download(&gram)?, inputs, inputs));
    let encode_one = |((choice, weight), drift): ((&&Choice, &Tensor), B::Buf)| {
        let (name, drift) = (&choice.target.name, backend.download(&drift)?);
        let encoded = match &solver {
            Some(solver) if drift.iter().all(|value| value.is_finite()) => solver.encode(
                weight,
                MatRef::from_row_major_slice(&drift, inputs, weight.rows()),
                choice.target.scaled,
            ),
            _ => {
                progress.warn(&format!(
                    "{name}: calibration gave it no usable input, so it is rounded without data"
                ));
                encode(weight.clone(), choice)
            }
        };
        Ok((name.clone(), encoded?))
    };
    group.iter().zip(weights).zip(drifts).map(encode_one).collect()
}
