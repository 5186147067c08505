//! A cache's memory, in pages of positions. It grows as they come, and reuses those that leave its window.

use std::collections::VecDeque;
use std::ops::Range;

use denforge_formats::Result;
use rayon::prelude::*;

use super::Buffer;
use crate::MAX_GUESSES;

/// Positions in a page; a multiple of every panel width.
pub const PAGE: usize = 64;
/// A window's plan leaves room for a batch of this many tokens. A larger one makes it grow.
const PLANNED_BATCH: usize = 512;

#[derive(Clone)]
pub struct Pages {
    /// A row for each page, with a part for each head.
    memory: Buffer,
    head_floats: usize,
    /// The row of each page, from `first_page` on.
    rows: VecDeque<usize>,
    /// Pages before this one have left the window.
    first_page: usize,
    window: usize,
}

impl Pages {
    pub fn new(heads: usize, head_floats: usize, window: usize, planned: usize) -> Self {
        let pages = planned.min(window.saturating_add(MAX_GUESSES + PLANNED_BATCH + PAGE)).div_ceil(PAGE);
        let memory = Buffer::reserved(pages, heads * head_floats);
        Self { memory, head_floats, rows: VecDeque::with_capacity(pages), first_page: 0, window }
    }

    /// Has `fill` write the new positions of each page, head by head.
    pub fn store(
        &mut self,
        new: Range<usize>,
        fill: impl Fn(&mut [f32], usize, Range<usize>) + Sync,
    ) -> Result<()> {
        if new.is_empty() {
            return Ok(());
        }
        let pages = new.start / PAGE..new.end.div_ceil(PAGE);
        self.memory.grow(pages.end - self.first_page)?;
        self.rows.extend(self.rows.len()..self.memory.rows());
        let columns = self.memory.columns();
        let memory = self.memory.share();
        pages.into_par_iter().for_each(|page| {
            let row = self.rows[page - self.first_page];
            // SAFETY: each page has a row of its own.
            let mut window = unsafe { memory.window(row..row + 1, 0..columns) };
            for (head, stored) in window.row(0).chunks_exact_mut(self.head_floats).enumerate() {
                fill(stored, head, new.start.max(page * PAGE)..new.end.min((page + 1) * PAGE));
            }
        });
        Ok(())
    }

    /// Recycles the pages that no position from `next` on can see, even once guesses are taken back.
    pub fn forget(&mut self, next: usize) {
        let oldest = (next + 1).saturating_sub(MAX_GUESSES).saturating_sub(self.window);
        let first_page = self.first_page.max(oldest / PAGE);
        self.rows.rotate_left(first_page - self.first_page);
        self.first_page = first_page;
    }

    #[inline(always)]
    pub fn head(&self, page: usize, head: usize) -> &[f32] {
        &self.memory.row(self.rows[page - self.first_page])[head * self.head_floats..][..self.head_floats]
    }

    pub fn resident_bytes(&self) -> usize {
        self.memory.resident_bytes()
    }
}
