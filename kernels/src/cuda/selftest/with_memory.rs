//! Jobs for the operations that remember a sequence from one batch to the next.

use denforge_formats::Result;

use super::inputs::{Inputs, rope};
use super::operations::{Job, Operation};
use crate::{
    Backend, Batch, Candidates, Compressor, Convolution, DeltaRule, Indexer, Pairing, Placement, Rope, Scan,
    SharedAttention, SharedCache, Softmax, padded,
};

const TAPS: usize = 4;
const INDEXER_RATIO: usize = 4;

/// Entries spread evenly over those that each position sees.
fn selection<B: Backend>(backend: &B, batch: &Batch, ratio: usize, top_k: usize) -> Result<B::Buf> {
    let row = |&position: &u32| {
        let visible = (position as usize + 1) / ratio;
        (0..top_k).map(
            move |place| if place < visible { (place * visible.max(top_k) / top_k) as f32 } else { -1.0 },
        )
    };
    backend.upload(&batch.positions.iter().flat_map(row).collect::<Vec<_>>(), top_k)
}

pub fn prepare<'a, B: Backend>(
    operation: Operation,
    mut inputs: Inputs<'a, B>,
    batches: Vec<Batch>,
) -> Result<Job<'a, B>> {
    let backend = inputs.backend;
    let sequences = batches[0].lengths.len();
    let length = batches.iter().flat_map(|batch| &batch.positions).max().map_or(0, |&last| last as usize + 1);
    let each = |inputs: &mut Inputs<B>, make: &dyn Fn(&mut Inputs<B>) -> Result<B::Buf>| {
        (0..sequences).map(|_| make(inputs)).collect::<Result<Vec<_>>>()
    };
    // For each batch, a buffer of each width.
    let rows = |inputs: &mut Inputs<B>, widths: &[usize]| {
        let draw = |batch: &Batch| {
            let draw = |&width: &usize| match operation {
                Operation::Index { .. } => inputs.integers(batch.tokens.len(), width),
                _ => inputs.values(batch.tokens.len(), width),
            };
            Ok((batch.clone(), widths.iter().map(draw).collect::<Result<Vec<_>>>()?))
        };
        batches.iter().map(draw).collect::<Result<Vec<_>>>()
    };
    Ok(match operation {
        Operation::Attention { shape, window, kv, activations, steps: (start, _) } => {
            let backend = backend.with_activations(activations);
            let widths = [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| heads * shape.head_dim);
            let scale = 0.1;
            // Models that have sinks have windows too.
            let sinks = window.map(|_| inputs.values(1, shape.heads)).transpose()?;
            // Too short a plan makes the caches grow.
            let planned = if start == 0 { 3 } else { length };
            let placed = backend.with_placement(Placement { kv, ..Placement::default() });
            let mut caches = (0..sequences)
                .map(|_| placed.kv_cache(shape, window, planned))
                .collect::<Result<Vec<_>>>()?;
            for cache in caches.iter_mut().filter(|_| start > 0) {
                let mut prompt = Batch::default();
                let [q, k, v] = widths.map(|width| inputs.values(start, width));
                prompt.push(&vec![0; start], 0);
                backend.attention([&q?, &k?, &v?], &Softmax::plain(scale), &prompt, &mut [cache])?;
                *cache = backend.copy_kv_cache(cache)?;
            }
            let steps = rows(&mut inputs, &widths)?;
            Box::new(move |results| {
                let caches = &mut Vec::from_iter(&mut caches);
                let softmax = Softmax { sinks: sinks.as_ref(), ..Softmax::plain(scale) };
                steps.iter().try_for_each(|(batch, x)| {
                    results.keep(&backend.attention([&x[0], &x[1], &x[2]], &softmax, batch, caches)?)
                })
            })
        }
        Operation::Blocks { shape, kv, length: block, top_k, .. } => {
            let placed = backend.with_placement(Placement { kv, ..Placement::default() });
            let mut caches =
                (0..sequences).map(|_| placed.kv_cache(shape, None, length)).collect::<Result<Vec<_>>>()?;
            let widths = [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| heads * shape.head_dim);
            let steps = rows(&mut inputs, &widths)?;
            Box::new(move |results| {
                let caches = &mut Vec::from_iter(&mut caches);
                steps.iter().try_for_each(|(batch, x)| {
                    let kept = backend.positions_in_blocks(
                        &selection(backend, batch, block, top_k)?,
                        block,
                        batch,
                    )?;
                    let softmax = Softmax { selected: Some(&kept), ..Softmax::plain(0.1) };
                    results.keep(&kept)?;
                    results.keep(&backend.attention([&x[0], &x[1], &x[2]], &softmax, batch, caches)?)
                })
            })
        }
        Operation::Shared { heads, head_dim, window, ratio, top_k, .. } => {
            let attention = SharedAttention { window, ratio, scale: 0.1, sinks: inputs.values(1, heads)? };
            let mut rings = each(&mut inputs, &|inputs| inputs.entries(window, head_dim))?;
            let entries = each(&mut inputs, &|inputs| inputs.entries(length / ratio.max(1) + 1, head_dim))?;
            let selections = batches
                .iter()
                .map(|batch| top_k.map(|top_k| selection(backend, batch, ratio, top_k)).transpose());
            let selections = selections.collect::<Result<Vec<_>>>()?;
            let steps = rows(&mut inputs, &[heads * head_dim, head_dim])?;
            Box::new(move |results| {
                let entries = entries.iter().map(|entries| (ratio > 0).then_some(entries));
                let rings = rings.iter_mut().map(|ring| (window > 0).then_some(ring));
                let caches = rings.zip(entries).map(|(recent, entries)| SharedCache { recent, entries });
                let caches = &mut Vec::from_iter(caches);
                steps.iter().zip(&selections).try_for_each(|((batch, x), selected)| {
                    let out = backend.shared_attention(
                        [&x[0], &x[1]],
                        &attention,
                        selected.as_ref(),
                        batch,
                        caches,
                    );
                    results.keep(&out?)
                })
            })
        }
        Operation::Convolve { channels, .. } => {
            let taps = inputs.values(TAPS, channels)?;
            let convolution = Convolution { first_column: 5, taps, bias: inputs.values(1, channels)? };
            let mut rings = each(&mut inputs, &|_| backend.zeros(TAPS, channels))?;
            let steps = rows(&mut inputs, &[channels + 8])?;
            Box::new(move |results| {
                let rings = &mut Vec::from_iter(&mut rings);
                steps.iter().try_for_each(|(batch, x)| {
                    results.keep(&backend.convolve(&x[0], &convolution, batch, rings)?)
                })
            })
        }
        Operation::Scan { heads, head_dim, groups, state_size, .. } => {
            let step_bias = inputs.values(1, heads)?;
            let skip = inputs.values(1, heads)?;
            let decay = inputs.shaped(1, heads, |value| -0.02 - value.abs())?;
            let step_limits = [0.05, 3.0];
            let scan = Scan { heads, head_dim, groups, state_size, step_limits, step_bias, decay, skip };
            let mut states = each(&mut inputs, &|_| backend.zeros(heads, state_size * head_dim))?;
            let convolved = heads * head_dim + 2 * groups * state_size;
            let steps = rows(&mut inputs, &[heads * head_dim + convolved + heads, convolved])?;
            Box::new(move |results| {
                let states = &mut Vec::from_iter(&mut states);
                steps.iter().try_for_each(|(batch, x)| {
                    results.keep(&backend.scan([&x[0], &x[1]], &scan, batch, states)?)
                })
            })
        }
        Operation::DeltaRule { shape, by_row, .. } => {
            let heads = shape.value_heads;
            let alphas = heads * if by_row { shape.key_dim } else { 1 };
            let step_bias = inputs.values(1, alphas)?;
            let decay = inputs.shaped(1, heads, |value| -0.01 - 0.1 * value.abs())?;
            let key_run = if by_row { heads / shape.key_heads } else { 1 };
            let lower_bound = by_row.then_some(-0.3);
            let rule = DeltaRule { shape, key_run, epsilon: 0.1, step_bias, decay, lower_bound };
            let mut states = each(&mut inputs, &|_| backend.zeros(heads, shape.key_dim * shape.value_dim))?;
            let steps = rows(&mut inputs, &[shape.channels(), alphas, heads])?;
            Box::new(move |results| {
                let states = &mut Vec::from_iter(&mut states);
                steps.iter().try_for_each(|(batch, x)| {
                    results.keep(&backend.delta_rule([&x[0], &x[1], &x[2]], &rule, batch, states)?)
                })
            })
        }
        Operation::Compress { head_dim, ratio, overlaps, is_mean, .. } => {
            let width = head_dim * (1 + usize::from(overlaps));
            let position_bias = (!is_mean).then(|| inputs.values(ratio, width)).transpose()?;
            let norm = (!is_mean).then(|| inputs.values(1, head_dim)).transpose()?;
            let pairing = if is_mean { Pairing::Halves } else { Pairing::Adjacent };
            let rope = Rope { pairing, ..rope(head_dim, 8) };
            let compressor = Compressor { ratio, overlaps, position_bias, norm, epsilon: 1e-3, rope };
            let mut rings =
                each(&mut inputs, &|_| backend.zeros(compressor.ring_shape().0, compressor.ring_shape().1))?;
            let mut entries = each(&mut inputs, &|_| backend.zeros(length / ratio, padded(head_dim)))?;
            let steps = rows(&mut inputs, &[width, width])?;
            Box::new(move |results| {
                let states = &mut rings.iter_mut().zip(&mut entries).map(<[_; 2]>::from).collect::<Vec<_>>();
                steps.iter().try_for_each(|(batch, x)| {
                    backend.compress([&x[0], &x[1]], &compressor, batch, states)
                })?;
                entries.iter().try_for_each(|entries| results.keep(entries))
            })
        }
        Operation::Index { heads, head_dim, top_k, run, .. } => {
            let entries = each(&mut inputs, &|inputs| inputs.entries(length / INDEXER_RATIO, head_dim))?;
            let steps = rows(&mut inputs, &[heads * head_dim, heads])?;
            let indexer = Indexer { ratio: INDEXER_RATIO, top_k, run: None };
            Box::new(move |results| {
                let entries = &Vec::from_iter(&entries);
                steps.iter().try_for_each(|(batch, x)| {
                    let select = |indexer, among| {
                        backend.select_entries([&x[0], &x[1]], indexer, among, batch, entries)
                    };
                    let Some(length) = run else { return results.keep(&select(indexer, None)?) };
                    let runs = &select(Indexer { run, ..indexer }, None)?;
                    results.keep(runs)?;
                    let among = Some(Candidates { runs, length });
                    let wider = Indexer { top_k: 2 * top_k, ..indexer };
                    results.keep(&backend.select_entries([&x[0], &x[1]], wider, among, batch, entries)?)
                })
            })
        }
        Operation::Store { width, ratio, .. } => {
            let mut rings = each(&mut inputs, &|inputs| inputs.values(1, width))?;
            let mut entries = each(&mut inputs, &|_| backend.zeros(length / ratio, padded(width)))?;
            let steps = rows(&mut inputs, &[width])?;
            Box::new(move |results| {
                for (batch, x) in &steps {
                    let before = backend.previous_rows(&x[0], batch, &mut Vec::from_iter(&mut rings))?;
                    results.keep(&before)?;
                    backend.store_entries(&before, ratio, batch, &mut Vec::from_iter(&mut entries))?;
                }
                entries.iter().try_for_each(|entries| results.keep(entries))
            })
        }
        _ => unreachable!("{operation:?} has no memory"),
    })
}
