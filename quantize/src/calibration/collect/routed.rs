//! Inputs of a stack of matrices, each of which sees its own tokens.
//!
//! A Gram matrix for every expert would not fit in memory, so the inputs are kept on disk instead, and
//! a few experts are solved at a time.

use denforge_archs::Tapped;
use denforge_formats::{Q8_BLOCK, Result, Tensor};
use denforge_kernels::Backend;
use rayon::prelude::*;

use super::sums::{RunningSums, Sums};
use crate::WorkFiles;
use crate::calibration::job::Group;
use crate::work_files::Spool;

pub const ROWS_PER_PRODUCT: usize = 1024;

/// One token's visit to one matrix.
pub struct Visit {
    batch: usize,
    /// The row of its input.
    input: usize,
    /// The row that it is compared with, unless the source sent the token elsewhere.
    other: Option<usize>,
    /// The share of the output, and so of its error, that the token keeps.
    weight: f32,
    /// The share of the token's error in the stream that this matrix answers for.
    blame: f32,
    /// Whether the token starts its sequence, which keeps it out of the sums.
    is_first: bool,
}

/// Takes the inputs batch by batch.
pub struct RoutedRecorder<'a, B: Backend> {
    backend: &'a B,
    width: usize,
    /// For each batch, the quantized model's inputs, and then the rows that they are compared with.
    spool: Spool,
    batches: usize,
    visits: Vec<Vec<Visit>>,
    writes_stream: bool,
}

pub struct RoutedInputs {
    rows: Vec<Tensor>,
    visits: Vec<Vec<Visit>>,
    /// If so, the inputs are compared with the stream's errors, and otherwise with the source's inputs.
    writes_stream: bool,
}

impl<'a, B: Backend> RoutedRecorder<'a, B> {
    pub fn new(backend: &'a B, work_files: &WorkFiles, group: &Group, writes_stream: bool) -> Result<Self> {
        let visits = (0..group.spec().matrices()).map(|_| Vec::new()).collect();
        let width = group.columns();
        Ok(Self { backend, width, spool: work_files.spool()?, batches: 0, visits, writes_stream })
    }

    pub fn add(&mut self, expected: &Tapped<B>, found: &Tapped<B>, positions: &[u32]) -> Result<()> {
        let Self { backend, batches: batch, .. } = *self;
        self.batches += 1;
        self.spool.push_rows(backend, &found.input, self.width)?;
        if let Some((source, own)) = expected.joins.as_ref().zip(found.joins.as_ref()) {
            let mut errors = backend.copy(&source.stream)?;
            backend.add(&mut errors, &own.stream, -1.0)?;
            backend.scale(&mut errors, 1.0 / own.scale)?;
            self.spool.push_rows(backend, &errors, backend.shape(&errors).1)?;
        } else {
            self.spool.push_rows(backend, &expected.input, self.width)?;
        }
        let (rows, columns) = backend.shape(&found.input);
        let Some((source, routes)) = expected.routes.as_ref().zip(found.routes.as_ref()) else {
            // With no router, the slices of each row go to the matrices in turn.
            for (row, matrix) in (0..rows * columns / self.width).zip((0..self.visits.len()).cycle()) {
                let visit =
                    Visit { batch, input: row, other: Some(row), weight: 1.0, blame: 1.0, is_first: false };
                self.visits[matrix].push(visit);
            }
            return Ok(());
        };
        let (tokens, top_k) = backend.shape(&routes.experts);
        let has_row_for_each_slot = rows != tokens || top_k == 1;
        let source = backend.download(&source.experts)?;
        let weights = backend.download(&routes.weights)?;
        for (slot, &expert) in backend.download(&routes.experts)?.iter().enumerate() {
            let token = slot / top_k;
            let mut slots = token * top_k..(token + 1) * top_k;
            let weight = weights[slot];
            // If each expert made up for the whole error, together they would overshoot.
            let squares: f32 = weights[slots.clone()].iter().map(|weight| weight * weight).sum();
            let blame = weight * weight / squares.max(f32::MIN_POSITIVE);
            let input = if has_row_for_each_slot { slot } else { token };
            let other = if has_row_for_each_slot && !self.writes_stream {
                slots.find(|&other| source[other] == expert)
            } else {
                Some(token)
            };
            let is_first = positions[token] == 0;
            self.visits[expert as usize].push(Visit { batch, input, other, weight, blame, is_first });
        }
        Ok(())
    }

    pub fn finish(self) -> Result<RoutedInputs> {
        let Self { spool, visits, writes_stream, .. } = self;
        Ok(RoutedInputs { rows: spool.finish()?, visits, writes_stream })
    }
}

fn values_of(rows: &Tensor, row: usize) -> impl Iterator<Item = f32> {
    rows.row(row).as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// A row for each visit, and then zeros up to whole blocks of rows, which multiply faster.
fn gather(visits: &[&Visit], width: usize, fill: impl Fn(&Visit, &mut [f32]) + Sync) -> Vec<f32> {
    let mut rows = vec![0.0; visits.len().next_multiple_of(Q8_BLOCK) * width];
    rows.par_chunks_mut(width).zip(visits).with_min_len(Q8_BLOCK).for_each(|(row, visit)| fill(visit, row));
    rows
}

impl RoutedInputs {
    /// How many tokens each matrix saw.
    pub fn tokens(&self) -> Vec<usize> {
        self.visits.iter().map(Vec::len).collect()
    }

    fn fill_input(&self, visit: &Visit, row: &mut [f32]) {
        let input = values_of(&self.rows[2 * visit.batch], visit.input);
        row.iter_mut().zip(input).for_each(|(out, input)| *out = visit.weight * input);
    }

    fn fill_error(&self, visit: &Visit, row: &mut [f32]) {
        let Some(other) = visit.other.filter(|_| !visit.is_first) else { return };
        let pairs = row.iter_mut().zip(values_of(&self.rows[2 * visit.batch + 1], other));
        if self.writes_stream {
            pairs.for_each(|(out, error)| *out = visit.blame * error);
        } else {
            let input = values_of(&self.rows[2 * visit.batch], visit.input);
            pairs.zip(input).for_each(|((out, expected), input)| *out = visit.weight * (expected - input));
        }
    }

    pub fn sums<B: Backend>(&self, backend: &B, matrix: usize, weights: &[Tensor]) -> Result<Sums<B>> {
        let mut sums = RunningSums::new(backend, weights, self.writes_stream)?;
        let [input_width, error_width] = [0, 1].map(|side| self.rows[side].columns());
        let (mut firsts, mut others): (Vec<_>, Vec<_>) =
            self.visits[matrix].iter().partition(|visit| visit.is_first);
        if others.is_empty() {
            others = std::mem::take(&mut firsts);
        }
        for visits in others.chunks(ROWS_PER_PRODUCT) {
            let input = gather(visits, input_width, |visit, row| self.fill_input(visit, row));
            let input = backend.upload(&input, input_width)?;
            let error = gather(visits, error_width, |visit, row| self.fill_error(visit, row));
            let error = backend.upload(&error, error_width)?;
            sums.add_errors(&input, &error, visits.len())?;
            let read = 2 * visits[0].batch..2 * (visits[visits.len() - 1].batch + 1);
            self.rows[read].iter().for_each(Tensor::release);
        }
        let mut rows = gather(&firsts, input_width, |visit, row| self.fill_input(visit, row));
        rows.truncate(firsts.len() * input_width);
        Ok(Sums { firsts: rows, ..sums.finish()? })
    }
}
