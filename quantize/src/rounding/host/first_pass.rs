//! Rounds panels from their last group to their first, and pushes each error into the groups still to come.

use std::ops::Range;

use denforge_kernels::rounding::{SPAN, runs};
use faer::linalg::matmul::matmul;
use faer::{Accum, Par};

use super::feedback::Feedback;
use super::panel::Panel;
use super::products::{Products, Pull, matrix, matrix_mut};
use super::search::{Costs, Search, Shortlist};
use crate::rounding::numbers::{Lanes, WIDTH, lanes};
use crate::rounding::square::Square;

/// What the pass leaves of one panel, for descent.
pub struct Trace {
    /// The errors times the factor.
    pub felt: Vec<Lanes>,
    /// For each group, from the last.
    pub shortlists: Vec<Shortlist>,
}

pub struct FirstPass<'a> {
    pub lower: &'a Square,
    pub feedback: &'a [Feedback],
    /// Whether no descent follows, which leaves the traces of no use.
    pub is_last: bool,
}

impl FirstPass<'_> {
    pub fn run(&self, search: &mut Search, panels: &mut [Panel]) -> Vec<Trace> {
        let lower = self.lower.view();
        let columns = self.lower.size;
        let groups = if self.is_last { 0 } else { self.feedback.len() };
        let trace = |_| Trace { felt: vec![[0.0; WIDTH]; columns], shortlists: Vec::with_capacity(groups) };
        let mut traces: Vec<_> = panels.iter().map(trace).collect();
        let mut products = Products::default();
        for span in runs(0..columns, SPAN).rev() {
            let pulls = panels.iter().zip(&mut traces).map(|(panel, trace)| Pull {
                rows: panel.rows.len(),
                known: &panel.values[span.end..],
                sums: &mut trace.felt[span.clone()],
            });
            products.add(&mut Vec::from_iter(pulls), lower.get(span.end.., span.clone()), 1.0);
            for (panel, trace) in panels.iter_mut().zip(&mut traces) {
                for group in runs(span.clone(), search.grid.group).rev() {
                    self.round_group(search, panel, group.clone(), &trace.felt[group.clone()]);
                    if !self.is_last {
                        trace.shortlists.push(search.shortlist());
                    }
                    let rest = span.start..if self.is_last { group.start } else { group.end };
                    let felt = matrix_mut(&mut trace.felt[rest.clone()], panel.rows.len());
                    let errors = matrix(&panel.values[group.clone()], panel.rows.len());
                    matmul(felt, Accum::Add, errors, lower.get(group, rest), 1.0, Par::Seq);
                }
            }
        }
        traces
    }

    fn round_group(&self, search: &mut Search, panel: &mut Panel, group: Range<usize>, felt: &[Lanes]) {
        let (isa, grid) = (search.isa, search.grid);
        let number = group.start / grid.group;
        let feedback = &self.feedback[number];
        isa.vectorize(
            #[inline(always)]
            || {
                let values = search.targets();
                values.copy_from_slice(felt);
                feedback.moves_from_felt(isa, values);
                for (targets, weights) in values.iter_mut().zip(&panel.values[group.clone()]) {
                    *targets = lanes(|lane| weights[lane] + targets[lane]);
                }
                let costs = Costs { each: &feedback.cost[..group.len()], carry: Some(&feedback.carry) };
                let best = search.best(panel.units_of(number), costs);
                for (index, values) in panel.values[group.clone()].iter_mut().enumerate() {
                    let rounded = best.values(index);
                    *values = lanes(|lane| values[lane] - rounded[lane]);
                }
                panel.found.keep(grid, group, best);
            },
        );
    }
}
