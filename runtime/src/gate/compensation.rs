//! Judges error compensation by what it claims: that a row which lies far from the source's still gives
//! nearly the source's output on real inputs.

use denforge_archs::{Batch, Role, TensorSpec};
use denforge_formats::{Fault, Result};
use denforge_kernels::Backend;

use super::control::Control;
use super::hearing::Hearing;
use super::inputs::{Heard, Tap};
use super::rows::Difference;
use super::sums::{MATRIX_MARGIN, ROW_MARGIN};
use super::tensors::Compared;
use crate::{Progress, sweep};

/// An expert sees only some of the tokens.
const DENSE_TOKENS: usize = 128;
const SPARSE_TOKENS: usize = 512;
/// Fewer say too little of a matrix.
const LEAST_TOKENS: usize = 8;
/// An expert that no token reached may lie this much further from the source than one that passed.
const UNREACHED_MARGIN: f64 = 1.25;

/// How far a matrix and its worst row lie from the source, in plain rounding's errors, and then its gain from one.
fn distances(difference: &Difference) -> [f64; 3] {
    let worst_row =
        difference.distant_rows.iter().map(|row| row.excess).fold(ROW_MARGIN / UNREACHED_MARGIN, f64::max);
    let gain = if difference.has_odd_gain { (difference.sums.gain() - 1.0).abs() } else { 0.0 };
    [difference.sums.excess().max(MATRIX_MARGIN / UNREACHED_MARGIN), worst_row, gain]
}

fn judge_tensor<B: Backend>(
    heard: &Heard<B>,
    expected: &Control,
    tensor: &Compared,
) -> Result<Option<Fault>> {
    let spec = &tensor.spec;
    let tapped = heard.inputs(spec, |matrix| {
        !spec.is_stack() || tensor.parts.get(matrix).is_some_and(|part| part.doubt.is_some())
    });
    let mut upheld = [0.0; 3];
    let mut unreached = Vec::new();
    for (part, (difference, inputs)) in
        tensor.parts.iter().zip(tapped.matrices.chunks(tapped.matrices.len() / spec.parts())).enumerate()
    {
        let Some(doubt) = &difference.doubt else { continue };
        if inputs[0].tokens < LEAST_TOKENS {
            unreached.push((part, doubt));
            continue;
        }
        let found = expected.candidate().part(spec, part)?;
        let hearing = Hearing {
            expected: expected.sides.expected(spec, part, None)?,
            found,
            precision: tensor.precision,
            inputs,
            tapped: &tapped,
        };
        if !hearing.upholds(difference) {
            return Ok(Some(
                tensor.fault_in(part, &format!("{doubt}, and its outputs show no error compensation")),
            ));
        }
        upheld = std::array::from_fn(|index| distances(difference)[index].max(upheld[index]));
    }
    let is_further = |part: usize| {
        distances(&tensor.parts[part])
            .iter()
            .zip(upheld)
            .any(|(&own, upheld)| own > UNREACHED_MARGIN * upheld)
    };
    Ok(unreached
        .into_iter()
        .find(|&(part, _)| is_further(part))
        .map(|(part, doubt)| tensor.fault_in(part, doubt)))
}

fn judge_stage<B: Backend>(tap: &Tap<B>, expected: &Control, tensors: &[&Compared]) -> Result<Vec<Fault>> {
    let probes = tap.probes(tensors.iter().map(|tensor| &tensor.spec))?;
    let mut faults = Vec::new();
    for readers in tensors.chunk_by(|a, b| a.spec.input() == b.spec.input() && a.spec.role == b.spec.role) {
        let heard = Heard::<B> { batch: tap.batch, seen: tap.see(&readers[0].spec)?, probes: &probes };
        for tensor in readers {
            faults.extend(judge_tensor(&heard, expected, tensor)?);
        }
    }
    Ok(faults)
}

/// The faults among the tensors that are in doubt. `expected` is the transformed source.
pub fn judge<B: Backend>(
    backend: &B,
    expected: &Control,
    windows: &[Vec<u32>],
    progress: &dyn Progress,
) -> Result<Vec<Fault>> {
    let candidate = expected.candidate();
    let doubted =
        expected.tensors.iter().filter(|tensor| tensor.damage().is_none() && tensor.doubt().is_some());
    let has_inputs = |Compared { spec, .. }: &&Compared| {
        let is_transposed = candidate.container().is_some_and(|file| spec.transposed_type_in(file).is_some());
        (spec.input().is_some() || spec.role == Role::Head)
            && spec.stage != TensorSpec::DRAFT
            && !is_transposed
    };
    let (heard, unheard): (Vec<&Compared>, Vec<&Compared>) = doubted.partition(has_inputs);
    let mut faults: Vec<Fault> = unheard.into_iter().filter_map(Compared::doubt).collect();
    let Some(last) = heard.last().map(|tensor| tensor.spec.stage) else { return Ok(faults) };

    let tokens =
        if heard.iter().any(|tensor| tensor.spec.is_routed()) { SPARSE_TOKENS } else { DENSE_TOKENS };
    let mut batch = Batch::default();
    for window in windows {
        let length = window.len().min(tokens - batch.tokens.len());
        if length > 0 {
            batch.push(&window[..length], 0);
        }
    }
    progress.begin("checking error compensation", last as u64 + 1);
    let mut streams = [sweep::no_input(backend)?, sweep::no_input(backend)?];
    for index in 0..=last {
        let stages =
            [sweep::load_stage(backend, expected, index)?, sweep::load_stage(backend, candidate, index)?];
        let tap = Tap { backend, batch: &batch, stages: [&*stages[0], &*stages[1]], streams: &streams };
        let own = Vec::from_iter(heard.iter().copied().filter(|tensor| tensor.spec.stage == index));
        faults.extend(judge_stage(&tap, expected, &own)?);
        if index < last {
            let [source, file] = streams;
            streams = [
                sweep::forward(backend, &*stages[0], &batch, source)?,
                sweep::forward(backend, &*stages[1], &batch, file)?,
            ];
        }
        sweep::Network::release(expected, index);
        progress.step(1)?;
    }
    Ok(faults)
}
