//! What passes from stage to stage. With all of it in a token's row, a stage can be loaded and run alone.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::{Backend, STREAMS};

use super::sharing::Sharing;
use crate::deepseek4::sizes::AttentionSizes;
use crate::pass::Few;

/// Entry numbers travel times this power of two, so that no measure of the stream's error sees them.
const NUMBER_SCALE: f32 = 1.0 / (1u64 << 60) as f32;

/// In the order of their columns.
#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Streams,
    /// The weights by which the next stage reads the streams.
    Reading,
    /// The entry that ends at this token, and its key for the indexer.
    Entry,
    IndexKey,
    /// Numbers of entries, and of runs of them.
    Selected,
    Shortlist,
}

const FIELDS: usize = 6;

#[derive(Clone, Copy)]
pub struct Layout {
    widths: [usize; FIELDS],
}

impl Layout {
    pub fn new(streams: usize, sizes: AttentionSizes, sharing: &Sharing) -> Self {
        let runs = sharing.shortlist.map_or(0, |shortlist| shortlist.runs);
        Self { widths: [streams, STREAMS, sizes.head_dim, sizes.index_head_dim, sizes.index_top_k, runs] }
    }

    pub fn width(self) -> usize {
        self.widths.iter().sum()
    }

    fn columns(self, field: usize) -> Range<usize> {
        let start = self.widths[..field].iter().sum();
        start..start + self.widths[field]
    }
}

/// A stage's input, with the fields that the stage has replaced.
pub struct Stream<'a, B: Backend> {
    backend: &'a B,
    layout: Layout,
    rows: B::Buf,
    replaced: [Option<B::Buf>; FIELDS],
}

impl<'a, B: Backend> Stream<'a, B> {
    pub fn new(backend: &'a B, layout: Layout, rows: B::Buf) -> Self {
        Self { backend, layout, rows, replaced: Default::default() }
    }

    pub fn get(&self, field: Field) -> Result<B::Buf> {
        let mut values = match &self.replaced[field as usize] {
            Some(values) => self.backend.copy(values)?,
            None => self.select(self.layout.columns(field as usize))?,
        };
        if matches!(field, Field::Selected | Field::Shortlist) {
            self.backend.scale(&mut values, NUMBER_SCALE.recip())?;
        }
        Ok(values)
    }

    pub fn set(&mut self, field: Field, mut values: B::Buf) -> Result<()> {
        if matches!(field, Field::Selected | Field::Shortlist) {
            self.backend.scale(&mut values, NUMBER_SCALE)?;
        }
        self.replaced[field as usize] = Some(values);
        Ok(())
    }

    fn select(&self, columns: Range<usize>) -> Result<B::Buf> {
        self.backend.select_columns(&self.rows, columns, self.layout.width())
    }

    /// The stage's output.
    pub fn finish(mut self) -> Result<B::Buf> {
        let changed = self.replaced.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let mut parts = Few::new();
        for field in 0..changed {
            let replaced = self.replaced[field].take();
            parts.push(replaced.map_or_else(|| self.select(self.layout.columns(field)), Ok)?);
        }
        let rest = self.layout.widths[..changed].iter().sum()..self.layout.width();
        if !rest.is_empty() {
            parts.push(self.select(rest)?);
        }
        self.backend.join_columns(&Few::from_iter(&parts))
    }
}
