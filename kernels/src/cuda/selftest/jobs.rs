//! Each operation as a job on random inputs, written once for both devices.

use denforge_formats::Result;

use super::inputs::{Inputs, batches, rope};
use super::operations::{Job, Operation, TOP_K};
use super::{with_memory, with_weights};
use crate::{
    Backend, Batch, Gate, Gating, HyperConnection, Norm, Pick, Rope, Router, Routes, STREAM_WEIGHTS, STREAMS,
    Swiglu,
};

/// A job that uploads nothing, if it has one batch, and takes its `copies` of the weights in turn.
pub fn prepare<B: Backend>(operation: Operation, backend: &B, copies: usize) -> Result<Job<'_, B>> {
    let mut inputs = Inputs::new(backend);
    match operation {
        Operation::Product { .. } | Operation::Embed { .. } | Operation::Hessian { .. } => {
            with_weights::prepare(operation, inputs, copies)
        }
        Operation::Attention { steps, .. }
        | Operation::Blocks { steps, .. }
        | Operation::Shared { steps, .. }
        | Operation::Convolve { steps, .. }
        | Operation::Scan { steps, .. }
        | Operation::DeltaRule { steps, .. }
        | Operation::Compress { steps, .. }
        | Operation::Store { steps, .. }
        | Operation::Index { steps, .. } => {
            with_memory::prepare(operation, inputs, batches(steps.0, steps.1))
        }
        Operation::Copy([rows, columns]) => {
            let x = inputs.values(rows, columns)?;
            Ok(Box::new(move |results| {
                let mut copy = backend.copy(&x)?;
                if results.values.is_some() {
                    results.keep(&backend.select_rows(&x, &[rows - 1, 0, 1])?)?;
                    results.keep(&backend.select_rows(&x, &[1, 2])?)?;
                    results.keep(&backend.row_peaks(&x)?)?;
                    let picks =
                        [Pick { part: 1, row: 2, weight: -0.5 }, Pick { part: 0, row: 0, weight: 2.0 }];
                    results.keep(&backend.pick_rows(&[&x, &copy], &picks)?)?;
                    if let Some(parking) = backend.parking() {
                        copy = parking.fetch(&parking.park(&copy)?)?;
                    }
                    backend.grow(&mut copy, rows + 3)?;
                    copy = backend.select_rows(&copy, &Vec::from_iter(0..rows + 3))?;
                }
                results.keep(&copy)
            }))
        }
        Operation::Transpose([rows, columns]) => {
            let x = inputs.values(rows, columns)?;
            Ok(Box::new(move |results| results.keep(&backend.transpose(&x)?)))
        }
        Operation::Norm { size: [rows, columns], width, centred } => {
            let x = inputs.shaped(rows, columns, |value| value + 0.5)?;
            let weight = centred.then(|| inputs.values(1, columns)).transpose()?;
            let norm = Norm { width, epsilon: 1e-3, centred };
            Ok(Box::new(move |results| results.keep(&backend.norm(&x, weight.as_ref(), norm)?)))
        }
        Operation::Add([rows, columns]) => {
            let mut x = inputs.values(rows, columns)?;
            let y = inputs.values(rows, columns)?;
            let row = inputs.values(1, columns)?;
            Ok(Box::new(move |results| {
                backend.add(&mut x, &y, -0.5)?;
                backend.add(&mut x, &row, 1.0)?;
                results.keep(&x)
            }))
        }
        Operation::Scale([rows, columns]) => {
            let mut x = inputs.values(rows, columns)?;
            Ok(Box::new(move |results| {
                backend.scale(&mut x, -1.01)?;
                if results.values.is_some() {
                    backend.limit_rows(&mut x, 1.0)?;
                }
                results.keep(&x)
            }))
        }
        Operation::Swiglu([rows, columns]) => {
            let mut gate = inputs.values(rows, columns)?;
            let up = inputs.values(rows, columns)?;
            Ok(Box::new(move |results| {
                backend
                    .swiglu(&mut gate, &up, Swiglu { limit: 2.0, sharpness: 1.7, offset: 1.0 })
                    .and_then(|()| results.keep(&gate))
            }))
        }
        Operation::Gate([rows, columns], gate) => {
            let mut x = inputs.values(rows, columns)?;
            let gates = inputs.values(rows, columns)?;
            let column = inputs.values(rows, 1)?;
            Ok(Box::new(move |results| {
                backend.gate(&mut x, &gates, gate)?;
                backend.gate(&mut x, &column, Gate::Sigmoid)?;
                results.keep(&x)
            }))
        }
        Operation::SoftCap([rows, columns]) => {
            let mut x = inputs.values(rows, columns)?;
            Ok(Box::new(move |results| backend.soft_cap(&mut x, 1.5).and_then(|()| results.keep(&x))))
        }
        Operation::Columns([rows, period]) => {
            let x = inputs.values(rows, 3 * period)?;
            Ok(Box::new(move |results| {
                let kept = backend.select_columns(&x, 2..period - 1, period)?;
                results.keep(&backend.join_columns(&[&kept, &x, &kept])?)
            }))
        }
        Operation::Rope { size: [rows, columns], head_dim, pairs, pairing } => {
            let mut x = inputs.values(rows, columns)?;
            let rope = Rope { pairing, ..rope(head_dim, pairs) };
            let mut batch = Batch::default();
            batch.push(&vec![0; rows], 200_000);
            Ok(Box::new(move |results| backend.rope(&mut x, &rope, &batch).and_then(|()| results.keep(&x))))
        }
        Operation::Route { size: [tokens, experts], gating, biased, fixed, groups } => {
            // Few distinct logits make ties.
            let logits = inputs.shaped(tokens, experts, |value| (8.0 * value).round() / 4.0)?;
            let bias = biased.then(|| inputs.integers(1, experts)).transpose()?;
            let table = inputs.shaped(tokens, TOP_K, |value| (value.abs() * (experts - 1) as f32).round())?;
            let router = Router {
                gating,
                top_k: TOP_K,
                normalised: gating != Gating::Softmax,
                scale: 1.5,
                bias,
                groups,
            };
            Ok(Box::new(move |results| {
                let routes =
                    backend.route(&logits, &router, fixed.then(|| backend.copy(&table)).transpose()?)?;
                results.keep(&routes.experts).and_then(|()| results.keep(&routes.weights))
            }))
        }
        Operation::JoinSlots([tokens, columns]) => {
            let routes =
                Routes { experts: backend.zeros(tokens, TOP_K)?, weights: inputs.values(tokens, TOP_K)? };
            let slots = inputs.values(tokens * TOP_K, columns)?;
            Ok(Box::new(move |results| results.keep(&backend.join_slots(&slots, &routes)?)))
        }
        Operation::ExpertBiases([tokens, columns]) => {
            let experts = Vec::from_iter((0..tokens * TOP_K).map(|slot| (slot * 5 % 7) as f32));
            let routes =
                Routes { experts: backend.upload(&experts, TOP_K)?, weights: backend.zeros(tokens, TOP_K)? };
            let biases = inputs.values(7, columns)?;
            let mut slots = inputs.values(tokens * TOP_K, columns)?;
            Ok(Box::new(move |results| {
                backend.add_expert_biases(&mut slots, &biases, &routes).and_then(|()| results.keep(&slots))
            }))
        }
        Operation::Mixer([tokens, width]) => {
            const COUNT: usize = 3;
            let mut streams = inputs.values(tokens, COUNT * width)?;
            let gates = inputs.values(tokens, COUNT * width)?;
            let logits = inputs.values(tokens, COUNT)?;
            Ok(Box::new(move |results| {
                let y = backend.average_streams(&streams, Some(&gates), COUNT)?;
                backend.inject(&mut streams, &y, &logits)?;
                results.keep(&streams)?;
                results.keep(&backend.average_streams(&streams, None, COUNT)?)
            }))
        }
        Operation::Sinkhorn([tokens, columns]) => {
            let mut logits = inputs.values(tokens, columns)?;
            let base = inputs.values(1, columns)?;
            let connection = HyperConnection { scales: [0.7, 1.1, 1.6], base, iterations: 20, epsilon: 1e-3 };
            Ok(Box::new(move |results| {
                backend.stream_weights(&mut logits, &connection).and_then(|()| results.keep(&logits))
            }))
        }
        Operation::Streams([tokens, width]) => {
            let streams = inputs.values(tokens, STREAMS * width)?;
            let weights = inputs.values(tokens, STREAM_WEIGHTS)?;
            Ok(Box::new(move |results| {
                let y = backend.read_streams(&streams, &weights)?;
                results.keep(&y).and_then(|()| results.keep(&backend.write_streams(&streams, &y, &weights)?))
            }))
        }
        Operation::Draw([rows, vocabulary]) => {
            let logits = inputs.shaped(rows, vocabulary, |value| 20.0 * value)?;
            Ok(Box::new(move |results| {
                let tokens = backend.draw_tokens(&logits, 0.7, &Vec::from_iter(0..rows as u64))?;
                let tokens: Vec<f32> = tokens.into_iter().map(|token| token as f32).collect();
                results.values.iter_mut().for_each(|values| values.push(tokens.clone()));
                Ok(())
            }))
        }
        Operation::Divergence([tokens, vocabulary]) => {
            let reference = inputs.values(tokens, vocabulary)?;
            let mut candidate = inputs.values(tokens, vocabulary)?;
            backend.scale(&mut candidate, 0.02)?;
            backend.add(&mut candidate, &reference, 1.1)?;
            let next: Vec<u32> = (0..tokens).map(|_| inputs.below(vocabulary) as u32).collect();
            Ok(Box::new(move |results| {
                let rows = backend.divergence(&reference, &candidate, &next)?;
                let fields = |row: &crate::Divergence| {
                    [row.kld, row.same_top_token.into(), row.reference_loss, row.candidate_loss]
                };
                let columns = (0..4).map(|field| rows.iter().map(|row| fields(row)[field] as f32).collect());
                results.values.iter_mut().for_each(|values| values.extend(columns.clone()));
                Ok(())
            }))
        }
    }
}
