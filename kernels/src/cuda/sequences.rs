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

impl Cuda {
    /// `memories` has each sequence's ring or state, and its entries.
    pub(super) fn sequences<'a>(
        &self,
        batch: &Batch,
        memories: impl ExactSizeIterator<Item = [Option<&'a Buffer>; 2]>,
    ) -> Result<Vec<Sequences>> {
        assert_eq!(memories.len(), batch.lengths.len());
        let positions = self.send_batch(batch)?.positions;
        let describe = |(run, memory): (crate::Run, [Option<&Buffer>; 2])| {
            let [(state, state_rows), (entries, entry_rows)] =
                memory.map(|buffer| buffer.map_or((0, 0), |buffer| (buffer.address, buffer.rows)));
            Sequence {
                state,
                entries,
                first_row: run.rows.start,
                rows: run.rows.len(),
                state_rows,
                entry_rows,
            }
        };
        let group = |some: &[Sequence]| Sequences {
            positions,
            all: std::array::from_fn(|index| some.get(index).copied().unwrap_or_default()),
            count: some.len(),
            rows: some.iter().map(|sequence| sequence.rows).max().unwrap_or(0),
        };
        Ok(batch
            .runs()
            .zip(memories)
            .map(describe)
            .collect::<Vec<_>>()
            .chunks(MAX_SEQUENCES)
            .map(group)
            .collect())
    }

    /// Stores each run's last rows in its ring, whose rows are `ring_columns` long: `width` values from
    /// `first`, then from `second` unless that is null. Their own rows are `stride` apart.
    pub(super) fn remember(
        &self,
        [first, second]: [u64; 2],
        [width, stride, ring_columns]: [usize; 3],
        groups: &[Sequences],
    ) -> Result<()> {
        let kernel = self.kernel("remember")?;
        groups.iter().try_for_each(|group| {
            let kept =
                group.all.iter().map(|sequence| sequence.rows.min(sequence.state_rows)).max().unwrap_or(0);
            let grid = [kept, width.div_ceil(kernel.rows), group.count];
            self.launch(&kernel, grid, &[&first, &second, &width, &stride, &ring_columns, group])
        })
    }
}
