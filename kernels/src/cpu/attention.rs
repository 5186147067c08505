//! Fused causal attention over a paged cache. Scores exist for a few rows and pages at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{SharedBuffer, Window};
use super::simd::{Kernel, Simd};
use super::tile::{Product, Strided, TILE_ROWS, spans};
use super::{Buffer, Isa, lanes};
use crate::HeadShape;

/// Positions in a page; a multiple of every panel width.
const PAGE: usize = 64;
/// Keys scored before the softmax is brought up to date.
const SPAN: usize = 8 * PAGE;
const QUERIES_PER_TASK: usize = 8 * TILE_ROWS;

/// A page has one row for each head: its keys as `[head_dim][PAGE]`, then its values as
/// `[PAGE][value_stride]`. Both are then the right-hand side of a [`Product`] as they lie.
pub struct KvCache {
    shape: HeadShape,
    pages: Vec<Buffer>,
    length: usize,
}

impl KvCache {
    pub(super) fn new(shape: HeadShape) -> Self {
        Self { shape, pages: Vec::new(), length: 0 }
    }

    fn value_stride(&self) -> usize {
        self.shape.head_dim.next_multiple_of(PAGE)
    }

    /// Stores whole rows of keys and values.
    fn append(&mut self, keys: &[f32], values: &[f32]) {
        let (HeadShape { kv_heads, head_dim, .. }, value_stride) = (self.shape, self.value_stride());
        let (width, head_floats) = (kv_heads * head_dim, PAGE * (head_dim + value_stride));
        let new = self.length..self.length + keys.len() / width;
        self.pages.resize_with(new.end.div_ceil(PAGE), || Buffer::zeros(kv_heads, head_floats));
        self.length = new.end;

        let fill = |(page, buffer): (usize, &mut Buffer)| {
            let start = (new.start / PAGE + page) * PAGE;
            for (head, stored) in buffer.chunks_exact_mut(head_floats).enumerate() {
                let (stored_keys, stored_values) = stored.split_at_mut(PAGE * head_dim);
                for position in start.max(new.start)..(start + PAGE).min(new.end) {
                    let (from, slot) = ((position - new.start) * width + head * head_dim, position % PAGE);
                    for (column, &key) in stored_keys.as_chunks_mut::<PAGE>().0.iter_mut().zip(&keys[from..])
                    {
                        column[slot] = key;
                    }
                    stored_values[slot * value_stride..][..head_dim]
                        .copy_from_slice(&values[from..][..head_dim]);
                }
            }
        };
        self.pages[new.start / PAGE..].par_iter_mut().enumerate().for_each(fill);
    }

    fn keys_and_values(&self, page: usize, head: usize) -> (&[f32], &[f32]) {
        self.pages[page].row(head).split_at(PAGE * self.shape.head_dim)
    }
}

pub fn attend(
    isa: Isa,
    [q, k, v]: [&Buffer; 3],
    sequences: &mut [(usize, &mut KvCache)],
    scale: f32,
) -> Buffer {
    let mut next = 0;
    let mut claim = |&(tokens, _): &(usize, _)| {
        next += tokens;
        next - tokens..next
    };
    let rows: Vec<Range<usize>> = sequences.iter().map(&mut claim).collect();
    assert!(next == q.rows() && k.len() == v.len());
    sequences.par_iter_mut().zip(&rows).for_each(|((_, cache), rows)| {
        let HeadShape { heads, kv_heads, head_dim } = cache.shape;
        assert!(q.columns() == heads * head_dim && k.columns() == kv_heads * head_dim);
        let floats = rows.start * k.columns()..rows.end * k.columns();
        cache.append(&k[floats.clone()], &v[floats]);
    });

    let mut result = Buffer::new(q.rows(), q.columns());
    let out = &result.share();
    let mut tasks = Vec::new();
    for ((_, cache), all) in sequences.iter().zip(rows) {
        let tokens_per_task = (QUERIES_PER_TASK / (cache.shape.heads / cache.shape.kv_heads)).max(1);
        for kv_head in 0..cache.shape.kv_heads {
            tasks.extend(spans(all.clone(), tokens_per_task).map(|rows| {
                let first_position = cache.length - (all.end - rows.start);
                Task { q, cache, kv_head, rows, first_position, scale, out }
            }));
        }
    }
    tasks.into_par_iter().with_max_len(4).for_each(|task| isa.run(task));
    result
}

/// Some tokens of one sequence against one key-value head, for every query head that shares it.
struct Task<'a> {
    q: &'a Buffer,
    cache: &'a KvCache,
    kv_head: usize,
    rows: Range<usize>,
    first_position: usize,
    scale: f32,
    out: &'a SharedBuffer<'a>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (HeadShape { heads, kv_heads, head_dim }, value_stride) =
            (self.cache.shape, self.cache.value_stride());
        let group = heads / kv_heads;
        let (count, columns) =
            (self.rows.len() * group, self.kv_head * group * head_dim..(self.kv_head + 1) * group * head_dim);
        let visible_to = |query: usize| self.first_position + query / group + 1;
        // One more line than a power of two, so that the rows fall into different cache sets.
        let score_stride = SPAN + lanes::LANES;

        let mut scratch = Buffer::new(count, score_stride + value_stride + head_dim + 2);
        let (scores, rest) = scratch.split_at_mut(count * score_stride);
        let (sums, rest) = rest.split_at_mut(count * value_stride);
        let (queries, rest) = rest.split_at_mut(count * head_dim);
        let (peaks, masses) = rest.split_at_mut(count);
        sums.fill(0.0);
        masses.fill(0.0);
        peaks.fill(f32::MIN);
        for (row, scaled) in self.rows.clone().zip(queries.chunks_exact_mut(columns.len())) {
            for (scaled, value) in scaled.iter_mut().zip(&self.q.row(row)[columns.clone()]) {
                *scaled = value * self.scale;
            }
        }

        for span in spans(0..visible_to(count - 1), SPAN) {
            for page in spans(span.clone(), PAGE) {
                let keys = self.cache.keys_and_values(page.start / PAGE, self.kv_head).0;
                for tile in spans(0..count, TILE_ROWS) {
                    for column in (0..visible_to(tile.end - 1).min(page.end).saturating_sub(page.start))
                        .step_by(S::PANEL)
                    {
                        let left = Strided { values: &queries[tile.start * head_dim..], stride: head_dim };
                        let right = Strided { values: &keys[column..], stride: PAGE };
                        let product = Product { left, right, depth: head_dim, accumulate: false };
                        product.write(
                            simd,
                            &mut Window::of(scores, score_stride),
                            tile.clone(),
                            page.start - span.start + column,
                        );
                    }
                }
            }
            for (query, (row, sum)) in
                scores.chunks_exact_mut(score_stride).zip(sums.chunks_exact_mut(value_stride)).enumerate()
            {
                let visible = visible_to(query).min(span.end).saturating_sub(span.start);
                let shrink = soften(
                    &mut row[..span.len().next_multiple_of(PAGE)],
                    visible,
                    &mut peaks[query],
                    &mut masses[query],
                );
                for value in sum {
                    *value *= shrink;
                }
            }
            for page in spans(span.clone(), PAGE) {
                let values = self.cache.keys_and_values(page.start / PAGE, self.kv_head).1;
                for tile in spans(0..count, TILE_ROWS) {
                    let depth = visible_to(tile.end - 1).min(page.end).saturating_sub(page.start);
                    for column in (0..if depth == 0 { 0 } else { head_dim }).step_by(S::PANEL) {
                        let left = Strided {
                            values: &scores[tile.start * score_stride + page.start - span.start..],
                            stride: score_stride,
                        };
                        let right = Strided { values: &values[column..], stride: value_stride };
                        let product = Product { left, right, depth, accumulate: true };
                        product.write(simd, &mut Window::of(sums, value_stride), tile.clone(), column);
                    }
                }
            }
        }

        // SAFETY: `attend` makes one task for each pair of a run of rows and a key-value head.
        let mut out = unsafe { self.out.window(self.rows, columns) };
        for (query, (sum, mass)) in sums.chunks_exact(value_stride).zip(masses).enumerate() {
            let (head, gain) =
                (&mut out.row(query / group)[query % group * head_dim..][..head_dim], 1.0 / *mass);
            for (out, value) in head.iter_mut().zip(sum) {
                *out = value * gain;
            }
        }
    }
}

/// Turns the first `visible` scores into weights and zeroes the rest. Returns the factor by which
/// earlier weights shrink under the new peak. The row is whole pages, so no loop has a scalar tail.
#[inline(always)]
fn soften(row: &mut [f32], visible: usize, peak: &mut f32, mass: &mut f32) -> f32 {
    let (scores, unseen) = row.split_at_mut(visible.next_multiple_of(PAGE));
    scores[visible..].fill(f32::MIN);
    let new_peak = lanes::max(scores).max(*peak);
    for score in scores.iter_mut() {
        *score = lanes::exp(*score - new_peak);
    }
    scores[visible..].fill(0.0);
    unseen.fill(0.0);
    let shrink = lanes::exp(*peak - new_peak);
    (*peak, *mass) = (new_peak, *mass * shrink + lanes::sum_of(scores, |weight| weight));
    shrink
}
