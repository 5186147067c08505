//! The model writes calibration text. It does so in plain NVFP4, which is faster and smaller.

use std::ops::Range;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Encoding, Result, TensorInfo};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::decoder::{Decoder, Seat};
use denforge_runtime::sweep::{self, Head};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress};

use super::openings::openings;
use crate::overlay::Overlay;
use crate::tuning::Tuning;
use crate::{Choice, WorkFiles};

/// Short runs from many starts cover more subjects than a few long ones.
pub const RUN_TOKENS: usize = 128;
const SEED: u64 = 0x6465_6E66;
/// With fewer, products take another kernel, whose last bits differ.
const MIN_RUNS: usize = 16;
const MAX_RUNS: usize = 1024;
/// So many tokens for each matrix keep a CPU busy.
const BUSY_TOKENS: f64 = 128.0;
/// The caches of the runs may take this much, or a quarter as much as the weights.
const STATE_BYTES: usize = 1536 << 20;
/// More weights than this are mapped again at each step. From the file cache, that costs little beside the step.
const KEPT_BYTES: usize = 2 << 30;

/// What sampling takes, in bytes.
pub struct SamplingNeeds {
    /// Each stage's weights. They lie on disk.
    pub stages: Vec<usize>,
    pub for_each_run: usize,
    /// The fewest and the most runs to sample together on a CPU.
    pub runs: [usize; 2],
}

/// What there is memory for. A card goes by its own.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub runs: usize,
    /// The bytes of weights that stay loaded from step to step.
    pub kept_bytes: usize,
}

impl SamplingNeeds {
    pub fn of(model: &Model, tokens: usize) -> Self {
        let mut stages = vec![0; 1 + sweep::steps_per_token(model) as usize];
        let mut least_share = 1.0_f64;
        let is_loaded = |spec: &&TensorSpec| spec.stage != TensorSpec::DRAFT && spec.role != Role::Table;
        for spec in model.specs.iter().filter(is_loaded) {
            let held = stand_in(model, spec).map(|choice| choice.target).or(model.info(spec).ok());
            stages[spec.stage] += held.and_then(|info| info.byte_len().ok()).unwrap_or(0);
            least_share = least_share.min(model.arch.share_of_tokens(spec));
        }
        let floats = model.arch.state_floats(RUN_TOKENS) + 2 * model.arch.dimensions().vocabulary;
        let for_each_run = size_of::<f32>() * floats;
        let affordable = STATE_BYTES.max(stages.iter().sum::<usize>() / 4) / for_each_run;
        let most = affordable.min((BUSY_TOKENS / least_share) as usize).clamp(MIN_RUNS / 2, MAX_RUNS);
        // Groups of up to so many have at least `MIN_RUNS`, so a limit on memory does not change the kernel.
        let fewest = most.min(2 * MIN_RUNS - 1);
        let runs = [fewest, most].map(|runs| runs.min(tokens.div_ceil(RUN_TOKENS)));
        Self { stages, for_each_run, runs }
    }

    pub fn weights(&self) -> usize {
        self.stages.iter().sum()
    }

    /// The most weights that a CPU keeps mapped.
    pub fn keepable(&self) -> usize {
        if self.weights() <= KEPT_BYTES { self.weights() } else { 0 }
    }

    /// What passes through memory beside the kept stages: a head, which may be the embedding, and a layer.
    pub fn passing(&self) -> usize {
        let [first, layers @ .., last] = &self.stages[..] else { return 0 };
        first.max(last) + layers.iter().max().unwrap_or(&0)
    }

    fn on_cpu(&self, sampling: Sampling) -> Seating {
        Seating { seats: Seat::on_cpu(&self.stages, sampling.kept_bytes), runs: sampling.runs }
    }

    pub(super) fn on_card(&self, free: usize) -> Seating {
        let (seats, for_caches) = Seat::on_card(&self.stages, free);
        Seating { seats, runs: (for_caches / self.for_each_run).clamp(1, MAX_RUNS) }
    }
}

pub(super) struct Seating {
    /// One for each stage but the head.
    pub seats: Vec<Seat>,
    /// The most that are sampled together.
    pub runs: usize,
}

/// What the writer keeps on disk in place of a tensor: a smaller one, or one that is slow to load.
fn stand_in(model: &Model, spec: &TensorSpec) -> Option<Choice> {
    let is_loaded = spec.stage < sweep::steps_per_token(model) as usize && spec.role != Role::Table;
    let stored = model.info(spec).ok().filter(|_| is_loaded)?;
    let source = stored.encoding;
    let shrinks =
        spec.takes_scale && source.bits() >= 8.0 && Encoding::NVFP4.row_bytes(stored.columns()).is_some();
    let target =
        if shrinks { TensorInfo { encoding: Encoding::NVFP4, scaled: true, ..stored } } else { stored };
    (shrinks || model.is_copied(spec)).then(|| Choice::new(target, source))
}

/// Cuts runs into as few even groups of up to `most` as will do.
fn groups(runs: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = runs.div_ceil(most.max(1));
    (0..count).map(move |group| group * runs / count..(group + 1) * runs / count)
}

/// `wanted` is a stretch of an endless text, whose start sets the seeds. Each run has its own, so it does not matter
/// which are sampled together.
pub fn write<B: Backend>(
    backend: &B,
    model: &Model,
    tokenizer: &Tokenizer,
    wanted: Range<usize>,
    sampling: Sampling,
    work_files: &WorkFiles,
    progress: &dyn Progress,
) -> Result<Vec<u32>> {
    let count = wanted.len();
    let seed = SEED + wanted.start as u64;
    if count == 0 {
        return Ok(Vec::new());
    }
    let starts = openings(tokenizer, count.div_ceil(RUN_TOKENS), seed)?;
    progress.begin("writing calibration text", (starts.len() * (RUN_TOKENS - 1)) as u64);

    let needs = SamplingNeeds::of(model, count);
    let free = backend.usage()?.free_bytes;
    let seating = free.map_or_else(|| needs.on_cpu(sampling), |free| needs.on_card(free as usize));
    let mut weights = Overlay::of(model);
    for (spec, choice) in model.specs.iter().filter_map(|spec| Some((spec, stand_in(model, spec)?))) {
        weights.encode(spec, &choice, progress, work_files)?;
    }
    let backend = &backend.with_activations(Activations::Rough);
    let mut decoder = Decoder::new(backend, &weights, &seating.seats)?;
    let head = Head::load(backend, model)?;
    let mut tokens = Vec::new();
    for group in groups(starts.len(), seating.runs) {
        decoder.restart(vec![RUN_TOKENS; group.len()]);
        if let Some(leading) = tokenizer.leading_token() {
            decoder.step(&vec![leading; group.len()])?;
        }
        let rows = Vec::from_iter(0..group.len());
        let mut runs = starts[group.clone()].to_vec();
        for step in 0..RUN_TOKENS - 1 {
            let hidden = decoder.step(&runs.iter().map(|run| run[step]).collect::<Vec<_>>())?;
            let seeds: Vec<_> = group.clone().map(|run| seed + (run * RUN_TOKENS + step) as u64).collect();
            let drawn = backend.draw_tokens(&head.logits(&hidden, &rows)?, Tuning::TOP_P, &seeds)?;
            let past_opening = runs.iter_mut().zip(drawn).filter(|(run, _)| run.len() == step + 1);
            past_opening.for_each(|(run, next)| run.push(next));
            progress.step(runs.len() as u64)?;
        }
        // The line break moves to the end, so that windows start on tokens of all sorts.
        tokens.extend(runs.iter().flat_map(|run| run[1..RUN_TOKENS].iter().chain(&run[..1])));
    }
    model.specs.iter().for_each(|spec| model.release(spec));
    tokens.truncate(count);
    Ok(tokens)
}
