//! The lightning indexer: one fused kernel, in which a score's heads live and die in registers.

use bytemuck::cast_slice_mut;
use denforge_formats::{Result, ensure};
use half::f16;
use rayon::prelude::*;

use super::heads::{MAX_KEYS, Queries, VECTORS, keys_per_tile};
use super::primitives::tile::spans;
use super::simd::{Kernel, Simd};
use super::{Buffer, Isa, lanes};
use crate::{Batch, Candidates, Indexer};

/// Enough keys to pay for arranging a query's heads.
const KEYS_PER_TASK: usize = 1536;
/// Queries whose scores exist at one time.
const QUERIES_PER_TILE: usize = 32;

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub values: &'a [T],
    /// Rows and columns.
    pub shape: [usize; 2],
    /// The steps between rows and between columns.
    pub strides: [usize; 2],
}

impl<'a, T> View<'a, T> {
    pub fn contiguous(values: &'a [T], columns: usize) -> Self {
        Self { values, shape: [values.len() / columns, columns], strides: [columns, 1] }
    }

    fn check(&self, name: &str) -> Result<()> {
        let [rows, columns] = self.shape;
        let [stride, step] = self.strides;
        ensure!(rows > 0 && columns > 0, "the indexer's {name} is empty");
        ensure!(step == 1 || columns == 1, "the indexer's {name} is transposed; make its rows contiguous");
        let end = (rows - 1).saturating_mul(stride).saturating_add(columns);
        ensure!(end <= self.values.len(), "the indexer's {name} is larger than its buffer");
        Ok(())
    }

    /// A single row serves for every index.
    #[inline(always)]
    fn row(&self, row: usize) -> &'a [T] {
        &self.values[row.min(self.shape[0] - 1) * self.strides[0]..][..self.shape[1]]
    }
}

/// `out[q][k] = mask[q][k] + Σ_h weights[q][h] relu(queries[q][h] · keys[k])`.
///
/// The mask's rows repeat to cover the queries. Keys that it hides with `-∞` cost no arithmetic.
pub fn scores(
    isa: Isa,
    [queries, keys, weights]: [View<f32>; 3],
    mask: View<f16>,
    out: &mut [f32],
) -> Result<()> {
    queries.check("query")?;
    keys.check("key")?;
    weights.check("weight")?;
    mask.check("mask")?;
    let [count, heads] = weights.shape;
    let [length, depth] = keys.shape;
    ensure!(
        queries.shape == [count, heads * depth] && out.len() == count * length,
        "the indexer's queries, keys, weights and result disagree in shape"
    );
    ensure!(
        count.is_multiple_of(mask.shape[0]) && mask.shape[1] == length,
        "a mask of {:?} does not broadcast to {count} queries and {length} keys",
        mask.shape
    );
    out.par_chunks_exact_mut(length).enumerate().for_each(|(query, out)| {
        let heads = queries.row(query);
        let weights = weights.row(query);
        let mask = mask.row(query % mask.shape[0]);
        let pieces = out.par_chunks_mut(KEYS_PER_TASK).zip(mask.par_chunks(KEYS_PER_TASK)).enumerate();
        pieces.for_each(|(piece, (out, mask))| {
            isa.run(Task { heads, weights, keys, first_key: piece * KEYS_PER_TASK, mask, out });
        });
    });
    Ok(())
}

struct Task<'a> {
    heads: &'a [f32],
    weights: &'a [f32],
    keys: View<'a, f32>,
    first_key: usize,
    mask: &'a [f16],
    out: &'a mut [f32],
}

impl Kernel for Task<'_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn run<S: Simd>(self, simd: S) {
        let Self { keys, first_key, mask, out, .. } = self;
        let queries = Queries::new(simd, self.heads, keys.shape[1]);
        let mut weights = Buffer::zeros(queries.panels(), VECTORS * S::LANES);
        weights[..self.weights.len()].copy_from_slice(self.weights);
        for tile in spans(0..out.len(), keys_per_tile::<S>()) {
            if mask[tile.clone()].iter().all(|bias| bias.to_bits() == f16::NEG_INFINITY.to_bits()) {
                out[tile].fill(f32::NEG_INFINITY);
                continue;
            }
            let mut rows = [self.heads; MAX_KEYS];
            let mut totals = [simd.splat(0.0); MAX_KEYS];
            for key in 0..MAX_KEYS {
                rows[key] = keys.row(first_key + tile.start + key);
            }
            for panel in 0..queries.panels() {
                let dots = queries.dots(simd, panel, &rows);
                for vector in 0..VECTORS {
                    // SAFETY: a row of `weights` is `VECTORS` whole vectors.
                    let weights = unsafe { simd.load(weights.row(panel)[vector * S::LANES..].as_ptr()) };
                    for key in 0..keys_per_tile::<S>() {
                        totals[key] = simd.mul_add(simd.relu(dots[key][vector]), weights, totals[key]);
                    }
                }
            }
            for (key, &total) in tile.zip(&totals) {
                out[key] = simd.sum(total) + mask[key].to_f32_const();
            }
        }
    }
}

pub(super) fn select(
    isa: Isa,
    [queries, weights]: [&Buffer; 2],
    indexer: Indexer,
    among: Option<Candidates<Buffer>>,
    batch: &Batch,
    entries: &[&Buffer],
) -> Result<Buffer> {
    let Indexer { ratio, top_k, .. } = indexer;
    let mut out = Buffer::new(queries.rows(), top_k);
    let depth = queries.columns() / weights.columns();
    for (run, entries) in batch.runs().zip(entries) {
        let visible = |row: usize| (run.position_of(row) + 1) / ratio;
        // Sized by the cache's room, not its contents, so that every step reuses the same scratch.
        let [mut all, mut masks] =
            [(); 2].map(|()| Buffer::new(run.rows.len().min(QUERIES_PER_TILE), entries.room()));
        for rows in spans(run.rows.clone(), QUERIES_PER_TILE) {
            let length = visible(rows.end - 1).max(1);
            let all = &mut all[..rows.len() * length];
            if indexer.choices(length) > top_k {
                let mask = &mut cast_slice_mut::<f32, f16>(&mut masks)[..all.len()];
                for (row, mask) in rows.clone().zip(mask.chunks_exact_mut(length)) {
                    mask.fill(f16::NEG_INFINITY);
                    reveal(&mut mask[..visible(row)], among.as_ref(), row);
                }
                let [queries, weights] = [queries, weights].map(|x| {
                    View::contiguous(&x[rows.start * x.columns()..rows.end * x.columns()], x.columns())
                });
                let keys = View { values: entries, shape: [length, depth], strides: [entries.columns(), 1] };
                scores(isa, [queries, keys, weights], View::contiguous(mask, length), all)?;
            }
            // The mask has served, so its room now holds each query's ranking.
            let places = out[rows.start * top_k..rows.end * top_k].par_chunks_exact_mut(top_k);
            let scratch = all.par_chunks_exact_mut(length).zip(masks.par_chunks_exact_mut(length));
            places.zip(scratch).zip(rows).for_each(|((out, (scores, order)), row)| {
                if let Some(run) = indexer.run {
                    pool(&mut scores[..visible(row)], run);
                }
                keep_best(scores, &mut cast_slice_mut(order)[..indexer.choices(visible(row))], out);
            });
        }
    }
    Ok(out)
}

pub(super) fn positions_in_blocks(isa: Isa, selected: &Buffer, length: usize, batch: &Batch) -> Buffer {
    let mut out = Buffer::new(selected.rows(), (selected.columns() + 1) * length - 1);
    out.for_each_row(isa, |row, out| {
        let seen = batch.positions[row] as usize + 1;
        let blocks = selected.row(row).iter().take_while(|&&block| block >= 0.0);
        let finished = blocks.flat_map(|&block| (block as usize * length..).take(length));
        out.fill(-1.0);
        for (out, position) in out.iter_mut().zip(finished.chain(seen / length * length..seen)) {
            *out = position as f32;
        }
    });
    out
}

/// Lets a row see its candidates, or else all.
fn reveal(mask: &mut [f16], among: Option<&Candidates<Buffer>>, row: usize) {
    let Some(Candidates { runs, length }) = among else { return mask.fill(f16::ZERO) };
    for &run in runs.row(row).iter().take_while(|&&run| run >= 0.0) {
        if let Some(entries) = mask.chunks_mut(*length).nth(run as usize) {
            entries.fill(f16::ZERO);
        }
    }
}

/// Puts each run's score in the place of its number.
fn pool(scores: &mut [f32], length: usize) {
    let visible = scores.len();
    for (number, run) in spans(0..visible, length).enumerate() {
        scores[number] = if run.end == visible { f32::INFINITY } else { lanes::max(&scores[run]) };
    }
}

fn keep_best(scores: &[f32], order: &mut [u32], out: &mut [f32]) {
    order.iter_mut().zip(0..).for_each(|(place, entry)| *place = entry);
    let kept = out.len().min(order.len());
    if kept < order.len() {
        order.select_nth_unstable_by_key(kept, |&entry| (!lanes::ordered(scores[entry as usize]), entry));
        order[..kept].sort_unstable();
    }
    out[kept..].fill(-1.0);
    out.iter_mut().zip(order).for_each(|(out, entry)| *out = *entry as f32);
}
