//! Rotary position encoding, from tables that grow with the longest sequence seen.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Buffer, Isa};
use crate::Rope;

/// Cosine and sine of each pair, position after position.
type Table = Arc<Vec<[f32; 2]>>;

#[derive(Default)]
pub struct Tables(Mutex<Vec<(Rope, Table)>>);

impl Tables {
    fn covering(&self, rope: &Rope, positions: usize) -> Table {
        let mut tables = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = tables.iter().position(|(known, _)| known == rope).unwrap_or_else(|| {
            tables.push((rope.clone(), Table::default()));
            tables.len() - 1
        });
        let table = &mut tables[index].1;
        for position in table.len() / rope.frequencies.len()..positions {
            // The angle is an F32 product, as in transformers.
            let pairs = rope.frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos());
            Arc::make_mut(table).extend(pairs.map(|(sin, cos)| [cos * rope.magnitude, sin * rope.magnitude]));
        }
        table.clone()
    }

    pub fn rotate(&self, isa: Isa, x: &mut Buffer, rope: &Rope, positions: &[u32]) {
        let pairs = rope.frequencies.len();
        assert!(positions.len() == x.rows() && x.columns().is_multiple_of(2 * pairs));
        let table = self.covering(rope, positions.iter().max().map_or(0, |&last| last as usize + 1));
        x.for_each_row(
            isa,
            #[inline(always)]
            |index, row| {
                let turns = &table[positions[index] as usize * pairs..][..pairs];
                for head in row.as_chunks_mut::<2>().0.chunks_exact_mut(pairs) {
                    for (pair, [cos, sin]) in head.iter_mut().zip(turns) {
                        *pair = [pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos];
                    }
                }
            },
        );
    }
}
