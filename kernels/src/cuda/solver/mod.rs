//! The solver on a card. Sums and factors never leave it: stored weights come in, and codes go out.

mod batch;
mod each;
mod factor;
mod grid;

use denforge_formats::Result;

use super::{Buffer, Cuda};
use crate::Backend;
use crate::rounding::{self, Damped, Factored, RoundedRows, RowSolver, Schedule, runs};
use batch::Batch;
use each::Matrices;
pub use factor::CardFactor;

/// So many weights fill the largest card.
const MAX_WEIGHTS: usize = 128 << 20;
/// A batch's arrays take up to 24 bytes a weight, and half of the free memory is left alone.
const ROOM_FOR_A_WEIGHT: usize = 48;
/// The most that a grid's last side takes.
const MAX_MATRICES: usize = 65535;

type Problem<'a> = rounding::Problem<'a, Buffer, CardFactor>;

fn can_share_a_batch(a: &Problem, b: &Problem) -> bool {
    let form = |problem: &Problem| {
        (
            problem.weights.rows(),
            problem.weights.encoding(),
            problem.correction.is_some(),
            problem.factor.gram.is_some(),
        )
    };
    a.coupling.is_none() && b.coupling.is_none() && a.grid == b.grid && form(a) == form(b)
}

impl Cuda {
    /// With at most so many weights in a batch, or else one block of rows.
    pub(super) fn round_in_batches(
        &self,
        problems: &[Problem],
        passes: usize,
        most_weights: usize,
    ) -> Result<Vec<Vec<RoundedRows>>> {
        let mut all = Vec::new();
        for alike in problems.chunk_by(can_share_a_batch) {
            let rows = alike[0].weights.rows();
            let block = alike[0].coupling.map_or(1, |coupling| coupling.block);
            let most_rows = (most_weights / alike[0].order.len() / block).max(1) * block;
            let even_rows = rows.div_ceil(rows.div_ceil(most_rows)).next_multiple_of(block);
            for together in alike.chunks((most_rows / rows).clamp(1, MAX_MATRICES)) {
                let mut found = Vec::from_iter(together.iter().map(|_| Vec::new()));
                for rows in runs(0..rows, even_rows) {
                    let rounded = Batch::load(self, together, rows)?.round(passes)?;
                    found.iter_mut().zip(rounded).for_each(|(runs, run)| runs.push(run));
                }
                all.extend(found);
            }
        }
        Ok(all)
    }

    /// One part after another.
    fn send_indices<'a>(&self, parts: impl Iterator<Item = &'a [usize]>) -> Result<Buffer> {
        self.send(&Vec::from_iter(parts.flatten().map(|&index| index as u32)), 1)
    }
}

impl RowSolver for Cuda {
    type Sums = Buffer;
    type Factor = CardFactor;

    fn diagonals(&self, grams: &[&Buffer]) -> Result<Vec<Vec<f32>>> {
        let Some(size) = grams.first().map(|gram| gram.columns) else { return Ok(Vec::new()) };
        let squares = Matrices::apart(self, grams.iter().copied())?;
        let out = self.buffer(grams.len(), size)?;
        self.by_rows_of_each("take_diagonals", [1, size, grams.len()], &[&squares.at(0, 0), &out, &size])?;
        Ok(self.receive::<f32>(&out)?.chunks(size).map(<[f32]>::to_vec).collect())
    }

    fn factor(&self, matrices: &[Damped<Buffer>]) -> Result<Vec<Option<Factored<CardFactor>>>> {
        if matrices.is_empty() { Ok(Vec::new()) } else { self.factor_together(matrices) }
    }

    fn round(&self, problems: &[Problem], schedule: Schedule) -> Result<Vec<Vec<RoundedRows>>> {
        let free = self.usage()?.free_bytes.unwrap_or(0) as usize;
        self.round_in_batches(problems, schedule.passes, MAX_WEIGHTS.min(free / ROOM_FOR_A_WEIGHT))
    }
}
