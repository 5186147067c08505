//! Measures how much KLD each matrix adds under each type.
//!
//! The whole model is rounded, and then one *band* of like stages at a time is restored. How far that moves
//! the logits is the band's share. It is split among the band's matrices by how far each alone moves its
//! stage's output, and carried over to other types by their error on the weights.
//!
//! FP4 activations are measured the other way round: one band of the source at a time gets them. Their
//! noise changes with the least change upstream, so restoring a band would show the noise of all later ones.

use std::collections::{BTreeMap, HashMap};

use denforge_archs::{Batch, Role, Stage, TensorSpec};
use denforge_formats::{Encoding, InputMark, Result, RowTable, Source, Tensor, TensorInfo};
use denforge_kernels::{Activations, Backend, InputRules};
use denforge_runtime::sweep::{self, Head};
use denforge_runtime::{Model, Progress};
use rayon::prelude::*;

use crate::overlay::{Overlay, Replaced};
use crate::texts::{WINDOW_TOKENS, embedded_windows};
use crate::{Choice, encode};

/// Rows on which a type's error is measured.
const SAMPLE_ROWS: usize = 64;
/// One of them counts for at most so many times the median row.
const MOST_ROW_ENERGY: f64 = 4.0;
/// The first stages of a kind, and its last, differ most from their neighbours and so are bands of their own.
const SINGLE_AT_START: usize = 2;
/// For the stages between them. It is fixed, so the measurement grows only in step with the depth.
const INNER_BANDS: usize = 6;
const WINDOWS: usize = 8;
/// Values of residual stream that the measurement may hold, over all its trials.
const STREAM_FLOATS: usize = 256 << 20;

fn choice(tensor: &Tensor, encoding: Encoding, scaled: bool) -> Choice {
    let target = TensorInfo { encoding, scaled: scaled && encoding == Encoding::NVFP4, ..tensor.info("") };
    Choice::new(target, tensor.encoding())
}

/// The type that a matrix is rounded to for the measurement. Plain Q3_K is about as far from the source as
/// a calibrated file of under three bits.
pub fn probe_type(spec: &TensorSpec) -> Encoding {
    let columns = spec.shape[spec.shape.len() - 1];
    let fits = |encoding: &Encoding| encoding.row_bytes(columns).is_some();
    [Encoding::Q3_K, Encoding::Q4_0].into_iter().find(fits).unwrap_or(Encoding::Bf16)
}

/// Up to so many rows from all over its first matrix, in F32.
fn sample(model: &Model, spec: &TensorSpec, most: usize) -> Result<Tensor> {
    let (matrix, all) = match spec.role {
        Role::Table => (model.table(&spec.name)?, spec.shape[0]),
        _ => model.part(spec, 0).map(|matrix| (RowTable::of(matrix.clone()), matrix.rows()))?,
    };
    let rows = all.min(most);
    let columns = spec.shape[spec.shape.len() - 1];
    let mut values = vec![0.0; rows * columns];
    for (row, out) in values.chunks_exact_mut(columns).enumerate() {
        matrix.decode_row(row * all / rows, out);
    }
    Tensor::from_f32(vec![rows, columns], &values)
}

/// Each type's squared error, without calibration, over what it keeps of rows from all over the matrix.
pub fn noises(model: &Model, spec: &TensorSpec, types: &[Encoding]) -> Result<Vec<f64>> {
    let sample = sample(model, spec, SAMPLE_ROWS)?;
    let values = sample.to_f32();
    let source = model.info(spec)?.encoding;
    let noise = |&encoding: &Encoding| {
        let choice = choice(&sample, encoding, spec.takes_scale);
        let from_source = Choice { source, ..choice.clone() };
        if !from_source.rounds() || from_source.repacks_mxfp4() {
            return Ok(0.0);
        }
        let lost = distance_of_rows(&encode(sample.clone(), &choice)?.to_f32(), &values, sample.columns());
        Ok(lost / (1.0 - lost).max(0.5))
    };
    types.par_iter().map(noise).collect()
}

/// Squared, and over the square of `expected`.
fn relative_distance(found: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = found.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    error / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().max(1e-60)
}

/// As [`relative_distance`], but no row counts for much more than a usual one. One huge weight would otherwise
/// hide the error of all the others, and a coarse type might hit it by chance.
fn distance_of_rows(found: &[f32], expected: &[f32], columns: usize) -> f64 {
    let energy = |row: &[f32]| row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let mut energies: Vec<f64> =
        expected.chunks(columns).map(energy).filter(|&energy| energy > 0.0).collect();
    energies.sort_by(f64::total_cmp);
    let most = MOST_ROW_ENERGY * energies.get(energies.len() / 2).unwrap_or(&0.0);
    let weight = |row: &[f32]| energy(row).min(most);
    let rows = found.chunks(columns).zip(expected.chunks(columns));
    let error: f64 =
        rows.map(|(found, expected)| weight(expected) * relative_distance(found, expected)).sum();
    error / expected.chunks(columns).map(weight).sum::<f64>().max(1e-60)
}

/// The band of each of so many stages of one kind.
fn cut(count: usize) -> impl Iterator<Item = usize> {
    let inner = count.saturating_sub(SINGLE_AT_START + 1);
    let bands = inner.min(INNER_BANDS);
    (0..count).map(move |rank| match rank.checked_sub(SINGLE_AT_START) {
        None => rank,
        Some(within) if within < inner => SINGLE_AT_START + within * bands / inner,
        Some(_) => SINGLE_AT_START + bands,
    })
}

/// The band of each stage before the head. Stages are of a kind if their matrices differ only in their block.
pub fn bands(model: &Model) -> Vec<usize> {
    let mut kinds = vec![Vec::new(); sweep::steps_per_token(model) as usize];
    let is_matrix =
        |spec: &&TensorSpec| !matches!(spec.role, Role::Float | Role::Lookup { .. } | Role::Table);
    for spec in model.specs.iter().filter(is_matrix) {
        if let Some(kind) = kinds.get_mut(spec.stage) {
            let number = spec.block().map_or(String::new(), |block| block.to_string());
            kind.push(spec.name.replacen(&number, "", 1));
        }
    }
    let mut stages_of: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    kinds.iter().enumerate().for_each(|(stage, kind)| stages_of.entry(kind).or_default().push(stage));
    let mut bands = vec![0; kinds.len()];
    let mut first = 0;
    for stages in stages_of.values() {
        stages.iter().zip(cut(stages.len())).for_each(|(&stage, band)| bands[stage] = first + band);
        first = bands[stages[stages.len() - 1]] + 1;
    }
    bands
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
        Self { streams, tokens: WINDOW_TOKENS * (STREAM_FLOATS / floats).clamp(2, WINDOWS) }
    }
}

/// What a trial does to its band.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// In a model that is rounded to its [`probe_type`]s.
    Restored,
    /// In the source.
    Fp4Inputs,
}

/// The model with one band changed.
struct Trial<B: Backend> {
    stream: B::Buf,
    /// How far each of the band's units moves its stage's output.
    shares: Vec<(String, f64)>,
}

struct Probe<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    batch: &'a Batch,
    change: Change,
    units: &'a [Vec<&'a TensorSpec>],
    /// By band.
    trials: BTreeMap<usize, Trial<B>>,
}

impl<B: Backend> Probe<'_, B> {
    fn rounded(&self, specs: &[&TensorSpec]) -> Result<Replaced> {
        let parts = |spec: &TensorSpec| {
            let round = |index: usize| {
                let part = if spec.role == Role::Table {
                    sample(self.model, spec, 1)
                } else {
                    self.model.part(spec, index)
                }?;
                encode(part.clone(), &choice(&part, probe_type(spec), false))
            };
            Ok((spec.name.clone(), (0..spec.parts()).into_par_iter().map(round).collect::<Result<_>>()?))
        };
        specs.iter().copied().map(parts).collect()
    }

    fn changed(&self, mut tensors: Replaced, specs: &[&TensorSpec]) -> Result<Replaced> {
        for spec in specs {
            if self.change == Change::Restored {
                tensors.remove(&spec.name);
            } else {
                let parts = self.model.matrices(&spec.name)?.into_iter();
                let marked = parts.map(|part| part.with_mark(InputMark::per_token(true)));
                tensors.insert(spec.name.clone(), marked.collect());
            }
        }
        Ok(tensors)
    }

    fn stage(&self, index: usize, finished: Replaced) -> Result<Box<dyn Stage<B>>> {
        self.model.arch.stage(index, self.backend, &Overlay { model: self.model, finished })
    }

    fn run(&self, stage: &dyn Stage<B>, x: &B::Buf) -> Result<B::Buf> {
        sweep::forward(self.backend, stage, self.batch, self.backend.copy(x)?)
    }

    /// Each token counts alike, as it does after the next norm.
    fn distance(&self, found: &B::Buf, expected: &B::Buf) -> Result<f64> {
        let width = self.backend.shape(expected).1;
        let [found, expected] = [self.backend.download(found)?, self.backend.download(expected)?];
        Ok(found.chunks(width).zip(expected.chunks(width)).map(|(a, b)| relative_distance(a, b)).sum())
    }

    /// Takes the unchanged model's stream and the trials through one stage.
    fn advance(&mut self, index: usize, band: usize, x: &B::Buf) -> Result<B::Buf> {
        let units = || self.units.iter().filter(|unit| unit[0].stage == index);
        let specs: Vec<_> = units().flatten().copied().collect();
        // What every trial has outside its own band.
        let unchanged = self.rounded(if self.change == Change::Restored { &specs } else { &[] })?;
        let stage = self.stage(index, unchanged.clone())?;
        let output = self.run(&*stage, x)?;
        for (_, trial) in self.trials.iter_mut().filter(|(other, _)| **other != band) {
            trial.stream =
                sweep::forward(self.backend, &*stage, self.batch, self.backend.copy(&trial.stream)?)?;
        }
        drop(stage);
        let begun = self.trials.remove(&band);
        if begun.is_none() && specs.is_empty() {
            return Ok(output);
        }
        let input = begun.as_ref().map_or(x, |trial| &trial.stream);
        let stream = self.run(&*self.stage(index, self.changed(unchanged.clone(), &specs)?)?, input)?;
        let mut shares = begun.map_or_else(Vec::new, |trial| trial.shares);
        for unit in units() {
            let stage = self.stage(index, self.changed(unchanged.clone(), unit)?)?;
            shares.push((unit[0].name.clone(), self.distance(&self.run(&*stage, x)?, &output)?));
        }
        self.trials.insert(band, Trial { stream, shares });
        Ok(output)
    }
}

/// The mean KLD that each unit accounts for, by the name of its first tensor. A unit's tensors change together.
pub fn measure<B: Backend>(
    backend: &B,
    model: &Model,
    change: Change,
    units: &[Vec<&TensorSpec>],
    progress: &dyn Progress,
) -> Result<HashMap<String, f64>> {
    // The noise of int8 activations would pass for sensitivity.
    let rules =
        InputRules { follows_marks: change == Change::Fp4Inputs, ..InputRules::fixed(Activations::Int16) };
    let backend = &backend.with_input_rules(rules);
    let mut batch = Batch::default();
    for window in embedded_windows(model, SensitivityNeeds::of(model).tokens / WINDOW_TOKENS)? {
        batch.push(&window, 0);
    }
    let mut probe = Probe { backend, model, batch: &batch, change, units, trials: BTreeMap::new() };
    let bands = bands(model);
    progress.begin("measuring sensitivity", bands.len() as u64 + 1);
    let mut x = sweep::no_input(backend)?;
    for (index, &band) in bands.iter().enumerate() {
        x = probe.advance(index, band, &x)?;
        model.release_stage(index);
        progress.step(1)?;
    }

    // A head that is the embedding adds to the embedding's share.
    let own_head = model.specs.iter().any(|spec| spec.role == Role::Head);
    let table = if own_head { Role::Head } else { Role::Embedding };
    let table =
        units.iter().flatten().copied().find(|spec| spec.role == table && (own_head || spec.stage == 0));
    let head = Head::load(backend, model)?;
    let rough_head = Head::load(backend, &Overlay { model, finished: probe.rounded(table.as_slice())? })?;
    let mut klds = vec![0.0; probe.trials.len()];
    let mut head_kld = 0.0;
    // Every other row halves the heads' cost, and the rows left out still act through attention.
    let scored: Vec<usize> = (1..batch.tokens.len()).step_by(2).collect();
    for rows in scored.chunks(sweep::rows_per_head_call(model)) {
        let expected = head.logits(&x, rows)?;
        let kld = |found: B::Buf| -> Result<f64> {
            let tokens = backend.divergence(&expected, &found, &vec![0; rows.len()])?;
            Ok(tokens.iter().map(|token| token.kld).sum::<f64>() / scored.len() as f64)
        };
        for (sum, trial) in klds.iter_mut().zip(probe.trials.values()) {
            *sum += kld(head.logits(&trial.stream, rows)?)?;
        }
        head_kld += kld(rough_head.logits(&x, rows)?)?;
        progress.step(0)?;
    }
    progress.step(1)?;

    let mut added = HashMap::new();
    for (kld, Trial { shares, .. }) in klds.into_iter().zip(probe.trials.into_values()) {
        let total = shares.iter().map(|(_, share)| share).sum::<f64>().max(f64::MIN_POSITIVE);
        added.extend(shares.into_iter().map(|(name, share)| (name, kld * share / total)));
    }
    if let Some(table) = table {
        *added.entry(table.name.clone()).or_default() += head_kld;
    }
    Ok(added)
}

#[cfg(test)]
mod tests {
    use super::cut;

    #[test]
    fn a_deeper_model_has_no_more_bands() {
        assert_eq!(Vec::from_iter(cut(2)), [0, 1]);
        assert_eq!(Vec::from_iter(cut(4)), [0, 1, 2, 3]);
        assert_eq!(Vec::from_iter(cut(15)), [0, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8]);
        assert_eq!(cut(1000).max(), Some(8));
    }
}
