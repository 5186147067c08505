//! The solver on the processor. A thread takes a few *panels* of rows through all of its steps.

mod correction;
mod coupled;
mod descent;
mod factor;
mod feedback;
mod first_pass;
mod panel;
mod products;
mod search;

use std::ops::Range;

use denforge_formats::{Result, Tensor};
use denforge_kernels::Isa;
use denforge_kernels::rounding::{self, Damped, Factored, RoundedRows, RowSolver, Schedule, runs};
use rayon::prelude::*;

use super::numbers::WIDTH;
use super::target::Target;
use factor::Factor;
use panel::Panel;
use search::{Costs, Search};

/// From this many inputs on, a factor comes from memory and not from a cache, so panels share each read of it.
const WIDE: usize = 2048;
const MAX_PANELS: usize = 4;
/// For each weight of a panel: three arrays of floats, its code, its share of the scales, and descent's log.
const PANEL_BYTES: usize = 20;

type Problem<'a> = rounding::Problem<'a, [f32], Factor>;

pub struct HostSolver;

fn most_panels(columns: usize) -> usize {
    if columns < WIDE { 1 } else { MAX_PANELS }
}

/// What so many threads hold while they round a matrix.
pub fn working_bytes(rows: usize, columns: usize, threads: usize) -> usize {
    PANEL_BYTES * columns * rows.next_multiple_of(WIDTH).min(threads * most_panels(columns) * WIDTH)
}

/// As many as leave each thread the same number of tasks.
fn panels_per_task(problems: &[Problem], threads: usize) -> usize {
    let panels: usize = problems.iter().map(|problem| problem.weights.rows().div_ceil(WIDTH)).sum();
    let most = problems.first().map_or(1, |problem| most_panels(problem.order.len()));
    let for_each_thread = panels.div_ceil(threads.max(1)).max(1);
    for_each_thread.div_ceil(for_each_thread.div_ceil(most))
}

impl RowSolver for HostSolver {
    type Sums = [f32];
    type Factor = Factor;

    fn diagonals(&self, grams: &[&[f32]]) -> Result<Vec<Vec<f32>>> {
        Ok(grams.iter().map(|gram| gram.iter().step_by(gram.len().isqrt() + 1).copied().collect()).collect())
    }

    fn factor(&self, matrices: &[Damped<[f32]>]) -> Result<Vec<Option<Factored<Factor>>>> {
        Ok(matrices.par_iter().map(Factor::of).collect())
    }

    fn round(&self, problems: &[Problem], schedule: Schedule) -> Result<Vec<Vec<RoundedRows>>> {
        let panels = panels_per_task(problems, schedule.threads);
        let round_matrix = |problem: &Problem| {
            let task_rows = problem.coupling.map_or(panels * WIDTH, coupled::rows_per_task);
            let tasks = Vec::from_iter(runs(0..problem.weights.rows(), task_rows));
            let round_task = |rows| match problem.coupling {
                Some(coupling) => coupled::round(problem, coupling, rows, schedule.passes),
                None => round_apart(problem, rows, schedule.passes),
            };
            tasks.into_par_iter().with_max_len(1).map(round_task).collect()
        };
        Ok(problems.par_iter().with_max_len(1).map(round_matrix).collect())
    }
}

fn read_panel(problem: &Problem, rows: Vec<usize>) -> Panel {
    Panel::read(problem.weights, rows, problem.gain, problem.grid, problem.order)
}

/// Rounds panels that have been corrected.
fn round_panels(problem: &Problem, panels: &mut [Panel], passes: usize) {
    let Factor { lower, feedback, gram } = problem.factor;
    let mut search = Search::new(problem.grid);
    let gram = gram.as_ref().filter(|_| passes > 0);
    let pass = first_pass::FirstPass { lower, feedback, is_last: gram.is_none() };
    let traces = pass.run(&mut search, panels);
    if let Some(gram) = gram {
        descent::Descent::new(lower, gram, panels, traces).run(&mut search, passes);
    }
}

/// Rows that depend on no others.
fn round_apart(problem: &Problem, rows: Range<usize>, passes: usize) -> RoundedRows {
    let mut panels: Vec<_> =
        runs(rows.clone(), WIDTH).map(|rows| read_panel(problem, rows.collect())).collect();
    correction::correct(problem, &mut panels);
    round_panels(problem, &mut panels, passes);
    panel::rounded_rows(&panels, problem.grid, problem.order)
}

/// Rounds each group of at most [`WIDTH`] rows on its own, with a cost for each column.
pub fn round_alone(tensor: &Tensor, rows: Range<usize>, target: &Target, costs: &[f32]) -> RoundedRows {
    let grid = &target.grid;
    let order = Vec::from_iter(0..tensor.columns());
    let mut panel = Panel::read(tensor, rows.collect(), target.gain(), grid, &order);
    let mut search = Search::new(grid);
    for group in runs(0..order.len(), grid.group) {
        let costs = Costs { each: &costs[group.clone()], carry: None };
        let units = panel.units_of(group.start / grid.group);
        search.targets().copy_from_slice(&panel.values[group.clone()]);
        let best = search.best(units, costs);
        Isa::best().vectorize(
            #[inline(always)]
            || panel.found.keep(grid, group, best),
        );
    }
    panel::rounded_rows(&[panel], grid, &order)
}
