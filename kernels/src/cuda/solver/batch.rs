//! Rounds the same rows of some matrices of one shape and type. solver_rows.cu explains *lines*.
//!
//! Each span's errors are pushed into the rest of their lines at once, which fills a card even with few lines.

use std::ops::Range;

use denforge_formats::Result;

use super::Problem;
use super::each::{Matrices, Product, Right, Update};
use super::factor::Coupling;
use super::grid::GridOnCard;
use crate::cuda::launch::{Argument, Fields};
use crate::cuda::{Buffer, Cuda};
use crate::rounding::{RoundedRows, RowCoupling, SHORTLIST, SPAN, Size, places_of, runs};

/// The lines of every matrix, in one buffer.
struct Array {
    buffer: Buffer,
    matrices: Matrices,
}

/// The matrices of one kind of pass.
struct Pass {
    matrices: Matrices,
    feedback: Matrices,
    descends: bool,
}

/// `Found` in solver.cu.
struct Found {
    units: Buffer,
    codes: Buffer,
    steps: Buffer,
    offsets: Buffer,
}

pub struct Batch<'a> {
    cuda: &'a Cuda,
    problems: &'a [Problem<'a>],
    grid: GridOnCard<'a>,
    rows: Range<usize>,
    columns: usize,
    /// For each line, its row's index among the coupling's, from the batch's first on.
    places: Vec<usize>,
    /// For each line, its row, likewise.
    line_rows: Buffer,
    orders: Buffer,
    weights: Array,
    /// The errors times the factor or the Gram matrix. Before that, the correction's moves.
    felt: Array,
    errors: Array,
    changes: Array,
    shortlists: Buffer,
    found: Found,
}

/// The lines of one step lie together.
fn places_by_step(coupling: &RowCoupling, count: usize) -> Vec<usize> {
    let of_step = |step: Range<usize>| {
        (0..count).step_by(coupling.block).flat_map(move |first| first + step.start..first + step.end)
    };
    coupling.steps().flat_map(of_step).collect()
}

impl<'a> Batch<'a> {
    /// With a coupling there is one problem, and the rows are whole blocks.
    pub fn load(cuda: &'a Cuda, problems: &'a [Problem<'a>], rows: Range<usize>) -> Result<Self> {
        let Problem { grid, coupling, order, .. } = problems[0];
        let columns = order.len();
        let lines = problems.len() * rows.len();
        let array = |columns: usize| -> Result<Array> {
            let buffer = cuda.buffer(lines, columns)?;
            Ok(Array { matrices: Matrices::stacked(cuda, &buffer, problems.len())?, buffer })
        };
        let places = coupling
            .map_or_else(|| (0..rows.len()).collect(), |coupling| places_by_step(coupling, rows.len()));
        let row_of = |&place: &usize| {
            coupling.map_or(place, |coupling| coupling.rows[rows.start + place] - rows.start)
        };
        let line_rows: Vec<_> = places.iter().map(row_of).collect();
        let groups = columns / grid.group;
        let found = Found {
            units: cuda.buffer(lines, if grid.has_units() { 2 * (columns / grid.block) } else { 0 })?,
            codes: cuda.buffer(lines, columns / size_of::<f32>())?,
            steps: cuda.buffer(lines, groups)?,
            offsets: cuda.buffer(lines, if grid.size == Size::Range { groups } else { 0 })?,
        };
        let batch = Self {
            cuda,
            problems,
            grid: cuda.send_grid(grid)?,
            rows,
            columns,
            places,
            line_rows: cuda.send_indices([&line_rows[..]].into_iter())?,
            orders: cuda.send_indices(problems.iter().map(|problem| problem.order))?,
            weights: array(columns)?,
            felt: array(columns)?,
            errors: array(columns)?,
            changes: array(SPAN)?,
            shortlists: cuda.buffer(lines, 2 * SHORTLIST * groups)?,
            found,
        };
        batch.load_weights().map(|()| batch)
    }

    fn load_weights(&self) -> Result<()> {
        let Self { cuda, problems, line_rows, columns, .. } = self;
        let stored: Vec<_> =
            problems.iter().map(|problem| problem.weights.slice(self.rows.clone())).collect();
        let stored = cuda.upload_weights(&stored)?;
        let places: Vec<_> = problems.iter().map(|problem| places_of(problem.order)).collect();
        let places = cuda.send_indices(places.iter().map(Vec::as_slice))?;
        let gains = cuda.send(&Vec::from_iter(problems.iter().map(|problem| problem.gain)), 1)?;
        let lines = &self.weights.buffer;
        let size = [self.rows.len(), problems.len()];
        cuda.for_each_of_each("load_lines", size, &[&stored.view, line_rows, &places, &gains, lines])?;
        if problems[0].grid.has_units() {
            cuda.for_each_of_each(
                "find_units",
                size,
                &[&self.grid, lines, line_rows, &places, &self.found.units, &size[0], columns],
            )?;
        }
        Ok(())
    }

    /// One run of rows for each problem.
    pub fn round(self, passes: usize) -> Result<Vec<RoundedRows>> {
        let cuda = self.cuda;
        self.correct()?;
        cuda.clear(&self.felt.buffer, 0)?;
        cuda.clear(&self.errors.buffer, 0)?;
        let factors = || self.problems.iter().map(|problem| problem.factor);
        let first_pass = self.pass(factors().map(|factor| &factor.lower), false)?;
        let descent = self.pass(factors().filter_map(|factor| factor.gram.as_ref()), true)?;
        let passes = if descent.matrices.count() == 0 { 0 } else { passes };
        let round_lines = |lines: Range<usize>| {
            self.first_pass(&first_pass, &lines)?;
            self.descend(&descent, &lines, passes)
        };
        match self.problems[0].coupling {
            Some(coupling) => self.in_steps(coupling, round_lines)?,
            None => round_lines(0..self.rows.len())?,
        }
        self.download()
    }

    fn pass<'b>(
        &self,
        couplings: impl Iterator<Item = &'b Coupling> + Clone,
        descends: bool,
    ) -> Result<Pass> {
        let matrices = Matrices::apart(self.cuda, couplings.clone().map(|coupling| &coupling.matrix))?;
        let feedback = Matrices::apart(self.cuda, couplings.map(|coupling| &coupling.feedback))?;
        Ok(Pass { matrices, feedback, descends })
    }

    /// Divides the drifts by `L Lᵀ`: by `Lᵀ` from the first span on, and then by `L` from the last.
    fn correct(&self) -> Result<()> {
        let Self { cuda, columns, .. } = *self;
        let corrections: Vec<_> =
            self.problems.iter().filter_map(|problem| problem.correction.as_ref()).collect();
        if corrections.is_empty() {
            return Ok(());
        }
        let rows = self.rows.len();
        let drifts = Matrices::apart(cuda, corrections.iter().map(|correction| correction.drift))?;
        let gains = cuda.send(&Vec::from_iter(corrections.iter().map(|correction| correction.gain)), 1)?;
        let arguments: &[&dyn Argument] = &[
            &drifts.at(0, self.rows.start),
            &self.line_rows,
            &self.orders,
            &gains,
            &self.felt.buffer,
            &rows,
            &columns,
        ];
        cuda.by_rows_of_each("load_drift", [rows, columns, corrections.len()], arguments)?;

        let lower =
            Matrices::apart(cuda, corrections.iter().map(|correction| &correction.factor.lower.matrix))?;
        let inverses =
            Matrices::apart(cuda, corrections.iter().map(|correction| &correction.factor.inverses))?;
        let moves = &self.felt.matrices;
        let solve_span = |span: &Range<usize>, inverse, rest: Range<usize>, to_rest| {
            let left = moves.at(0, span.start);
            let depth = span.len();
            cuda.multiply_each(
                left,
                Update::Replace,
                Product { left, right: inverse, rows, columns: depth, depth },
            )?;
            let product = Product { left, right: to_rest, rows, columns: rest.len(), depth };
            cuda.multiply_each(moves.at(0, rest.start), Update::Subtract, product)
        };
        for span in runs(0..columns, SPAN) {
            let inverse = Right::Turned(inverses.at(span.start, 0));
            solve_span(&span, inverse, span.end..columns, Right::Turned(lower.at(span.end, span.start)))?;
        }
        for span in runs(0..columns, SPAN).rev() {
            let inverse = Right::Plain(inverses.at(span.start, 0));
            solve_span(&span, inverse, 0..span.start, Right::Plain(lower.at(span.start, 0)))?;
        }

        let limits =
            cuda.send(&Vec::from_iter(corrections.iter().map(|correction| correction.max_move)), 1)?;
        let arguments: &[&dyn Argument] =
            &[&self.weights.buffer, &self.felt.buffer, &limits, &rows, &columns];
        cuda.for_each_of_each("apply_moves", [rows, corrections.len()], arguments)
    }

    /// Shifts each step's lines for the errors of the steps before it, and has them rounded.
    fn in_steps(
        &self,
        coupling: &RowCoupling,
        round_lines: impl Fn(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let Self { cuda, columns, .. } = *self;
        let block = coupling.block;
        let carries = self
            .places
            .iter()
            .flat_map(|place| &coupling.carries[(self.rows.start + place) * block..][..block]);
        let carries = cuda.send(&Vec::from_iter(carries.copied()), block)?;
        let neighbours = cuda.send_indices([&places_of(&self.places)[..]].into_iter())?;
        let shifts = cuda.buffer(self.rows.len(), columns)?;
        let arrays =
            [&self.weights.buffer, &shifts, &self.errors.buffer, &carries, &neighbours, &self.line_rows];
        let arrays = arrays.map(|array| array.address);
        let mut first = 0;
        for step in coupling.steps() {
            let count = self.rows.len() / block * step.len();
            cuda.count_for_solver(count * columns * (block - step.end));
            cuda.by_rows("shift_lines", [count, columns], &[&arrays, &first, &step.end, &block, &columns])?;
            round_lines(first..first + count)?;
            first += count;
        }
        Ok(())
    }

    fn first_pass(&self, pass: &Pass, lines: &Range<usize>) -> Result<()> {
        runs(0..self.columns, SPAN)
            .rev()
            .try_for_each(|span| self.round_span(pass, lines, &span, 0..span.start))
    }

    fn descend(&self, pass: &Pass, lines: &Range<usize>, passes: usize) -> Result<()> {
        if passes == 0 {
            return Ok(());
        }
        let columns = self.columns;
        let left = self.errors.matrices.at(lines.start, 0);
        let slopes = Product {
            left,
            right: Right::Plain(pass.matrices.at(0, 0)),
            rows: lines.len(),
            columns,
            depth: columns,
        };
        self.cuda.multiply_each(self.felt.matrices.at(lines.start, 0), Update::Replace, slopes)?;
        for later_passes in (0..passes).rev() {
            for span in runs(0..columns, SPAN) {
                let first_to_come = if later_passes == 0 { span.end } else { 0 };
                self.round_span(pass, lines, &span, first_to_come..columns)?;
            }
        }
        Ok(())
    }

    /// Rounds one span, and adds the changes in its errors to what the columns `to_come` feel.
    fn round_span(
        &self,
        pass: &Pass,
        lines: &Range<usize>,
        span: &Range<usize>,
        to_come: Range<usize>,
    ) -> Result<()> {
        let Self { cuda, weights, felt, errors, changes, line_rows, orders, columns, .. } = self;
        let Found { units, codes, steps, offsets } = &self.found;
        let count = self.rows.len();
        let arguments: &[&dyn Argument] = &[
            &self.grid,
            &Fields(&[
                &weights.buffer,
                &felt.buffer,
                &errors.buffer,
                &changes.buffer,
                &self.shortlists,
                line_rows,
                orders,
                &count,
                columns,
            ]),
            &Fields(&[units, codes, steps, offsets]),
            &pass.matrices.at(0, 0),
            &pass.feedback.at(0, 0),
            &[lines.start, lines.end, span.start, span.end],
            &pass.descends,
        ];
        let kernel = cuda.kernel("round_span")?;
        cuda.count_for_solver(
            self.problems.len()
                * lines.len()
                * span.len()
                * (self.grid.multiplications(pass.descends) + span.len() / 2),
        );
        cuda.launch(&kernel, [lines.len().div_ceil(kernel.rows), 1, self.problems.len()], arguments)?;
        let product = Product {
            left: changes.matrices.at(lines.start, 0),
            right: Right::Plain(pass.matrices.at(span.start, to_come.start)),
            rows: lines.len(),
            columns: to_come.len(),
            depth: span.len(),
        };
        cuda.multiply_each(felt.matrices.at(lines.start, to_come.start), Update::Add, product)
    }

    fn download(&self) -> Result<Vec<RoundedRows>> {
        /// So many equal parts.
        fn cut<T: Clone>(values: Vec<T>, count: usize) -> impl Iterator<Item = Vec<T>> {
            let length = values.len() / count;
            let parts = if count == 1 {
                vec![values]
            } else {
                (0..count).map(|part| values[part * length..][..length].to_vec()).collect()
            };
            parts.into_iter()
        }
        let Self { cuda, found, .. } = self;
        let count = self.problems.len();
        let codes = cut(cuda.receive(&found.codes)?, count);
        let steps = cut(cuda.receive(&found.steps)?, count);
        let offsets = cut(cuda.receive(&found.offsets)?, count);
        let units = cut(cuda.receive(&found.units)?, count);
        let parts = codes.zip(steps).zip(offsets).zip(units);
        Ok(parts
            .map(|(((codes, steps), offsets), units)| RoundedRows { codes, steps, offsets, units })
            .collect())
    }
}
