//! What the operations with a memory share: visiting sequences in parallel, and rings.

use super::Buffer;
use crate::{Batch, Run};

/// Visits each sequence's run with its state, in parallel.
pub fn for_each_run<T: Send>(batch: &Batch, states: &mut [T], visit: impl Fn(&Run, &mut T) + Sync) {
    fn split<T: Send>(
        positions: &[u32],
        lengths: &[usize],
        first_row: usize,
        states: &mut [T],
        visit: &(impl Fn(&Run, &mut T) + Sync),
    ) {
        match (states, lengths) {
            ([], _) => {}
            ([state], &[length]) => {
                let first = positions[first_row] as usize;
                visit(&Run { rows: first_row..first_row + length, positions: first..first + length }, state);
            }
            (states, _) => {
                let (left, right) = states.split_at_mut(lengths.len() / 2);
                let (before, after) = lengths.split_at(left.len());
                rayon::join(
                    || split(positions, before, first_row, left, visit),
                    || split(positions, after, first_row + before.iter().sum::<usize>(), right, visit),
                );
            }
        }
    }
    assert_eq!(states.len(), batch.lengths.len());
    split(&batch.positions, &batch.lengths, 0, states, &visit);
}

pub fn store_entries(rows: &Buffer, ratio: usize, batch: &Batch, entries: &mut [&mut Buffer]) {
    for_each_run(batch, entries, |run, entries| {
        let stride = entries.columns();
        for (row, position) in run.rows.clone().zip(run.positions.clone()) {
            if (position + 1).is_multiple_of(ratio) {
                entries[position / ratio * stride..][..rows.columns()].copy_from_slice(rows.row(row));
            }
        }
    });
}

pub fn previous_rows(x: &Buffer, batch: &Batch, rings: &mut [&mut Buffer]) -> Buffer {
    let width = x.columns();
    let mut out = Buffer::zeros(x.rows(), width);
    for (run, ring) in batch.runs().zip(rings) {
        let (first, others) = out[run.rows.start * width..run.rows.end * width].split_at_mut(width);
        if run.positions.start > 0 {
            first.copy_from_slice(ring);
        }
        others.copy_from_slice(&x[run.rows.start * width..][..others.len()]);
        ring.copy_from_slice(x.row(run.rows.end - 1));
    }
    out
}

impl Run {
    /// The batch's row for a position, unless that came earlier.
    #[inline(always)]
    pub(super) fn row_of(&self, position: usize) -> Option<usize> {
        position.checked_sub(self.positions.start).map(|offset| self.rows.start + offset)
    }

    #[inline(always)]
    pub(super) fn position_of(&self, row: usize) -> usize {
        self.positions.start + row - self.rows.start
    }

    /// Has `store` copy each of the run's last rows into its place in the ring.
    pub(super) fn remember(&self, ring: &mut Buffer, store: impl Fn(usize, &mut [f32])) {
        let length = ring.rows();
        let columns = ring.columns();
        for row in self.rows.clone().rev().take(length) {
            store(row, &mut ring[self.position_of(row) % length * columns..][..columns]);
        }
    }
}

impl Buffer {
    /// A position's row in a ring.
    #[inline(always)]
    pub(super) fn recall(&self, position: usize) -> &[f32] {
        self.row(position % self.rows())
    }
}
