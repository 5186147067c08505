//! Inputs of a stack of matrices, each of which sees its own tokens.
//!
//! A Gram matrix for every expert would not fit in memory, so the inputs are kept instead, and a few experts
//! are solved at a time.

use std::sync::Arc;

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Backend, Pick};

use super::firsts::Rows;
use super::sums::{RunningSums, Sums};
use crate::calibration::batches::batch_tokens;
use crate::calibration::job::Group;
use crate::calibration::store::{Kept, Store};
use crate::tuning::Tuning;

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
    /// Whether the token starts its sequence.
    is_first: bool,
}

/// Where a batch's tokens went. It stays on the device until all batches have run, so that none is waited for.
struct Routing<B: Backend> {
    experts: B::Buf,
    weights: B::Buf,
    /// The source's choices, where each slot has an input of its own to be compared with.
    expected: Option<B::Buf>,
    positions: Vec<u32>,
}

/// Takes the inputs batch by batch.
pub struct RoutedRecorder<'a, B: Backend> {
    backend: &'a B,
    width: usize,
    /// For each batch, its rows of input, and its routing if there is a router.
    batches: Vec<(usize, Option<Routing<B>>)>,
    inputs: RoutedInputs<B>,
}

pub struct RoutedInputs<B: Backend> {
    store: Arc<Store<B>>,
    /// For each batch.
    inputs: Vec<Arc<Kept<B>>>,
    /// The rows that those are compared with, if errors are corrected.
    others: Vec<Arc<Kept<B>>>,
    visits: Vec<Vec<Visit>>,
    /// If so, the inputs are compared with the stream's errors, and otherwise with the source's inputs.
    writes_stream: bool,
}

impl<'a, B: Backend> RoutedRecorder<'a, B> {
    pub fn new(backend: &'a B, store: Arc<Store<B>>, group: &Group, writes_stream: bool) -> Self {
        let visits = (0..group.spec().matrices()).map(|_| Vec::new()).collect();
        let inputs = RoutedInputs { store, inputs: Vec::new(), others: Vec::new(), visits, writes_stream };
        Self { backend, width: group.columns(), batches: Vec::new(), inputs }
    }

    /// Gives the input as it is kept.
    pub fn add(
        &mut self,
        found: &Tapped<B>,
        expected: Option<&Tapped<B>>,
        positions: &[u32],
    ) -> Result<Arc<Kept<B>>> {
        let Self { backend, width, .. } = *self;
        let RoutedInputs { store, inputs, others, writes_stream, .. } = &mut self.inputs;
        let in_rows = |input| backend.copy(input).map(|input| backend.reshape(input, width));
        if let Some(expected) = expected {
            let other = match expected.joins.as_ref().zip(found.joins.as_ref()) {
                Some((source, own)) => {
                    let mut errors = backend.copy(&source.stream)?;
                    backend.add(&mut errors, &own.stream, -1.0)?;
                    backend.scale(&mut errors, 1.0 / own.scale)?;
                    backend.limit_rows(&mut errors, Tuning::MAX_TOKEN_ERROR)?;
                    errors
                }
                None => in_rows(&expected.input)?,
            };
            others.push(store.keep(other)?);
        }
        let mut routing = None;
        if let Some(routes) = &found.routes {
            let source = expected.and_then(|expected| expected.routes.as_ref()).filter(|_| !*writes_stream);
            routing = Some(Routing {
                experts: backend.copy(&routes.experts)?,
                weights: backend.copy(&routes.weights)?,
                expected: source.map(|routes| backend.copy(&routes.experts)).transpose()?,
                positions: positions.to_vec(),
            });
        }
        let input = in_rows(&found.input)?;
        self.batches.push((backend.shape(&input).0, routing));
        let input = store.keep(input)?;
        inputs.push(input.clone());
        Ok(input)
    }

    pub fn finish(self) -> Result<RoutedInputs<B>> {
        let Self { backend, batches, mut inputs, .. } = self;
        let visits = &mut inputs.visits;
        for (batch, (rows, routing)) in batches.into_iter().enumerate() {
            if let Some(routing) = routing {
                routing.add_visits(backend, batch, rows, visits)?;
                continue;
            }
            // With no router, the slices of each row go to the matrices in turn.
            for (row, matrix) in (0..rows).zip((0..visits.len()).cycle()) {
                let visit =
                    Visit { batch, input: row, other: Some(row), weight: 1.0, blame: 1.0, is_first: false };
                visits[matrix].push(visit);
            }
        }
        Ok(inputs)
    }
}

impl<B: Backend> Routing<B> {
    /// The batch's input has so many `rows`, and `visits` a list for each expert.
    fn add_visits(&self, backend: &B, batch: usize, rows: usize, visits: &mut [Vec<Visit>]) -> Result<()> {
        let (tokens, top_k) = backend.shape(&self.experts);
        let has_row_for_each_slot = rows != tokens || top_k == 1;
        let source = self.expected.as_ref().filter(|_| has_row_for_each_slot);
        let source = source.map(|experts| backend.download(experts)).transpose()?;
        let weights = backend.download(&self.weights)?;
        for (slot, &expert) in backend.download(&self.experts)?.iter().enumerate() {
            let token = slot / top_k;
            let mut slots = token * top_k..(token + 1) * top_k;
            let weight = weights[slot];
            // If each expert made up for the whole error, together they would overshoot.
            let squares: f32 = weights[slots.clone()].iter().map(|weight| weight * weight).sum();
            let blame = weight * weight / squares.max(f32::MIN_POSITIVE);
            let input = if has_row_for_each_slot { slot } else { token };
            let other =
                source.as_ref().map_or(Some(token), |source| slots.find(|&other| source[other] == expert));
            let is_first = self.positions[token] == 0;
            visits[expert as usize].push(Visit { batch, input, other, weight, blame, is_first });
        }
        Ok(())
    }
}

impl Visit {
    fn input(&self) -> Pick {
        Pick { part: self.batch, row: self.input, weight: self.weight }
    }

    /// Its row among the others times `weight`, or zeros if it has no error to count.
    fn other(&self, weight: f32) -> Pick {
        let weight = if self.other.is_some() { weight } else { 0.0 };
        Pick { part: self.batch, row: self.other.unwrap_or(0), weight }
    }
}

impl<B: Backend> RoutedInputs<B> {
    /// How many tokens each matrix saw.
    pub fn tokens(&self) -> Vec<usize> {
        self.visits.iter().map(Vec::len).collect()
    }

    fn rows(
        &self,
        parts: &[Arc<Kept<B>>],
        visits: &[&Visit],
        pick: impl Fn(&Visit) -> Pick,
    ) -> Result<B::Buf> {
        self.store.pick_rows(parts, &Vec::from_iter(visits.iter().map(|visit| pick(visit))))
    }

    fn errors(&self, backend: &B, visits: &[&Visit], input: &B::Buf) -> Result<B::Buf> {
        if self.writes_stream {
            return self.rows(&self.others, visits, |visit| visit.other(visit.blame));
        }
        let mut errors = self.rows(&self.others, visits, |visit| visit.other(visit.weight))?;
        let counted = |(row, visit): (usize, &&Visit)| Pick { part: 0, row, ..visit.other(1.0) };
        let input = backend.pick_rows(&[input], &Vec::from_iter(visits.iter().enumerate().map(counted)))?;
        backend.add(&mut errors, &input, -1.0).map(|()| errors)
    }

    pub fn sums(&self, backend: &B, matrix: usize, weights: &[Tensor]) -> Result<Sums<B>> {
        let corrects = !self.others.is_empty();
        // The stream's errors need no product with the weights.
        let corrected = if corrects && !self.writes_stream { weights } else { &[] };
        let mut sums = RunningSums::new(backend, weights[0].columns(), corrected, self.writes_stream)?;
        let (mut firsts, mut others): (Vec<_>, Vec<_>) =
            self.visits[matrix].iter().partition(|visit| visit.is_first);
        if others.is_empty() {
            others = std::mem::take(&mut firsts);
        }
        let rows_of = |visits: &[&Visit]| -> Result<Rows<B>> {
            let input = self.rows(&self.inputs, visits, Visit::input)?;
            let errors = corrects.then(|| self.errors(backend, visits, &input)).transpose()?;
            Ok(Rows { input, errors })
        };
        for visits in others.chunks(batch_tokens::<B>()) {
            sums.add_rows(rows_of(visits)?)?;
        }
        if !firsts.is_empty() {
            sums.add_firsts(rows_of(&firsts)?);
        }
        sums.finish()
    }
}
