//! Rounding with error feedback, on the panels of many matrices at once.

use std::ops::Range;

use bytemuck::Pod;
use denforge_formats::{Result, codebooks, fp4};

use super::launch::{Argument, Arguments};
use super::{Buffer, Cuda};
use crate::rounding::{
    CLEARLY_BELOW, Coupling, Factors, Grid, Lanes, Levels, MAX_TRIALS, PEAK_SHARE, Panel, RoundedPanel,
    RowSolver, SPAN, Steps, WIDTH,
};

/// Each of the four arrays of a call has at most this many values.
const MAX_VALUES: usize = 64 << 20;

/// `Grid` in solver.cu.
struct GridOnCard<'a> {
    grid: &'a Grid,
    trials: Buffer,
    /// A lattice's points, or the sorted levels of a type whose levels are not whole numbers.
    table: Buffer,
}

impl Argument for GridOnCard<'_> {
    fn push(&self, arguments: &mut Arguments) {
        let Grid { group, levels, steps, size, refits, .. } = self.grid;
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
            &steps,
            &(*size as usize),
            refits,
            &level_range,
            &multiples,
            &PEAK_SHARE,
            &CLEARLY_BELOW,
        ]);
    }
}

/// The panels of one call. Each array has a row for each panel.
struct Work<'a> {
    cuda: &'a Cuda,
    factors: Vec<&'a Factors>,
    /// Each panel's place among the factors.
    owners: Buffer,
    columns: usize,
    weights: Buffer,
    /// For one span, what the columns outside it add up to.
    felt: Buffer,
}

/// What the passes fill in.
struct Found {
    errors: Buffer,
    levels: Buffer,
    scales: Buffer,
}

impl Work<'_> {
    fn spans(&self, upwards: bool) -> Vec<Range<usize>> {
        let span = |start: usize| start..self.columns.min(start + SPAN);
        let spans = (0..self.columns).step_by(SPAN).map(span);
        if upwards { spans.collect() } else { spans.rev().collect() }
    }

    fn send_each<T: Pod>(&self, part: impl Fn(&Factors) -> &[T]) -> Result<Buffer> {
        self.cuda.send_parts(&self.factors.iter().map(|factors| part(factors)).collect::<Vec<_>>())
    }

    /// Fills `felt` with the `known` columns of `values` times the matrices' entries between them and the span.
    fn feel(
        &self,
        values: &Buffer,
        matrices: &Buffer,
        [known, span]: [&Range<usize>; 2],
        turned: bool,
    ) -> Result<()> {
        let kernel = self.cuda.kernel("feel_span")?;
        let grid = [values.rows, span.len().div_ceil(kernel.rows), 1];
        let ranges = [known.start, known.end, span.start, span.end];
        self.cuda.launch(
            &kernel,
            grid,
            &[values, matrices, &self.owners, &self.felt, &self.columns, &ranges, &turned],
        )
    }

    fn correct(&self, panels: &[Panel]) -> Result<()> {
        let cuda = self.cuda;
        let factors =
            self.send_each(|factors| factors.regression.as_ref().map_or(&[], |factor| &factor.values))?;
        let moves = cuda.send_parts(&panels.iter().map(|panel| &panel.drift[..]).collect::<Vec<_>>())?;
        for upwards in [true, false] {
            for span in self.spans(upwards) {
                let known = if upwards { 0..span.start } else { span.end..self.columns };
                self.feel(&moves, &factors, [&known, &span], upwards)?;
                let arguments: &[&dyn Argument] = &[
                    &moves,
                    &factors,
                    &self.owners,
                    &self.felt,
                    &self.columns,
                    &span.start,
                    &span.end,
                    &upwards,
                ];
                cuda.for_each("substitute_span", panels.len(), arguments)?;
            }
        }
        let limits = cuda.send(&panels.iter().map(|panel| panel.max_move).collect::<Vec<_>>(), 1)?;
        cuda.for_each("apply_moves", panels.len(), &[&self.weights, &moves, &limits, &self.columns])
    }

    /// The first pass, or all those of descent.
    fn round(&self, grid: &GridOnCard, units: &Buffer, found: &Found, descends: bool) -> Result<()> {
        let coupling: fn(&Factors) -> &Coupling = if descends {
            |factors| factors.descent.as_ref().unwrap_or(&factors.first_pass)
        } else {
            |factors| &factors.first_pass
        };
        let matrices = self.send_each(|factors| &coupling(factors).matrix.values)?;
        let feedback = self.send_each(|factors| &coupling(factors).feedback)?;
        let kernel = self.cuda.kernel("round_span")?;
        let passes = if descends { self.factors[0].descent_passes } else { 1 };
        for span in (0..passes).flat_map(|_| self.spans(descends)) {
            let known = if descends { 0 } else { span.end }..self.columns;
            self.feel(&found.errors, &matrices, [&known, &span], false)?;
            let arrays = [&self.weights, units, &self.felt, &matrices, &feedback, &self.owners]
                .map(|array| array.address);
            let Found { errors, levels, scales } = found;
            let arguments: &[&dyn Argument] =
                &[grid, &arrays, errors, levels, scales, &self.columns, &span.start, &span.end, &descends];
            self.cuda.launch(&kernel, [self.weights.rows, WIDTH / kernel.rows, 1], arguments)?;
        }
        Ok(())
    }
}

impl Cuda {
    fn send_grid<'a>(&self, grid: &'a Grid) -> Result<GridOnCard<'a>> {
        assert!(grid.trials.len() <= MAX_TRIALS);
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

impl RowSolver for Cuda {
    fn panels_at_once(&self, columns: usize) -> Option<usize> {
        let free = self.device.card.memory().map_or(0, |[free, _]| free);
        // The factors and the model's stage need room too.
        let values = MAX_VALUES.min(free / (16 * size_of::<f32>()));
        Some((values / (WIDTH * columns)).max(1))
    }

    fn solve(&self, grid: &Grid, panels: Vec<Panel>) -> Result<Vec<RoundedPanel>> {
        let mut factors: Vec<&Factors> = Vec::new();
        let mut owners = Vec::new();
        for panel in &panels {
            if !factors.last().is_some_and(|&last| std::ptr::eq(last, panel.factors)) {
                factors.push(panel.factors);
            }
            owners.push(factors.len() as u32 - 1);
        }
        let columns = panels[0].weights.len();
        let groups = columns / grid.group;
        let work = Work {
            cuda: self,
            factors,
            owners: self.send(&owners, 1)?,
            columns,
            weights: self.send_parts(&panels.iter().map(|panel| &panel.weights[..]).collect::<Vec<_>>())?,
            felt: self.buffer(panels.len(), SPAN * WIDTH)?,
        };
        if work.factors[0].regression.is_some() {
            work.correct(&panels)?;
        }

        let units = self.send_parts(&panels.iter().map(|panel| &panel.units[..]).collect::<Vec<_>>())?;
        let found = Found {
            errors: self.buffer(panels.len(), columns * WIDTH)?,
            levels: self.buffer(panels.len(), columns * WIDTH)?,
            scales: self.buffer(panels.len(), 2 * groups * WIDTH)?,
        };
        self.clear(&found.errors, 0)?;
        let grid = self.send_grid(grid)?;
        work.round(&grid, &units, &found, false)?;
        if work.factors[0].descent.is_some() {
            work.round(&grid, &units, &found, true)?;
        }

        let errors = self.receive::<Lanes>(&found.errors)?;
        let levels = self.receive::<Lanes>(&found.levels)?;
        let scales = self.receive::<[Lanes; 2]>(&found.scales)?;
        let rounded = |panel: usize| RoundedPanel {
            levels: levels[panel * columns..][..columns].to_vec(),
            scales: scales[panel * groups..][..groups].to_vec(),
            errors: errors[panel * columns..][..columns].to_vec(),
        };
        Ok((0..panels.len()).map(rounded).collect())
    }
}
