//! Fused attention of many heads over one cache whose rows are both key and value.

use rayon::prelude::*;

use super::heads::{MAX_KEYS, Queries, VECTORS, keys_per_tile};
use super::primitives::buffer::Window;
use super::primitives::tile::spans;
use super::sequences::for_each_run;
use super::simd::{Kernel, MAX_PANEL_VECTORS, Simd};
use super::{Buffer, Isa, lanes};
use crate::{Batch, SharedAttention, SharedCache, padded};

/// A multiple of the heads in every instruction set's panel.
const HEADS: usize = 32;
/// Heads that share one pass over the values.
const HEADS_PER_TILE: usize = 4;
/// Keys scored before the softmax is brought up to date; a multiple of every tile's.
const SPAN: usize = 48;

pub fn attend(
    isa: Isa,
    [q, k]: [&Buffer; 2],
    attention: &SharedAttention<Buffer>,
    selected: Option<&Buffer>,
    batch: &Batch,
    caches: &mut [SharedCache<Buffer>],
) -> Buffer {
    let heads = attention.sinks.len();
    let depth = k.columns();
    assert_eq!(q.columns(), heads * depth);
    let mut fresh = Buffer::zeros(k.rows(), padded(depth));
    fresh.for_each_row(isa, |row, out| out[..depth].copy_from_slice(k.row(row)));
    // A single token has only its heads to share among threads.
    let per_task = if q.rows() == 1 && heads <= HEADS { HEADS / 2 } else { HEADS };
    let mut result = Buffer::new(q.rows(), q.columns());
    let parts = heads.div_ceil(per_task);
    let out = result.share();
    for_each_run(batch, caches, |run, SharedCache { recent, entries }| {
        (run.rows.start * parts..run.rows.end * parts).into_par_iter().for_each(|task| {
            let row = task / parts;
            let first = task % parts * per_task;
            let position = run.position_of(row);
            let heads = first..heads.min(first + per_task);
            let window = (position + 1).saturating_sub(attention.window)..position + 1;
            let recent = window.filter_map(|at| match run.row_of(at) {
                Some(row) => Some(fresh.row(row)),
                None => recent.as_ref().map(|ring| ring.recall(at)),
            });
            let visible = (position + 1).checked_div(attention.ratio).unwrap_or(0);
            let chosen = selected.map_or(&[][..], |selected| selected.row(row));
            let chosen = chosen.iter().take_while(|&&entry| entry >= 0.0).map(|&entry| entry as usize);
            let all = 0..if selected.is_some() { 0 } else { visible };
            let older = all.chain(chosen).filter_map(|entry| entries.map(|entries| entries.row(entry)));
            let columns = heads.start * depth..heads.end * depth;
            isa.run(Task {
                queries: &q.row(row)[columns.clone()],
                sinks: &attention.sinks[heads],
                scale: attention.scale,
                keys: recent.chain(older),
                // SAFETY: there is one task for each pair of a row and a run of heads.
                out: unsafe { out.window(row..row + 1, columns) },
            });
        });
        if let Some(ring) = recent {
            run.remember(ring, |row, place| place.copy_from_slice(fresh.row(row)));
        }
    });
    result
}

struct Task<'a, Keys> {
    queries: &'a [f32],
    sinks: &'a [f32],
    scale: f32,
    /// Padded rows.
    keys: Keys,
    out: Window<'a>,
}

impl<'a, Keys: Iterator<Item = &'a [f32]>> Kernel for Task<'a, Keys> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let heads = self.sinks.len();
        let depth = self.queries.len() / heads;
        let queries = Queries::new(simd, self.queries, depth);
        let mut sums = Buffer::zeros(heads.next_multiple_of(HEADS_PER_TILE), padded(depth));
        // The sink is a key with no value.
        let mut peaks = [0.0; HEADS];
        let mut masses = [1.0; HEADS];
        peaks[..heads].copy_from_slice(self.sinks);
        let mut keys = [self.queries; SPAN + MAX_KEYS];
        let mut scores = [[0.0_f32; HEADS]; SPAN];
        loop {
            let count = keys[..SPAN].iter_mut().zip(&mut self.keys).map(|(place, key)| *place = key).count();
            if count == 0 {
                break;
            }
            for panel in 0..queries.panels() {
                for tile in spans(0..count, keys_per_tile::<S>()) {
                    let Some(rows) = keys[tile.start..].first_chunk() else { continue };
                    let dots = queries.dots(simd, panel, rows);
                    for key in 0..keys_per_tile::<S>() {
                        for vector in 0..VECTORS {
                            let to = &mut scores[tile.start + key][(panel * VECTORS + vector) * S::LANES..]
                                [..S::LANES];
                            let score = simd.mul(dots[key][vector], simd.splat(self.scale));
                            // SAFETY: `to` is one vector long.
                            unsafe { simd.store(to.as_mut_ptr(), score) };
                        }
                    }
                }
            }
            let shrinks = soften(&mut scores[..count], &mut peaks, &mut masses);
            add_values(simd, &keys[..count], &scores, &shrinks, &mut sums);
        }
        for (head, out) in self.out.row(0).chunks_exact_mut(depth).enumerate() {
            let gain = 1.0 / masses[head];
            for (out, sum) in out.iter_mut().zip(sums.row(head)) {
                *out = sum * gain;
            }
        }
    }
}

/// Turns scores into weights. Returns the factors by which earlier weights shrink under the new peaks.
#[inline(always)]
fn soften(scores: &mut [[f32; HEADS]], peaks: &mut [f32; HEADS], masses: &mut [f32; HEADS]) -> [f32; HEADS] {
    let mut shrinks = *peaks;
    for row in scores.iter() {
        for head in 0..HEADS {
            peaks[head] = if row[head] > peaks[head] { row[head] } else { peaks[head] };
        }
    }
    for head in 0..HEADS {
        shrinks[head] = lanes::exp(shrinks[head] - peaks[head]);
        masses[head] *= shrinks[head];
    }
    for row in scores {
        for head in 0..HEADS {
            row[head] = lanes::exp(row[head] - peaks[head]);
            masses[head] += row[head];
        }
    }
    shrinks
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
fn add_values<S: Simd>(
    simd: S,
    keys: &[&[f32]],
    weights: &[[f32; HEADS]],
    shrinks: &[f32; HEADS],
    sums: &mut Buffer,
) {
    let stride = sums.columns();
    assert!(keys.iter().all(|key| key.len() == stride) && stride.is_multiple_of(S::PANEL));
    for column in (0..stride).step_by(S::PANEL) {
        for (tile, sums) in sums.chunks_exact_mut(HEADS_PER_TILE * stride).enumerate() {
            let corner = sums[column..].as_mut_ptr();
            let first = tile * HEADS_PER_TILE % HEADS;
            let at = |head: usize, vector: usize| corner.wrapping_add(head * stride + vector * S::LANES);
            let mut totals = [[simd.splat(0.0); MAX_PANEL_VECTORS]; HEADS_PER_TILE];
            // SAFETY: every key and every row of the sums has a whole panel at `column`.
            unsafe {
                for head in 0..HEADS_PER_TILE {
                    for vector in 0..S::PANEL_VECTORS {
                        totals[head][vector] =
                            simd.mul(simd.load(at(head, vector)), simd.splat(shrinks[first + head]));
                    }
                }
                for (key, weights) in keys.iter().zip(weights) {
                    for vector in 0..S::PANEL_VECTORS {
                        let values = simd.load(key.as_ptr().add(column + vector * S::LANES));
                        for head in 0..HEADS_PER_TILE {
                            let weight = simd.splat(weights[first + head]);
                            totals[head][vector] = simd.mul_add(weight, values, totals[head][vector]);
                        }
                    }
                }
                for head in 0..HEADS_PER_TILE {
                    for vector in 0..S::PANEL_VECTORS {
                        simd.store(at(head, vector), totals[head][vector]);
                    }
                }
            }
        }
    }
}
