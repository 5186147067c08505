//! Error feedback and coordinate descent on the processor, a panel to a thread.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::rounding::{
    CLEARLY_BELOW, Coupling, Feedback, Grid, Lanes, MAX_GROUP, Panel, RoundedPanel, RowSolver, SPAN, WIDTH,
};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Accum, MatMut, MatRef, Par};

use super::factor::view;
use super::numbers::lanes;
use super::search::{Costs, Search, blend};

pub struct HostSolver;

pub(super) fn matrix(columns: &[Lanes]) -> MatRef<'_, f32> {
    MatRef::from_column_major_slice(columns.as_flattened(), WIDTH, columns.len())
}

pub(super) fn matrix_mut(columns: &mut [Lanes]) -> MatMut<'_, f32> {
    let count = columns.len();
    MatMut::from_column_major_slice_mut(columns.as_flattened_mut(), WIDTH, count)
}

impl RowSolver for HostSolver {
    fn panels_at_once(&self, _: usize) -> Option<usize> {
        None
    }

    fn solve(&self, grid: &Grid, panels: Vec<Panel>) -> Result<Vec<RoundedPanel>> {
        let solve = |mut panel: Panel| {
            correct(&mut panel);
            let zeros = vec![[0.0; WIDTH]; panel.weights.len()];
            let scales = vec![[[0.0; WIDTH]; 2]; panel.units.len()];
            let found = RoundedPanel { levels: zeros.clone(), scales, errors: zeros };
            let mut passes = Passes { search: Search::new(grid), group: grid.group, panel: &panel, found };
            passes.pass(&panel.factors.first_pass, false);
            if let Some(descent) = &panel.factors.descent {
                (0..panel.factors.descent_passes).for_each(|_| passes.pass(descent, true));
            }
            passes.found
        };
        Ok(panels.into_iter().map(solve).collect())
    }
}

/// Regresses the error from upstream on the inputs, and moves the weights by the result.
fn correct(panel: &mut Panel) {
    let Some(factor) = panel.factors.regression.as_ref().map(view) else { return };
    let moves = &mut panel.drift;
    solve_lower_triangular_in_place(factor, matrix_mut(moves).transpose_mut(), Par::Seq);
    solve_upper_triangular_in_place(factor.transpose(), matrix_mut(moves).transpose_mut(), Par::Seq);
    let widen = |largest: Lanes, moves: &Lanes| lanes(|lane| largest[lane].max(moves[lane].abs()));
    let limit = panel.max_move;
    let largest = moves.iter().fold([0.0; WIDTH], widen);
    let shares = largest.map(|largest| if largest > limit { limit / largest } else { 1.0 });
    for (weights, moves) in panel.weights.iter_mut().zip(moves) {
        *weights = lanes(|lane| weights[lane] + moves[lane] * shares[lane]);
    }
}

/// Turns what a group feels of the other groups' errors into the moves to its best values. In descent,
/// it returns how far the loss would fall.
#[inline(always)]
fn best_moves(Feedback { cost, carry }: &Feedback, felt: &mut [Lanes], descends: bool) -> Lanes {
    let mut falls = [0.0; WIDTH];
    for index in 0..felt.len() {
        let mut slopes = felt[index];
        for before in 0..if descends { index } else { 0 } {
            let share = carry[index][before] * cost[before];
            for lane in 0..WIDTH {
                slopes[lane] -= felt[before][lane] * share;
            }
        }
        let gain = 1.0 / if descends { cost[index] } else { cost[index].sqrt() };
        felt[index] = lanes(|lane| slopes[lane] * gain);
        falls = lanes(|lane| falls[lane] + slopes[lane] * slopes[lane] * gain);
    }
    for index in (0..felt.len()).rev() {
        let mut moves = felt[index];
        for earlier in index + 1..felt.len() {
            for lane in 0..WIDTH {
                moves[lane] -= felt[earlier][lane] * carry[earlier][index];
            }
        }
        felt[index] = moves;
    }
    falls
}

/// Runs of `length` that cover a range, from its start or from its end.
fn runs(range: Range<usize>, length: usize, upwards: bool) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(length);
    (0..count).map(move |number| {
        let start = range.start + length * if upwards { number } else { count - 1 - number };
        start..range.end.min(start + length)
    })
}

struct Passes<'a> {
    search: Search<'a>,
    group: usize,
    panel: &'a Panel<'a>,
    found: RoundedPanel,
}

impl Passes<'_> {
    /// The first pass goes from the last group, and feels only those that it has rounded. Descent rounds
    /// each group again, now that all the others are known.
    fn pass(&mut self, coupling: &Coupling, descends: bool) {
        let columns = self.panel.weights.len();
        let entries = |rows: &Range<usize>, columns: &Range<usize>| {
            view(&coupling.matrix).submatrix(rows.start, columns.start, rows.len(), columns.len())
        };
        let mut felt = vec![[0.0; WIDTH]; SPAN];
        let changes = &mut [[0.0; WIDTH]; MAX_GROUP][..self.group];
        for span in runs(0..columns, SPAN, descends) {
            let within = |range: &Range<usize>| range.start - span.start..range.end - span.start;
            let known = if descends { 0 } else { span.end }..columns;
            let errors = matrix(&self.found.errors[known.clone()]);
            let to_span = entries(&known, &span);
            matmul(matrix_mut(&mut felt[..span.len()]), Accum::Replace, errors, to_span, 1.0, Par::Seq);
            for group in runs(span.clone(), self.group, descends) {
                changes.copy_from_slice(&felt[within(&group)]);
                let feedback = &coupling.feedback[group.start / self.group];
                self.round_group(group.start, feedback, changes, descends);
                let rest = if descends { group.end..span.end } else { span.start..group.start };
                let felt = matrix_mut(&mut felt[within(&rest)]);
                matmul(felt, Accum::Add, matrix(changes), entries(&group, &rest), 1.0, Par::Seq);
            }
        }
    }

    /// `values` comes with what the group feels, and leaves with the changes in its errors. Descent keeps
    /// a new rounding only where it lowers the row's loss.
    fn round_group(&mut self, first: usize, feedback: &Feedback, values: &mut [Lanes], descends: bool) {
        let Self { search, group, panel, found } = self;
        let weights = &panel.weights[first..][..*group];
        let errors = &mut found.errors[first..][..*group];
        let levels = &mut found.levels[first..][..*group];
        let scales = &mut found.scales[first / *group];
        search.isa.vectorize(
            #[inline(always)]
            || {
                let falls = best_moves(feedback, values, descends);
                for (targets, (weights, errors)) in values.iter_mut().zip(weights.iter().zip(&*errors)) {
                    *targets = lanes(|lane| weights[lane] - errors[lane] + targets[lane]);
                }
                let costs = Costs { each: &feedback.cost[..*group], carry: Some(&feedback.carry) };
                let best = search.best(values, &panel.units[first / *group], costs);
                let mut kept = [0; WIDTH];
                for lane in 0..WIDTH {
                    let is_better = !descends || best.losses[lane] < CLEARLY_BELOW * falls[lane];
                    kept[lane] = if is_better { u32::MAX } else { 0 };
                }
                let [steps, offsets] = &best.scales;
                blend(&mut scales[0], steps, &kept);
                blend(&mut scales[1], offsets, &kept);
                for index in 0..*group {
                    let before = errors[index];
                    let own = &best.levels[index];
                    let after =
                        lanes(|lane| weights[index][lane] - (own[lane] * steps[lane] - offsets[lane]));
                    blend(&mut levels[index], own, &kept);
                    blend(&mut errors[index], &after, &kept);
                    values[index] = lanes(|lane| errors[index][lane] - before[lane]);
                }
            },
        );
    }
}
