//! Measures how much KLD each matrix adds under each type.
//!
//! The whole model is rounded, by a pilot if the job calibrates, and then one *band* of like stages at a time is
//! restored. How far that moves the logits is the band's share. It is split among the band's matrices by how far
//! each alone moves its stage's output, and carried over to other types by their error on the weights.
//!
//! FP4 activations are measured the other way round: one band of the source at a time gets them. Their
//! noise changes with the least change upstream, so restoring a band would show the noise of all later ones.

mod bands;
mod noise;
mod probe;

use std::collections::{BTreeMap, HashMap};

use denforge_archs::{Batch, Role, TensorSpec};
use denforge_formats::{Encoding, Result, TensorInfo};
use denforge_kernels::{Activations, Backend, InputRules, cpu};
use denforge_runtime::{Model, Progress, sweep};

use crate::calibration::{Batches, Pilot, tied_head};
use crate::overlay::Replaced;
use crate::texts::{all_embedded_windows, spread};
use crate::tuning::Tuning;
use crate::{CalibrationJob, Choice, Effort, WorkFiles};
pub use bands::bands;
pub use noise::noises;
use probe::Probe;

/// In shorter windows attention seems to matter less than it does.
pub const WINDOW_TOKENS: usize = 384;
const WINDOWS: usize = 4;
/// Values of residual stream that the measurement may hold, over all its trials.
const STREAM_FLOATS: usize = 256 << 20;

/// The type that a matrix is rounded to for the measurement.
pub fn probe_type(spec: &TensorSpec) -> Encoding {
    let columns = spec.shape[spec.shape.len() - 1];
    let fits = |encoding: &Encoding| encoding.row_bytes(columns).is_some();
    [Encoding::Q3_K, Encoding::Q4_0].into_iter().find(fits).unwrap_or(Encoding::Bf16)
}

/// For each of the model's specs, its [`probe_type`] if it is measured, or else its own.
pub fn probe_choices(model: &Model, is_measured: impl Fn(&TensorSpec) -> bool) -> Result<Vec<Choice>> {
    let choice = |spec: &TensorSpec| {
        let stored = model.info(spec)?;
        let source = stored.encoding;
        let encoding = if is_measured(spec) { probe_type(spec) } else { source.canonical() };
        Ok(Choice::new(TensorInfo { encoding, scaled: false, ..stored }, source))
    };
    model.specs.iter().map(choice).collect()
}

/// The place among the model's specs of the matrix that gives the logits.
pub fn head_of(model: &Model) -> Option<usize> {
    tied_head(model).or_else(|| model.specs.iter().position(|spec| spec.role == Role::Head))
}

/// The most that the measurement holds: so many residual streams, of so many tokens.
pub struct SensitivityNeeds {
    pub streams: usize,
    pub tokens: usize,
}

impl SensitivityNeeds {
    pub fn of(model: &Model) -> Self {
        let streams = bands(model).into_iter().max().map_or(0, |last| last + 1) + 3;
        let floats = streams * model.arch.dimensions().stream_width * WINDOW_TOKENS;
        Self { streams, tokens: WINDOW_TOKENS * (STREAM_FLOATS / floats).clamp(1, WINDOWS) }
    }
}

/// How the measured model is calibrated.
#[derive(Clone, Copy)]
pub struct Piloting<'a> {
    /// That of the job itself.
    pub effort: Effort,
    pub experts_at_once: usize,
    /// Gets nameless files, of one stage at a time.
    pub work_files: &'a WorkFiles,
}

/// What a trial does to its band.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// In a model that is rounded to its [`probe_type`]s.
    Restored,
    /// In the source.
    Fp4Inputs,
}

impl Change {
    /// Whether to measure how llama.cpp rounds this matrix's inputs, which depends on the matrix's type.
    pub fn has_input_noise(self, spec: &TensorSpec) -> bool {
        self == Self::Restored && cpu::meets_long_blocks(probe_type(spec))
    }
}

/// What is measured.
pub struct Subject<'a> {
    pub model: &'a Model,
    pub change: Change,
    /// The tensors of each change together.
    pub units: &'a [Vec<&'a TensorSpec>],
    pub piloting: Option<Piloting<'a>>,
}

/// The mean KLD that a unit accounts for.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub of_change: f64,
    /// Of rounding its inputs in blocks of 256, as llama.cpp's CPU does for K and IQ types.
    pub of_long_blocks: f64,
}

/// By the name of each unit's first tensor.
pub fn measure<B: Backend>(
    backend: &B,
    subject: &Subject,
    progress: &dyn Progress,
) -> Result<HashMap<String, Cost>> {
    let Subject { model, change, units, piloting } = *subject;
    // The noise of int8 activations would pass for sensitivity.
    let rules =
        InputRules { follows_marks: change == Change::Fp4Inputs, ..InputRules::fixed(Activations::Int16) };
    let backend = &backend.with_input_rules(rules);
    let mut windows = all_embedded_windows(model, WINDOW_TOKENS)?;
    let length = windows[0].len();
    let scored = spread(&windows, SensitivityNeeds::of(model).tokens / WINDOW_TOKENS);
    let mut batch = Batch::default();
    scored.iter().for_each(|window| batch.push(window, 0));
    // A pilot would flatter the tokens that it has seen.
    windows.retain(|window| !scored.contains(window));
    let piloting = piloting.filter(|_| !windows.is_empty());

    let is_measured = |spec: &TensorSpec| units.iter().flatten().any(|other| other.name == spec.name);
    let choices = probe_choices(model, is_measured)?;
    let windows = piloting.map_or(Vec::new(), |own| spread(&windows, own.effort.of_pilot().tokens / length));
    let batches = Batches::of::<B>(&windows);
    let job = piloting.map(|piloting| piloting.job(model, &windows));
    let mut pilot = match job.as_ref().zip(piloting) {
        Some((job, own)) => Some(Pilot::new(backend, job, &batches, &choices, own.work_files, progress)?),
        None => None,
    };

    let mut probe = Probe { backend, model, batch: &batch, change, units, trials: BTreeMap::new() };
    let bands = bands(model);
    progress.begin("measuring sensitivity", bands.len() as u64 + 1);
    let mut x = sweep::no_input(backend)?;
    for (index, &band) in bands.iter().enumerate() {
        let mut calibrated = Replaced::new();
        if let Some(pilot) = &mut pilot {
            calibrated = pilot.round_stage(&choices)?;
            pilot.advance()?;
        }
        x = probe.advance(index, band, &x, calibrated)?;
        model.release_stage(index);
        progress.step(1)?;
    }

    let head = head_of(model)
        .map(|index| (&model.specs[index], &choices[index]))
        .filter(|(spec, _)| is_measured(spec));
    let calibrated = match pilot.as_mut().zip(head.filter(|(_, choice)| choice.is_searched())) {
        Some((pilot, head)) => pilot.round_head(head)?,
        None => Replaced::new(),
    };
    let costs = probe.finish(&x, head.map(|(spec, _)| spec), calibrated, progress)?;
    progress.step(1)?;
    Ok(costs)
}

impl Piloting<'_> {
    /// What it keeps in memory of its stream and of experts' inputs.
    pub fn held_bytes(model: &Model) -> usize {
        2 * size_of::<f32>() * Tuning::PILOT_TOKENS * model.arch.dimensions().stream_width
    }

    fn job<'a>(&self, model: &'a Model, windows: &'a [Vec<u32>]) -> CalibrationJob<'a> {
        let effort = self.effort.of_pilot();
        CalibrationJob {
            model,
            stages: 0..=usize::MAX,
            windows,
            effort,
            experts_at_once: self.experts_at_once,
            held_bytes: Self::held_bytes(model),
            has_static_scales: false,
        }
    }
}
