//! A type's grid, as the kernels read it.

use denforge_formats::{Result, codebooks, fp4};

use crate::cuda::launch::{Argument, Arguments};
use crate::cuda::{Buffer, Cuda};
use crate::rounding::{Grid, Levels, MAX_TRIALS, PEAK_SHARE, SHORTLIST, Steps};

/// `Grid` in scale_search.cuh.
pub struct GridOnCard<'a> {
    grid: &'a Grid,
    trials: Buffer,
    /// A lattice's points, or the sorted levels of a type whose levels are not whole numbers.
    table: Buffer,
}

impl Argument for GridOnCard<'_> {
    fn push(&self, arguments: &mut Arguments) {
        let Grid { group, block, units, levels, steps, size, refits, .. } = self.grid;
        let level_range = if let Levels::Whole { low, high } = *levels { [low, high] } else { [0.0; 2] };
        let has_even_signs = matches!(levels, Levels::Lattice(lattice) if lattice.has_even_signs);
        let (steps, multiples): (usize, _) = match *steps {
            Steps::Multiples { low, high } => (0, [low, high]),
            Steps::F16 => (1, [0.0; 2]),
            Steps::E4M3 => (2, [0.0; 2]),
            Steps::E8M0 => (3, [0.0; 2]),
        };
        arguments.structure(&[
            &self.trials,
            &self.table,
            &self.trials.rows,
            &self.table.rows,
            &self.table.columns,
            &has_even_signs,
            group,
            block,
            &steps,
            &(*size as usize),
            refits,
            &SHORTLIST,
            &level_range,
            &multiples,
            &PEAK_SHARE,
            &self.grid.share_to_beat(),
            units,
            &(1.0 / self.grid.level_unit()),
        ]);
    }
}

impl GridOnCard<'_> {
    /// Of one search, for each weight: the feedback within its group, and any distances to a lattice's points.
    pub fn multiplications(&self, descends: bool) -> usize {
        let points = if self.table.columns > 1 { self.table.rows } else { 0 };
        let grid = self.grid;
        let trials = if descends { SHORTLIST + grid.refits.min(1) } else { grid.trials.len() + grid.refits };
        trials * (grid.group / 2 + points)
    }
}

impl Cuda {
    pub(super) fn send_grid<'a>(&self, grid: &'a Grid) -> Result<GridOnCard<'a>> {
        assert!(grid.trials.len() + grid.refits <= MAX_TRIALS);
        let mut sorted_fp4 = fp4::ELEMENTS;
        sorted_fp4.sort_by(f32::total_cmp);
        let table = match grid.levels {
            Levels::Whole { .. } => self.buffer(0, 1)?,
            Levels::Fp4 => self.send(&sorted_fp4, 1)?,
            Levels::Iq4 => self.send(&codebooks::IQ4_LEVELS, 1)?,
            Levels::Lattice(lattice) => {
                let levels = lattice.points.iter().map(|&coordinate| lattice.gain * f32::from(coordinate));
                self.send(&levels.collect::<Vec<_>>(), lattice.width)?
            }
        };
        let trials = self.send::<u32>(bytemuck::cast_slice(&grid.trials), 3)?;
        Ok(GridOnCard { grid, trials, table })
    }
}
