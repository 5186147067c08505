//! Fused causal attention over a paged cache. Scores exist for a few rows and pages at a time.

use std::collections::VecDeque;
use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{SharedBuffer, Window};
use super::sequences::for_each_run;
use super::simd::{Kernel, Simd};
use super::tile::{Product, Strided, TILE_ROWS, spans};
use super::{Buffer, Isa, lanes};
use crate::{Batch, HeadShape, MAX_GUESSES};

/// Positions in a page; a multiple of every panel width.
const PAGE: usize = 64;
/// Keys scored before the softmax is brought up to date.
const SPAN: usize = 8 * PAGE;
const QUERIES_PER_TASK: usize = 8 * TILE_ROWS;

/// A page has one row for each head: its keys as `[head_dim][PAGE]`, then its values as
/// `[PAGE][value_stride]`. Both are then the right-hand side of a [`Product`] as they lie.
#[derive(Clone)]
pub struct KvCache {
    shape: HeadShape,
    window: usize,
    pages: VecDeque<Buffer>,
    /// Pages before this one have left the window.
    first_page: usize,
}

impl KvCache {
    pub(super) fn new(shape: HeadShape, window: Option<usize>, planned: usize) -> Self {
        let window = window.unwrap_or(usize::MAX);
        let mut cache = Self { shape, window, pages: VecDeque::new(), first_page: 0 };
        cache.reserve(planned.div_ceil(PAGE).min(cache.window_pages()));
        cache
    }

    /// The most pages that one position's window touches, with the room to take guesses back.
    fn window_pages(&self) -> usize {
        self.window.saturating_add(MAX_GUESSES).div_ceil(PAGE) + 1
    }

    fn value_stride(&self) -> usize {
        self.shape.head_dim.next_multiple_of(PAGE)
    }

    fn head_floats(&self) -> usize {
        PAGE * (self.shape.head_dim + self.value_stride())
    }

    fn reserve(&mut self, pages: usize) {
        let (rows, columns) = (self.shape.kv_heads, self.head_floats());
        self.pages.resize_with(pages.max(self.pages.len()), || Buffer::zeros(rows, columns));
    }

    /// Recycles the pages that no position from `next` on can see, even once guesses are taken back.
    fn forget(&mut self, next: usize) {
        let oldest = (next + 1).saturating_sub(MAX_GUESSES).saturating_sub(self.window);
        let first_page = self.first_page.max(oldest / PAGE);
        self.pages.rotate_left(first_page - self.first_page);
        self.pages.truncate(self.window_pages());
        self.first_page = first_page;
    }

    /// Stores whole rows of keys and values.
    fn store(&mut self, new: Range<usize>, keys: &[f32], values: &[f32]) {
        let (HeadShape { kv_heads, head_dim, .. }, value_stride) = (self.shape, self.value_stride());
        let (width, head_floats) = (kv_heads * head_dim, self.head_floats());
        let touched = new.start / PAGE - self.first_page..new.end.div_ceil(PAGE) - self.first_page;
        self.reserve(touched.end);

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
        self.pages.make_contiguous()[touched].par_iter_mut().enumerate().for_each(fill);
    }

    fn keys_and_values(&self, page: usize, head: usize) -> (&[f32], &[f32]) {
        self.pages[page - self.first_page].row(head).split_at(PAGE * self.shape.head_dim)
    }
}

pub fn attend(
    isa: Isa,
    [q, k, v]: [&Buffer; 3],
    scale: f32,
    batch: &Batch,
    caches: &mut [&mut KvCache],
) -> Buffer {
    assert!(batch.positions.len() == q.rows() && k.len() == v.len());
    let mut result = Buffer::new(q.rows(), q.columns());
    let out = &result.share();
    for_each_run(batch, caches, |run, cache| {
        let HeadShape { heads, kv_heads, head_dim } = cache.shape;
        assert!(q.columns() == heads * head_dim && k.columns() == kv_heads * head_dim);
        let floats = run.rows.start * k.columns()..run.rows.end * k.columns();
        cache.store(run.positions.clone(), &k[floats.clone()], &v[floats]);
        let tokens_per_task = (QUERIES_PER_TASK / (heads / kv_heads)).max(1);
        let cuts = run.rows.len().div_ceil(tokens_per_task);
        (0..kv_heads * cuts).into_par_iter().with_max_len(4).for_each(|task| {
            let start = run.rows.start + task % cuts * tokens_per_task;
            let (rows, first_position) =
                (start..run.rows.end.min(start + tokens_per_task), run.position_of(start));
            isa.run(Task { q, cache, kv_head: task / cuts, rows, first_position, scale, out });
        });
        cache.forget(run.positions.end);
    });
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
        let hidden_from = |query: usize| visible_to(query).saturating_sub(self.cache.window);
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

        // Spans start at fixed positions, so that sums do not depend on how queries are grouped.
        for span in spans(hidden_from(0) / SPAN * SPAN..visible_to(count - 1), SPAN) {
            let span = span.start.max(hidden_from(0) / PAGE * PAGE)..span.end;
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
                let within = |position: usize| position.min(span.end).saturating_sub(span.start);
                let visible = within(hidden_from(query))..within(visible_to(query));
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

/// Turns the `visible` scores into weights and zeroes the rest. Returns the factor by which
/// earlier weights shrink under the new peak. The row is whole pages, so no loop has a scalar tail.
#[inline(always)]
fn soften(row: &mut [f32], visible: Range<usize>, peak: &mut f32, mass: &mut f32) -> f32 {
    let (scores, unseen) = row.split_at_mut(visible.end.next_multiple_of(PAGE));
    scores[..visible.start].fill(f32::MIN);
    scores[visible.end..].fill(f32::MIN);
    let new_peak = lanes::max(scores).max(*peak);
    for score in scores.iter_mut() {
        *score = lanes::exp(*score - new_peak);
    }
    scores[..visible.start].fill(0.0);
    scores[visible.end..].fill(0.0);
    unseen.fill(0.0);
    let shrink = lanes::exp(*peak - new_peak);
    (*peak, *mass) = (new_peak, *mass * shrink + lanes::sum_of(scores, |weight| weight));
    shrink
}
