//! The model writes calibration text. It does so in plain NVFP4, which is faster and fits in memory.

use std::collections::HashMap;
use std::ops::Range;

use denforge_archs::TensorSpec;
use denforge_formats::{Encoding, Error, Result, TensorInfo};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::tokenizer::Tokenizer;
use denforge_runtime::{Model, Progress, Sampler, Session};
use rayon::prelude::*;

use super::openings::openings;
use crate::overlay::Overlay;
use crate::{Choice, WorkFiles};

/// Short runs from many starts cover more subjects than a few long ones.
pub const RUN_TOKENS: usize = 128;
/// Any hotter, and a run soon turns into gibberish, which leaves much of the model idle.
const TEMPERATURE: f32 = 1.0;
const TOP_P: f32 = 0.99;
const SEED: u64 = 0x6465_6E66;
/// Values of cache that the runs sampled together may hold.
const STATE_FLOATS: usize = 384 << 20;

pub fn runs_together(model: &Model) -> usize {
    (STATE_FLOATS / model.arch.state_floats(RUN_TOKENS)).clamp(8, 128)
}

/// How the writer holds a tensor, unless it is as the source does.
fn shrunk(model: &Model, spec: &TensorSpec) -> Option<Choice> {
    let stored = model.info(spec).ok()?;
    let shrinks = spec.takes_scale
        && spec.stage < denforge_runtime::sweep::steps_per_token(model) as usize
        && stored.encoding.bits() >= 8.0
        && Encoding::NVFP4.row_bytes(stored.columns()).is_some();
    let source = stored.encoding;
    let target = TensorInfo { encoding: Encoding::NVFP4, scaled: true, ..stored };
    shrinks.then_some(Choice { target, source, instead_of: None, shared_peaks: Vec::new() })
}

/// With fewer, products take another kernel, whose last bits differ.
pub const MIN_RUNS: usize = 16;

/// The weights that writing maps, and the memory that it holds for each run.
pub fn bytes_held(model: &Model) -> (usize, usize) {
    let bytes =
        |spec| shrunk(model, spec).map(|choice| choice.target).or(model.info(spec).ok())?.byte_len().ok();
    let for_each_run = model.arch.state_floats(RUN_TOKENS) + 2 * model.arch.dimensions().vocabulary;
    (model.specs.iter().filter_map(bytes).sum(), 4 * for_each_run)
}

fn shrink<'a>(model: &'a Model, work_files: &WorkFiles, progress: &dyn Progress) -> Result<Overlay<'a>> {
    let mut overlay = Overlay { model, finished: HashMap::new() };
    for (spec, choice) in model.specs.iter().filter_map(|spec| Some((spec, shrunk(model, spec)?))) {
        overlay.encode(spec, &choice, progress, Some(work_files))?;
    }
    Ok(overlay)
}

/// Cuts runs into as few groups of about `most` as will do, with at least [`MIN_RUNS`] in each.
fn groups(runs: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = runs.div_ceil(most.max(1)).min(runs / MIN_RUNS).max(1);
    (0..count).map(move |group| group * runs / count..(group + 1) * runs / count)
}

/// The text does not depend on `most_runs`, which bounds the runs that are sampled together.
pub fn write<B: Backend>(
    backend: &B,
    model: &Model,
    tokenizer: &Tokenizer,
    count: usize,
    most_runs: usize,
    work_files: &WorkFiles,
    progress: &dyn Progress,
) -> Result<Vec<u32>> {
    let dimensions = model.arch.dimensions();
    let starts = openings(tokenizer, count.div_ceil(RUN_TOKENS), SEED)?;

    progress.begin("writing calibration text", (starts.len() * (RUN_TOKENS - 1)) as u64);

    let backend = &backend.with_activations(Activations::Int8);
    let session = Session::load_from(backend, model, &shrink(model, work_files, progress)?)?;
    let mut tokens = Vec::new();
    let together = runs_together(model);
    let batches = starts.chunks(together).enumerate().flat_map(|(batch, starts)| {
        let seed = SEED + (batch * together * RUN_TOKENS) as u64;
        groups(starts.len(), most_runs).map(move |group| (seed + group.start as u64, &starts[group]))
    });
    for (first_seed, starts) in batches {
        let mut sequences =
            starts.iter().map(|_| session.sequence(RUN_TOKENS)).collect::<Result<Vec<_>>>()?;
        if let Some(leading) = tokenizer.leading_token() {
            session.step(&mut sequences, &vec![leading; starts.len()])?;
        }
        let mut runs: Vec<_> = (first_seed..)
            .zip(starts)
            .map(|(seed, start)| (Sampler::new(TEMPERATURE, TOP_P, seed), start.clone()))
            .collect();
        for step in 0..RUN_TOKENS - 1 {
            let logits =
                session.step(&mut sequences, &runs.iter().map(|(_, run)| run[step]).collect::<Vec<_>>())?;
            let logits = backend.download(&logits)?;
            let rows = logits.par_chunks(dimensions.vocabulary);
            runs.par_iter_mut().zip(rows).try_for_each(|((sampler, run), logits)| {
                if run.len() == step + 1 {
                    run.push(sampler.sample(logits)?);
                }
                Ok::<_, Error>(())
            })?;
            progress.step(starts.len() as u64)?;
        }
        // The line break moves to the end, so that windows start on tokens of all sorts.
        tokens.extend(runs.iter().flat_map(|(_, run)| run[1..RUN_TOKENS].iter().chain(&run[..1])));
    }
    model.specs.iter().for_each(|spec| model.release(spec));
    tokens.truncate(count);
    Ok(tokens)
}
