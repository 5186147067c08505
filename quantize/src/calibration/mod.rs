//! `--method best`: the source and the partly quantized model run side by side, one stage at a time.

mod cost;
mod decoder;
mod group;
mod members;
mod openings;
mod routed;
mod statistics;
mod stream;
mod text;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Result, Source, Tensor};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Progress, sweep};

use crate::overlay::Overlay;
use crate::{Choice, WorkFiles};
pub use cost::estimate_seconds;
pub use group::Coverage;
use group::Group;
use members::Members;
pub use routed::ROWS_PER_PRODUCT;
use stream::ResidualStream;
pub use text::CalibrationText;
pub use writer::{Sampling, SamplingNeeds};

/// Probes concern one head at a time, for which few tokens are enough.
const PROBED_BATCHES: usize = 4;

/// Where encoded tensors go.
pub trait Output {
    fn put(&mut self, name: &str, rows: &Tensor) -> Result<()>;
    /// Whether it holds the whole tensor, from this run or an earlier one.
    fn has(&self, name: &str) -> bool;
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

/// The record of a finished stage: the coverage up to it.
fn record_name(stage: usize) -> String {
    format!("stage-{stage}")
}

/// What is to be calibrated, and on what.
pub struct CalibrationJob<'a> {
    pub model: &'a Model,
    /// One for each of the model's specs.
    pub choices: &'a [Choice],
    pub stages: RangeInclusive<usize>,
    pub windows: &'a [Vec<u32>],
    pub work_files: &'a WorkFiles,
    /// How many experts there is memory to solve side by side.
    pub experts_at_once: usize,
}

/// Puts out the tensors of the job's stages, up to the last that calibration bears on. It goes on after the
/// last stage that an earlier run finished with the same work files and `output`.
pub fn encode_calibrated<B: Backend>(
    backend: &B,
    job: CalibrationJob,
    progress: &dyn Progress,
    output: &mut dyn Output,
) -> Result<Vec<Coverage>> {
    let CalibrationJob { model, choices, stages, windows, work_files, experts_at_once } = job;
    let batches = sweep::batches(windows);
    let fine = backend.with_activations(Activations::Int16);
    // Int8 is what stock runtimes use, so its noise is corrected for too; it is also faster.
    let rounding = backend.with_activations(Activations::Int8);
    let source = ResidualStream { backend: &fine, work_files, batches: &batches, name: "source" };
    let quantized = ResidualStream { backend: &rounding, name: "quantized", ..source };
    let own = || model.specs.iter().zip(choices).filter(|(spec, _)| stages.contains(&spec.stage));
    let calibrated = || own().filter(|(spec, choice)| input_of(spec, choice).is_some());
    let Some(last_stage) = calibrated().map(|(spec, _)| spec.stage).max() else { return Ok(Vec::new()) };

    let recall = |done: usize| {
        let coverage: Vec<Coverage> = work_files.recall(&record_name(done))?;
        let is_written = own().all(|(spec, _)| spec.stage > done || output.has(&spec.name));
        let can_go_on = done == last_stage || (source.has(done + 1) && quantized.has(done + 1));
        (is_written && can_go_on).then_some((done + 1, coverage))
    };
    let resumed = (*stages.start()..=last_stage).rev().find_map(recall);
    if resumed.is_none() && *stages.start() > 0 {
        // The stages before these are rounded elsewhere, so their error cannot be corrected for.
        progress.begin("running earlier blocks", *stages.start() as u64);
        for index in 0..*stages.start() {
            source.advance(index, &*model.stage(index, &fine)?)?;
            source.discard(index);
            model.release_stage(index);
            progress.step(1)?;
        }
        quantized.copy(&source, *stages.start())?;
    }
    let (first_stage, mut coverage) = resumed.unwrap_or((*stages.start(), Vec::new()));
    let left = calibrated().filter(|(spec, _)| spec.stage >= first_stage);
    progress
        .begin("quantizing", left.map(|(_, choice)| (choice.target.elements() * batches.len()) as u64).sum());

    for index in first_stage..=last_stage {
        let mut overlay = Overlay { model, finished: HashMap::new() };
        let mut groups: BTreeMap<usize, Vec<(&TensorSpec, &Choice)>> = BTreeMap::new();
        for (spec, choice) in own().filter(|(spec, _)| spec.stage == index) {
            match input_of(spec, choice) {
                Some(input) => groups.entry(input).or_default().push((spec, choice)),
                None => overlay.encode(spec, choice, progress, Some(work_files))?,
            }
        }
        let source_stage = model.stage(index, &fine)?;
        let goes_on = index < last_stage;
        // The weight of the stage's last layer and its multiplier, if it adds to the stream.
        let mut last_layer = None;
        for (position, members) in groups.values().enumerate() {
            let name = &members[0].0.name;
            let stage = model.arch.stage(index, &rounding, &overlay)?;
            let advances = goes_on && position + 1 == groups.len();
            let mut probed = Members::new(model, members);
            // Attention's layers come first in their stage. To ask a later group would run most of it again.
            if position == 0 {
                for number in (0..batches.len()).step_by(batches.len().div_ceil(PROBED_BATCHES).max(1)) {
                    let probes = source.probes(index, number, &*source_stage, name)?;
                    probes.into_iter().for_each(|probes| probed.add_probes(probes));
                }
            }
            let mut group = Group::new(&fine, work_files, probed)?;
            for (number, batch) in batches.iter().enumerate() {
                let expected = source.tap(index, number, &*source_stage, name, advances)?;
                let found = quantized.tap(index, number, &*stage, name, false)?;
                group.add(expected, &found, batch)?;
                if advances && let Some(scale) = quantized.keep_last_tap(number, &found)? {
                    last_layer = Some((name, scale));
                }
                progress.step(members.iter().map(|(_, choice)| choice.target.elements() as u64).sum())?;
            }
            let names = members.iter().map(|(spec, _)| spec.name.clone());
            overlay.finished.extend(names.zip(group.encode(experts_at_once, progress, &mut coverage)?));
        }
        for (name, parts) in &overlay.finished {
            if !output.has(name) {
                parts.iter().try_for_each(|part| output.put(name, part))?;
            }
        }
        if goes_on {
            if groups.is_empty() {
                source.advance(index, &*source_stage)?;
            }
            let stage = model.arch.stage(index, &rounding, &overlay)?;
            match last_layer {
                Some((name, scale)) => {
                    quantized.advance_from_last_taps(index, &*stage, overlay.tensor(name)?, scale)?
                }
                None => quantized.advance(index, &*stage)?,
            }
        }
        work_files.remember(&record_name(index), &coverage)?;
        [&source, &quantized].iter().for_each(|stream| stream.discard(index));
        index.checked_sub(1).inspect(|&before| work_files.discard(&record_name(before)));
        model.release_stage(index);
    }
    Ok(coverage)
}
