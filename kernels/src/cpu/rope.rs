//! Rotary position encoding. A batch's cosines and sines are kept for the layers that follow.

use std::sync::{Mutex, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Buffer, Isa};
use crate::{Growth, Pairing, Rope};

impl Rope {
    /// Cosine and sine of each pair. The angle is an F32 product, as in transformers.
    pub(super) fn turns(&self, position: usize) -> impl ExactSizeIterator<Item = [f32; 2]> {
        let turn = move |frequency: &f32| (position as f32 * frequency).sin_cos();
        let Growth { weight, period } = self.growth;
        let magnitude = self.magnitude * (1.0 + weight * ((position / period + 1) as f32).ln());
        self.frequencies.iter().map(turn).map(move |(sin, cos)| [cos * magnitude, sin * magnitude])
    }

    #[inline(always)]
    pub(super) fn rotate_head(&self, head: &mut [f32], turns: impl ExactSizeIterator<Item = [f32; 2]>) {
        match self.pairing {
            Pairing::Adjacent => rotate_neighbours(head, turns),
            Pairing::Halves => rotate_halves(head, turns),
        }
    }
}

#[inline(always)]
fn rotate_neighbours(head: &mut [f32], turns: impl ExactSizeIterator<Item = [f32; 2]>) {
    let first = head.len() - 2 * turns.len();
    for (pair, [cos, sin]) in head[first..].as_chunks_mut::<2>().0.iter_mut().zip(turns) {
        *pair = [pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos];
    }
}

#[inline(always)]
fn rotate_halves(head: &mut [f32], turns: impl ExactSizeIterator<Item = [f32; 2]>) {
    let (firsts, seconds) = head.split_at_mut(turns.len());
    for ((first, second), [cos, sin]) in firsts.iter_mut().zip(seconds).zip(turns) {
        let turned = *first * cos - *second * sin;
        *second = *first * sin + *second * cos;
        *first = turned;
    }
}

struct Table {
    rope: Rope,
    positions: Vec<u32>,
    /// A row of turns for each position.
    turns: Buffer,
}

#[derive(Default)]
pub struct Tables(Mutex<Vec<Table>>);

impl Tables {
    pub fn rotate(&self, isa: Isa, x: &mut Buffer, rope: &Rope, positions: &[u32]) {
        assert!(positions.len() == x.rows() && x.columns().is_multiple_of(rope.head_dim));
        // The table leaves the list while in use: a lock must not be held across parallel work.
        let tables = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = {
            let mut tables = tables();
            tables.iter().position(|table| table.rope == *rope).map(|index| tables.swap_remove(index))
        };
        let empty = || Table { rope: rope.clone(), positions: Vec::new(), turns: Buffer::new(0, 1) };
        let mut table = known.unwrap_or_else(empty);
        if table.positions != positions {
            positions.clone_into(&mut table.positions);
            table.turns = Buffer::new(positions.len(), 2 * rope.frequencies.len());
            table.turns.for_each_row(isa, |index, row| {
                let places = cast_slice_mut::<f32, [f32; 2]>(row).iter_mut();
                places.zip(rope.turns(positions[index] as usize)).for_each(|(place, turn)| *place = turn);
            });
        }
        x.for_each_row(
            isa,
            #[inline(always)]
            |index, row| {
                let turns: &[[f32; 2]] = cast_slice(table.turns.row(index));
                for head in row.chunks_exact_mut(rope.head_dim) {
                    rope.rotate_head(head, turns.iter().copied());
                }
            },
        );
        tables().push(table);
    }
}
