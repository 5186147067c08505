//! Fused causal attention over a paged cache. Scores exist for a few rows and pages at a time.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use denforge_formats::Result;
use rayon::prelude::*;

use super::cache::{scratch_floats, value_stride};
use super::packing::spread;
use super::pages::PAGE;
use super::primitives::buffer::{SharedBuffer, Window};
use super::primitives::tile::{Product, Strided, TILE_ROWS, spans};
use super::sequences::for_each_run;
use super::simd::{Kernel, Simd};
use super::{Buffer, Isa, KvCache, lanes};
use crate::{Batch, HeadShape, Softmax};

/// Keys scored before the softmax is brought up to date.
const SPAN: usize = 8 * PAGE;
const QUERIES_PER_TASK: usize = 8 * TILE_ROWS;

/// Adds the packed entries that it reads to `reads`. The caches have one format.
pub fn attend(
    isa: Isa,
    reads: &AtomicU64,
    qkv: [&Buffer; 3],
    softmax: &Softmax<Buffer>,
    batch: &Batch,
    caches: &mut [&mut KvCache],
) -> Result<Buffer> {
    let record = caches.first().and_then(|cache| cache.record());
    let spread_qkv = record.map(|record| {
        qkv.map(|x| {
            let mut x = x.clone();
            spread(isa, &mut x, &record);
            x
        })
    });
    let [q, k, v] = spread_qkv.as_ref().map_or(qkv, |qkv| qkv.each_ref());
    assert!(batch.positions.len() == q.rows() && k.len() == v.len());
    let mut result = Buffer::new(q.rows(), q.columns());
    let failure = OnceLock::new();
    let out = &result.share();
    for_each_run(batch, caches, |run, cache| {
        let HeadShape { heads, kv_heads, head_dim } = cache.shape;
        assert!(q.columns() == heads * head_dim && k.columns() == kv_heads * head_dim);
        let floats = run.rows.start * k.columns()..run.rows.end * k.columns();
        if let Err(error) = cache.store(isa, run.positions.clone(), [&k[floats.clone()], &v[floats]]) {
            return drop(failure.set(error));
        }
        let tokens_per_task = (QUERIES_PER_TASK / (heads / kv_heads)).max(1);
        // Tokens with selections of their own cannot share keys, so each has its own tasks.
        let budget = softmax.selected.map_or(usize::MAX, Buffer::columns);
        let seeing_all = budget.saturating_sub(run.positions.start).min(run.rows.len());
        let shared_cuts = seeing_all.div_ceil(tokens_per_task);
        let cuts = shared_cuts + run.rows.len() - seeing_all;
        (0..kv_heads * cuts).into_par_iter().with_max_len(4).for_each(|task| {
            let cut = task % cuts;
            let tokens = match cut.checked_sub(shared_cuts) {
                None => cut * tokens_per_task..seeing_all.min((cut + 1) * tokens_per_task),
                Some(later) => seeing_all + later..seeing_all + later + 1,
            };
            let rows = run.rows.start + tokens.start..run.rows.start + tokens.end;
            let first_position = run.position_of(rows.start);
            let kept =
                softmax.selected.filter(|_| cut >= shared_cuts).map(|selected| selected.row(rows.start));
            let kv_head = task / cuts;
            isa.run(Task { q, cache, kv_head, rows, first_position, kept, softmax, out, reads });
        });
        cache.forget(run.positions.end);
    });
    if let Some(record) = record {
        spread(isa, &mut result, &record);
    }
    failure.into_inner().map_or(Ok(result), Err)
}

/// Some tokens of one sequence against one key-value head, for every query head that shares it.
struct Task<'a> {
    q: &'a Buffer,
    cache: &'a KvCache,
    kv_head: usize,
    rows: Range<usize>,
    first_position: usize,
    /// The only positions that its one token sees, filled up with -1.
    kept: Option<&'a [f32]>,
    softmax: &'a Softmax<'a, Buffer>,
    out: &'a SharedBuffer<'a>,
    reads: &'a AtomicU64,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let HeadShape { heads, kv_heads, head_dim } = self.cache.shape;
        let group = heads / kv_heads;
        let value_stride = value_stride(head_dim);
        let count = self.rows.len() * group;
        let columns = self.kv_head * group * head_dim..(self.kv_head + 1) * group * head_dim;
        // One more line than a power of two, so that the rows fall into different cache sets.
        let score_stride = SPAN + lanes::LANES;

        let mut scratch = Buffer::new(count, score_stride + value_stride + head_dim + 2);
        let (scores, rest) = scratch.split_at_mut(count * score_stride);
        let (sums, rest) = rest.split_at_mut(count * value_stride);
        let (queries, rest) = rest.split_at_mut(count * head_dim);
        let (peaks, masses) = rest.split_at_mut(count);
        let copies_pages = self.cache.record().is_some() || self.kept.is_some();
        let mut unpacked = copies_pages.then(|| Buffer::new(1, scratch_floats(head_dim)));
        let unpacked = unpacked.as_deref_mut().unwrap_or_default();
        let mut reads = 0;
        sums.fill(0.0);
        masses.fill(0.0);
        peaks.fill(f32::MIN);
        if let Some(sinks) = self.softmax.sinks {
            // A sink is a first key whose value is zero.
            masses.fill(1.0);
            peaks
                .chunks_mut(group)
                .for_each(|peaks| peaks.copy_from_slice(&sinks[self.kv_head * group..][..group]));
        }
        for (row, scaled) in self.rows.clone().zip(queries.chunks_exact_mut(columns.len())) {
            for (scaled, value) in scaled.iter_mut().zip(&self.q.row(row)[columns.clone()]) {
                *scaled = value * self.softmax.scale;
            }
        }

        for tier in &self.cache.tiers {
            // Kept positions are gathered into pages of their own, and count from zero there.
            let kept = self.kept.map(|kept| within(kept, tier.band.seen_from(self.first_position)));
            let seen_by = |query: usize| match kept {
                Some(kept) => 0..kept.len(),
                None => tier.band.seen_from(self.first_position + query / group),
            };
            // Queries whose window has left a tier see none of it, and say nothing of where it ends.
            let seen = (0..count).step_by(group).map(seen_by).filter(|seen| !seen.is_empty());
            let Some(all) = seen.reduce(|first, last| first.start..last.end) else { continue };
            let depth = |tile: &Range<usize>, page: &Range<usize>| {
                seen_by(tile.end - 1).end.min(page.end).saturating_sub(page.start)
            };
            // Spans start at fixed positions, so that sums do not depend on how queries are grouped.
            for span in spans(all.start / SPAN * SPAN..all.end, SPAN) {
                let span = span.start.max(all.start / PAGE * PAGE)..span.end;
                for page in spans(span.clone(), PAGE) {
                    let keys = match kept {
                        Some(kept) => tier.gathered_keys(simd, &kept[page.clone()], self.kv_head, unpacked),
                        None => tier.keys(simd, page.start / PAGE, self.kv_head, unpacked),
                    };
                    for tile in spans(0..count, TILE_ROWS) {
                        for column in (0..depth(&tile, &page)).step_by(S::PANEL) {
                            let left =
                                Strided { values: &queries[tile.start * head_dim..], stride: head_dim };
                            let right = Strided { values: &keys[column..], stride: PAGE };
                            let product = Product { left, right, depth: head_dim, accumulate: false };
                            let column = page.start - span.start + column;
                            product.write(simd, &mut Window::of(scores, score_stride), tile.clone(), column);
                        }
                    }
                }
                let rows = scores.chunks_exact_mut(score_stride).zip(sums.chunks_exact_mut(value_stride));
                for (query, (row, sum)) in rows.enumerate() {
                    let within = |position: usize| position.min(span.end).saturating_sub(span.start);
                    let visible = within(seen_by(query).start)..within(seen_by(query).end);
                    reads += if tier.record.is_some() { visible.len() } else { 0 };
                    let row = &mut row[..span.len().next_multiple_of(PAGE)];
                    let shrink = soften::<S>(row, visible, &mut peaks[query], &mut masses[query]);
                    for value in sum {
                        *value *= shrink;
                    }
                }
                for page in spans(span.clone(), PAGE) {
                    let values = match kept {
                        Some(kept) => tier.gathered_values(simd, &kept[page.clone()], self.kv_head, unpacked),
                        None => tier.values(simd, page.start / PAGE, self.kv_head, unpacked),
                    };
                    for tile in spans(0..count, TILE_ROWS) {
                        let depth = depth(&tile, &page);
                        for column in (0..if depth == 0 { 0 } else { head_dim }).step_by(S::PANEL) {
                            let first = tile.start * score_stride + page.start - span.start;
                            let left = Strided { values: &scores[first..], stride: score_stride };
                            let right = Strided { values: &values[column..], stride: value_stride };
                            let product = Product { left, right, depth, accumulate: true };
                            product.write(simd, &mut Window::of(sums, value_stride), tile.clone(), column);
                        }
                    }
                }
            }
        }
        if reads > 0 {
            self.reads.fetch_add(2 * (reads / group) as u64, Ordering::Relaxed);
        }

        // SAFETY: `attend` makes one task for each pair of a run of rows and a key-value head.
        let mut out = unsafe { self.out.window(self.rows, columns) };
        for (query, (sum, mass)) in sums.chunks_exact(value_stride).zip(masses).enumerate() {
            let head = &mut out.row(query / group)[query % group * head_dim..][..head_dim];
            let gain = 1.0 / *mass;
            for (out, value) in head.iter_mut().zip(sum) {
                *out = value * gain;
            }
        }
    }
}

/// Those of a token's kept positions that lie in a range.
fn within(kept: &[f32], range: Range<usize>) -> &[f32] {
    let count_before =
        |end: usize| kept.partition_point(|&position| position >= 0.0 && (position as usize) < end);
    &kept[count_before(range.start)..count_before(range.end)]
}

/// Turns the `visible` scores into weights and zeroes the rest. Returns the factor by which
/// earlier weights shrink under the new peak. The row is whole pages, so no loop has a scalar tail.
#[inline(always)]
fn soften<S: Simd>(row: &mut [f32], visible: Range<usize>, peak: &mut f32, mass: &mut f32) -> f32 {
    let (scores, unseen) = row.split_at_mut(visible.end.next_multiple_of(PAGE));
    scores[..visible.start].fill(f32::MIN);
    scores[visible.end..].fill(f32::MIN);
    let new_peak = lanes::max(scores).max(*peak);
    for score in scores.iter_mut() {
        *score = lanes::fused_exp::<S>(*score - new_peak);
    }
    scores[..visible.start].fill(0.0);
    scores[visible.end..].fill(0.0);
    unseen.fill(0.0);
    let shrink = lanes::fused_exp::<S>(*peak - new_peak);
    *peak = new_peak;
    *mass = *mass * shrink + lanes::sum_of(scores, |weight| weight);
    shrink
}
