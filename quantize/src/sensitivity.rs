//! Measures how much KLD each matrix adds under each type.
//!
//! A stage's share is measured outright: the model runs with only that stage rounded. It is split
//! among the stage's matrices by the error that each alone puts in the stage's output, and carried over
//! to other types by their squared error on the weights.

use std::collections::HashMap;

use denforge_archs::{Batch, Role, TensorSpec};
use denforge_formats::{Encoding, Result, Source, Tensor, TensorInfo};
use denforge_kernels::Backend;
use denforge_runtime::sweep::{self, Head};
use denforge_runtime::{Model, Progress};

use crate::overlay::Overlay;
use crate::{Choice, encode};

/// Rows on which a type's error is measured.
const SAMPLE_ROWS: usize = 64;

fn choice(tensor: &Tensor, encoding: Encoding, scaled: bool) -> Choice {
    let target = TensorInfo { encoding, scaled: scaled && encoding == Encoding::NVFP4, ..tensor.info("") };
    Choice { target, source: tensor.encoding(), instead_of: None, shared_peaks: Vec::new() }
}

/// The type that a matrix is rounded to for the measurement.
pub fn probe_type(spec: &TensorSpec) -> Encoding {
    let columns = spec.shape[spec.shape.len() - 1];
    // Not NVFP4, which holds MXFP4 exactly and so would show nothing.
    if Encoding::IQ4_NL.row_bytes(columns).is_some() { Encoding::IQ4_NL } else { Encoding::Bf16 }
}

/// The squared error of each type, without calibration, on rows from all over the matrix.
pub fn squared_errors(model: &Model, spec: &TensorSpec, types: &[Encoding]) -> Result<Vec<f64>> {
    let matrix = model.part(spec, 0)?;
    let rows = matrix.rows().min(SAMPLE_ROWS);
    let columns = matrix.columns();
    let mut values = vec![0.0; rows * columns];
    for (row, out) in values.chunks_exact_mut(columns).enumerate() {
        matrix.decode_rows(row * matrix.rows() / rows, out);
    }
    let sample = Tensor::from_f32(vec![rows, columns], &values)?;
    let error = |&encoding: &Encoding| {
        let choice = choice(&sample, encoding, spec.takes_scale);
        let from_source = Choice { source: matrix.encoding(), ..choice.clone() };
        if !from_source.rounds() || from_source.repacks_mxfp4() {
            return Ok(0.0);
        }
        Ok(distance(&encode(sample.clone(), &choice)?.to_f32(), &values))
    };
    types.iter().map(error).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum()
}

/// The error that each matrix alone puts in its stage's output.
type Shares = Vec<(String, f64)>;

struct Probe<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    batch: &'a Batch,
}

impl<B: Backend> Probe<'_, B> {
    fn rounded(&self, spec: &TensorSpec) -> Result<(String, Vec<Tensor>)> {
        let round = |part: Tensor| encode(part.clone(), &choice(&part, probe_type(spec), false));
        let parts = self.model.matrices(&spec.name)?.into_iter().map(round);
        Ok((spec.name.clone(), parts.collect::<Result<_>>()?))
    }

    fn run(&self, index: usize, rounded: &[(String, Vec<Tensor>)], x: &B::Buf) -> Result<B::Buf> {
        let overlay = Overlay { model: self.model, finished: rounded.iter().cloned().collect() };
        let stage = self.model.arch.stage(index, self.backend, &overlay)?;
        sweep::forward(self.backend, &*stage, self.batch, self.backend.copy(x)?)
    }
}

/// The mean KLD that each of `specs` adds when it alone is rounded to its [`probe_type`].
pub fn measure<B: Backend>(
    backend: &B,
    model: &Model,
    specs: &[&TensorSpec],
    batch: &Batch,
    progress: &dyn Progress,
) -> Result<HashMap<String, f64>> {
    let probe = Probe { backend, model, batch };
    let stages = sweep::steps_per_token(model) as usize;
    progress.begin("measuring sensitivity", (stages * (stages + 1) / 2 + 4 * stages) as u64);
    // For each stage so far: the stream with that stage rounded, and its matrices' shares.
    let mut trials: Vec<(B::Buf, Shares)> = Vec::new();
    let mut x = sweep::no_input(backend)?;
    for index in 0..stages {
        let stage = model.stage(index, backend)?;
        let forward = |x| sweep::forward(backend, &*stage, batch, x);
        trials = trials.into_iter().map(|(x, shares)| Ok((forward(x)?, shares))).collect::<Result<_>>()?;
        let exact = forward(backend.copy(&x)?)?;
        let rounded = specs.iter().filter(|spec| spec.stage == index).map(|spec| probe.rounded(spec));
        let rounded = rounded.collect::<Result<Vec<_>>>()?;
        let expected = backend.download(&exact)?.into_owned();
        let share = |alone: &[(String, _)]| {
            Ok((alone[0].0.clone(), distance(&backend.download(&probe.run(index, alone, &x)?)?, &expected)))
        };
        if !rounded.is_empty() {
            let stream = probe.run(index, &rounded, &x)?;
            trials.push((stream, rounded.chunks(1).map(share).collect::<Result<_>>()?));
        }
        x = exact;
        model.release_stage(index);
        progress.step(index as u64 + 1)?;
    }

    // A head that is the embedding adds to the embedding's share.
    let own_head = model.specs.iter().any(|spec| spec.role == Role::Head);
    let is_head = |spec: &&&TensorSpec| if own_head { spec.role == Role::Head } else { spec.stage == 0 };
    let rounded_head = specs.iter().find(is_head).map(|spec| probe.rounded(spec)).transpose()?;
    let overlay = Overlay { model, finished: rounded_head.iter().cloned().collect() };
    let head = Head::load(backend, model)?;
    let rough_head = model.arch.stage(stages, backend, &overlay)?;
    let mut klds = vec![0.0; trials.len()];
    let mut head_kld = 0.0;
    // Every other row halves the heads' cost, and the rows left out still act through attention.
    let scored: Vec<usize> = (1..batch.tokens.len()).step_by(2).collect();
    for rows in scored.chunks(sweep::rows_per_head_call(model)) {
        let expected = head.logits(&x, rows)?;
        let kld = |found: B::Buf| -> Result<f64> {
            let tokens = backend.divergence(&expected, &found, &vec![0; rows.len()])?;
            Ok(tokens.iter().map(|token| token.kld).sum::<f64>() / scored.len() as f64)
        };
        for (sum, (stream, _)) in klds.iter_mut().zip(&trials) {
            *sum += kld(head.logits(stream, rows)?)?;
        }
        head_kld +=
            kld(sweep::forward(backend, &*rough_head, &Batch::default(), backend.select_rows(&x, rows)?)?)?;
        progress.step((4 * stages * rows.len() / scored.len()) as u64)?;
    }

    let mut added = HashMap::new();
    for (kld, (_, shares)) in klds.into_iter().zip(trials) {
        let total = shares.iter().map(|(_, share)| share).sum::<f64>().max(f64::MIN_POSITIVE);
        added.extend(shares.into_iter().map(|(name, share)| (name, kld * share / total)));
    }
    if let Some((name, _)) = rounded_head {
        *added.entry(name).or_default() += head_kld;
    }
    Ok(added)
}
