//! Measures how much KLD each matrix adds under each type.
//!
//! The whole model is rounded, by a pilot if the job calibrates, and the [`probe`] restores one matrix at a time.
//! [`gradients`] tell what KLD that change of its stage's output stands for, and the [`noise`] of each type carries
//! it over to other types. Where a model has no backward pass, [`trials`] stand in for the gradients.
//!
//! FP4 activations are measured by trials, and the other way round: one band of the source at a time gets them.
//! Their noise changes with the least change upstream, so restoring a band would show the noise of all later ones.

mod bands;
mod gradients;
mod lattices;
mod noise;
mod probe;
mod trials;

use std::collections::{BTreeMap, HashSet};

use denforge_archs::{Batch, Role, TensorSpec};
use denforge_formats::{Encoding, Result, TensorInfo};
use denforge_kernels::{Activations, Backend, InputRules, cpu};
use denforge_runtime::{Model, Progress, sweep};

use crate::calibration::{Batches, Pilot, tied_head};
use crate::texts::{all_embedded_windows, spread};
use crate::tuning::Tuning;
use crate::{CalibrationJob, Choice, Effort, WorkFiles};
pub use bands::bands;
use gradients::Gradients;
pub use lattices::{PROBED_LATTICE, has_huge_inputs, is_lattice};
pub use noise::noises;
use probe::{Judge, Probe, Rounded};
use trials::Trials;

/// Values of residual stream that the measurement may hold, over all its trials.
const STREAM_FLOATS: usize = 256 << 20;

/// The type that a matrix is rounded to for the measurement.
pub fn probe_type(spec: &TensorSpec) -> Encoding {
    let columns = spec.shape[spec.shape.len() - 1];
    let fits = |encoding: &Encoding| encoding.row_bytes(columns).is_some();
    [Encoding::Q3_K, Encoding::Q4_0].into_iter().find(fits).unwrap_or(Encoding::Bf16)
}

/// For each of the model's specs, the type that `type_of` gives, or else its own.
pub fn probe_choices(
    model: &Model,
    type_of: impl Fn(&TensorSpec) -> Option<Encoding>,
) -> Result<Vec<Choice>> {
    let choice = |spec: &TensorSpec| {
        let stored = model.info(spec)?;
        let source = stored.encoding;
        let encoding = type_of(spec).unwrap_or(source.canonical());
        Ok(Choice::new(TensorInfo { encoding, scaled: false, ..stored }, source))
    };
    model.specs.iter().map(choice).collect()
}

/// The place among the model's specs of the matrix that gives the logits.
pub fn head_of(model: &Model) -> Option<usize> {
    tied_head(model).or_else(|| model.specs.iter().position(|spec| spec.role == Role::Head))
}

/// The text that is measured on. In shorter windows attention seems to matter less than it does.
#[derive(Clone, Copy)]
pub struct Windows {
    pub tokens: usize,
    most: usize,
    /// Of so many tokens one is not scored, at each window's start.
    unscored_one_in: usize,
}

impl Windows {
    const FOR_TRIALS: Self = Self { tokens: 384, most: 4, unscored_one_in: 2 };
    /// Gradients are random draws, so they need more tokens.
    const FOR_GRADIENTS: Self = Self { tokens: 512, most: 5, unscored_one_in: 4 };

    pub fn of(model: &Model, change: Change) -> Self {
        if change.has_gradients(model) { Self::FOR_GRADIENTS } else { Self::FOR_TRIALS }
    }

    /// Attention counts for more the further it can look. The rows that are left out still act through it.
    fn scored_rows(self, batch: &Batch) -> Vec<usize> {
        batch
            .runs()
            .flat_map(|run| run.rows.start + run.rows.len() / self.unscored_one_in..run.rows.end)
            .collect()
    }

    pub fn scored_share(self) -> f64 {
        1.0 - 1.0 / self.unscored_one_in as f64
    }
}

/// The most that the measurement holds: so many residual streams, of so many tokens.
pub struct SensitivityNeeds {
    pub streams: usize,
    pub tokens: usize,
    /// The most tokens that are on a tape at once.
    pub taped_tokens: usize,
    pub disk_bytes: usize,
}

impl SensitivityNeeds {
    pub fn of(model: &Model, change: Change) -> Self {
        const OF_PROBE: usize = 3;
        let width = model.arch.dimensions().stream_width;
        let Windows { tokens, most, .. } = Windows::of(model, change);
        let tokens_of = |streams: usize| tokens * (STREAM_FLOATS / (streams * width * tokens)).clamp(1, most);
        if change.has_gradients(model) {
            let tokens = tokens_of(OF_PROBE);
            let disk_bytes = Gradients::disk_bytes(model, tokens);
            return Self {
                streams: OF_PROBE,
                tokens,
                taped_tokens: tokens.min(sweep::CHUNK_TOKENS),
                disk_bytes,
            };
        }
        let streams = bands(model).into_iter().max().map_or(0, |last| last + 1) + OF_PROBE;
        Self { streams, tokens: tokens_of(streams), taped_tokens: 0, disk_bytes: 0 }
    }
}

/// How the measured model is calibrated.
#[derive(Clone, Copy)]
pub struct Piloting {
    /// That of the job itself.
    pub effort: Effort,
    pub experts_at_once: usize,
}

/// What is done to each unit.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// In a model that is rounded to its [`probe_type`]s.
    Restored,
    /// In the source.
    Fp4Inputs,
}

impl Change {
    /// If not, it is measured by trials.
    pub fn has_gradients(self, model: &Model) -> bool {
        self == Self::Restored && model.arch.has_one_stream()
    }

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
    pub piloting: Option<Piloting>,
    /// For the nameless files of a pilot and of gradients. Trials need none.
    pub work_files: Option<&'a WorkFiles>,
}

/// The mean KLD that a unit accounts for.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub of_change: f64,
    /// Of [`PROBED_LATTICE`] in place of its [`probe_type`], where that is measured.
    pub of_lattice: Option<f64>,
    /// Of rounding its inputs in blocks of 256, as llama.cpp's CPU does for K and IQ types.
    pub of_long_blocks: f64,
}

impl Cost {
    fn times(self, factor: f64) -> Self {
        Self {
            of_change: factor * self.of_change,
            of_lattice: self.of_lattice.map(|cost| factor * cost),
            of_long_blocks: factor * self.of_long_blocks,
        }
    }

    fn add(&mut self, other: Self) {
        self.of_change += other.of_change;
        self.of_lattice = self.of_lattice.into_iter().chain(other.of_lattice).reduce(|a, b| a + b);
        self.of_long_blocks += other.of_long_blocks;
    }
}

/// By the name of each unit's first tensor.
pub type Costs = BTreeMap<String, Cost>;

pub fn measure<B: Backend>(backend: &B, subject: &Subject, progress: &dyn Progress) -> Result<Costs> {
    let Subject { model, change, units, piloting, work_files } = *subject;
    // The noise of int8 activations would pass for sensitivity.
    let rules =
        InputRules { follows_marks: change == Change::Fp4Inputs, ..InputRules::fixed(Activations::Int16) };
    let backend = &backend.with_input_rules(rules);
    let window_tokens = Windows::of(model, change).tokens;
    let mut windows = all_embedded_windows(model, window_tokens)?;
    let length = windows[0].len();
    let scored = spread(&windows, SensitivityNeeds::of(model, change).tokens / window_tokens);
    let mut batch = Batch::default();
    scored.iter().for_each(|window| batch.push(window, 0));
    // A pilot would flatter the tokens that it has seen.
    windows.retain(|window| !scored.contains(window));
    let piloting = piloting.filter(|_| !windows.is_empty());

    let is_measured = |spec: &TensorSpec| units.iter().flatten().any(|other| other.name == spec.name);
    let doubtful = &match change {
        Change::Restored => lattices::doubtful(model, &units.concat())?,
        Change::Fp4Inputs => HashSet::new(),
    };
    let usual = probe_choices(model, |spec| is_measured(spec).then(|| probe_type(spec)))?;
    let lattices = probe_choices(model, |spec| doubtful.contains(&spec.name).then_some(PROBED_LATTICE))?;
    let choices = [&usual[..], &lattices[..]];
    let windows = piloting.map_or(Vec::new(), |own| spread(&windows, own.effort.of_pilot().tokens / length));
    let batches = Batches::of::<B>(&windows);
    let job = piloting.map(|piloting| piloting.job(model, &windows));

    let stages = sweep::steps_per_token(model);
    let has_gradients = change.has_gradients(model);
    progress.begin("measuring sensitivity", if has_gradients { 3 * stages + 1 } else { stages + 1 });
    let judge = if let Some(work_files) = work_files.filter(|_| has_gradients) {
        let rough = &backend.with_activations(Activations::Rough);
        let gradients = Gradients::of(rough, model, &sweep::batches(&scored), work_files, progress)?;
        Judge::Gradients(gradients, Costs::new())
    } else {
        Judge::Trials(Trials::new(backend, model, &batch))
    };
    let mut probe = Probe { backend, model, batch: &batch, change, units, doubtful, judge };
    let mut pilot = match job.as_ref().zip(work_files) {
        Some((job, work_files)) => Some(Pilot::new(backend, job, &batches, &choices, work_files, progress)?),
        None => None,
    };
    let mut x = sweep::no_input(backend)?;
    for index in 0..stages as usize {
        let mut calibrated = Rounded::default();
        if let Some(pilot) = &mut pilot {
            [calibrated.usual, calibrated.lattices] = pilot.round_stage(choices)?;
            pilot.advance()?;
        }
        x = probe.advance(index, &x, calibrated)?;
        model.release_stage(index);
        progress.step(1)?;
    }

    let head = head_of(model).filter(|&index| is_measured(&model.specs[index]));
    let mut calibrated = Rounded::default();
    if let Some((pilot, head)) = pilot.as_mut().zip(head) {
        [calibrated.usual, calibrated.lattices] = pilot.round_head(head, choices)?;
    }
    let costs = probe.finish(&x, head.map(|index| &model.specs[index]), calibrated, progress)?;
    progress.step(1)?;
    Ok(costs)
}

impl Piloting {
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
