//! What the kernels with a memory are told of a batch's sequences.

use denforge_formats::Result;

use super::launch::{Argument, Arguments};
use super::{Buffer, Cuda};
use crate::Batch;

/// `MAX_SEQUENCES` in sequences.cuh.
const MAX_SEQUENCES: usize = 32;

/// `Sequence` in sequences.cuh.
#[derive(Clone, Copy, Default)]
struct Sequence {
    state: u64,
    entries: u64,
    first_row: usize,
    rows: usize,
    state_rows: usize,
    entry_rows: usize,
}

impl Argument for Sequence {
    fn push(&self, arguments: &mut Arguments) {
        let Self { state, entries, first_row, rows, state_rows, entry_rows } = self;
        arguments.structure(&[state, entries, first_row, rows, state_rows, entry_rows]);
    }
}

/// `Sequences` in sequences.cuh: as many as one launch takes.
pub struct Sequences {
    positions: u64,
    all: [Sequence; MAX_SEQUENCES],
    pub count: usize,
    /// The most rows that any of them has in the batch.
    pub rows: usize,
}

impl Argument for Sequences {
    fn push(&self, arguments: &mut Arguments) {
        arguments.structure(&[&self.positions, &self.all]);
    }
}

/// A batch's rows for a ring: `width` values from `first`, then from `second` unless that is null.
pub struct RingRows {
    pub first: u64,
    pub second: u64,
    pub width: usize,
    pub stride: usize,
}

impl RingRows {
    pub fn of(first: &Buffer, second: Option<&Buffer>) -> Self {
        let second = second.map_or(0, |second| second.address);
        Self { first: first.address, second, width: first.columns, stride: first.columns }
    }
}

impl Cuda {
    /// `memories` has each sequence's ring or state, and its entries.
    pub(super) fn sequences<'a>(
        &self,
        batch: &Batch,
        memories: impl ExactSizeIterator<Item = [Option<&'a Buffer>; 2]>,
    ) -> Result<Vec<Sequences>> {
        assert_eq!(memories.len(), batch.lengths.len());
        let positions = self.send_batch(batch)?.positions;
        let mut described = Vec::new();
        for (run, memory) in batch.runs().zip(memories) {
            let [state, entries] = memory.map(|buffer| buffer.map_or(0, |buffer| buffer.address));
            let [state_rows, entry_rows] = memory.map(|buffer| buffer.map_or(0, |buffer| buffer.rows));
            let first_row = run.rows.start;
            let rows = run.rows.len();
            described.push(Sequence { state, entries, first_row, rows, state_rows, entry_rows });
        }
        let group = |some: &[Sequence]| Sequences {
            positions,
            all: std::array::from_fn(|index| some.get(index).copied().unwrap_or_default()),
            count: some.len(),
            rows: some.iter().map(|sequence| sequence.rows).max().unwrap_or(0),
        };
        Ok(described.chunks(MAX_SEQUENCES).map(group).collect())
    }

    /// Stores each run's last rows in its ring, whose rows are `ring_columns` long.
    pub(super) fn remember(&self, rows: RingRows, ring_columns: usize, groups: &[Sequences]) -> Result<()> {
        let RingRows { first, second, width, stride } = rows;
        let kernel = self.kernel("remember")?;
        groups.iter().try_for_each(|group| {
            let kept =
                group.all.iter().map(|sequence| sequence.rows.min(sequence.state_rows)).max().unwrap_or(0);
            let grid = [kept, width.div_ceil(kernel.rows), group.count];
            self.launch(&kernel, grid, &[&first, &second, &width, &stride, &ring_columns, group])
        })
    }
}
