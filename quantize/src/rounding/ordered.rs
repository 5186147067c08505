//! Puts a layer's inputs in the order of rounding, and has their Gram matrix factored.

use denforge_formats::Result;
use denforge_kernels::rounding::{Factored, Grid, Purpose, RowSolver};
use rayon::prelude::*;

use super::inputs::{Inputs, trace};
use crate::tuning::Tuning;

/// The weights that have to stay together in a type's order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grouping {
    group: usize,
    run: usize,
}

impl Grouping {
    pub fn of(grid: &Grid) -> Self {
        Self { group: grid.group, run: grid.run() }
    }

    /// The strongest inputs come last and so are rounded first, while most weights can still absorb errors.
    fn order(self, strengths: &[f32]) -> Vec<usize> {
        let mut order = Vec::from_iter(0..strengths.len());
        let peaks = |length: usize| -> Vec<f32> {
            strengths.chunks(length).map(|run| run.iter().copied().fold(0.0, f32::max)).collect()
        };
        let [groups, runs] = [self.group, self.run].map(peaks);
        // Strengths are not negative, so their bits sort as they do.
        order.sort_by_key(|column| {
            (groups[column / self.group].to_bits(), column / self.group, runs[column / self.run].to_bits())
        });
        order
    }
}

/// What to factor for layers that share their inputs.
pub struct Factoring<'a, Sums: ?Sized> {
    /// The error of rounding is judged on these.
    pub felt: Inputs<'a, Sums>,
    /// The error from upstream is regressed on these, if it is corrected.
    pub regressed: Option<Inputs<'a, Sums>>,
    pub grouping: Grouping,
    pub descends: bool,
}

impl<Sums: ?Sized> Factoring<'_, Sums> {
    /// `None` if the inputs were all zero or not finite.
    fn order(&self) -> Option<Vec<usize>> {
        let strengths = self.felt.strengths();
        let has_mean =
            self.regressed.iter().chain([&self.felt]).all(|inputs| inputs.mean_diagonal().is_normal());
        (has_mean && strengths.iter().all(|strength| strength.is_finite()))
            .then(|| self.grouping.order(&strengths))
    }
}

/// One matrix on its way to a factor.
struct Attempt<'a, S: RowSolver + ?Sized> {
    inputs: &'a Inputs<'a, S::Sums>,
    order: &'a [usize],
    purpose: Purpose,
    factor: Option<S::Factor>,
    felt_share: f32,
}

/// Damps each matrix ever more, until it has a factor.
fn factor_all<S: RowSolver + ?Sized>(solver: &S, attempts: &mut [Attempt<S>]) -> Result<()> {
    for fallback in Tuning::FALLBACKS {
        let open: Vec<_> = attempts.iter_mut().filter(|attempt| attempt.factor.is_none()).collect();
        let damped =
            open.par_iter().map(|attempt| attempt.inputs.damped(attempt.order, fallback, attempt.purpose));
        let damped: Vec<_> = damped.collect();
        for ((attempt, damped), factored) in open.into_iter().zip(&damped).zip(solver.factor(&damped)?) {
            let Some(Factored { factor, squares }) = factored else { continue };
            attempt.factor = Some(factor);
            attempt.felt_share = squares / trace(damped);
        }
    }
    Ok(())
}

/// The factored inputs of layers that share them.
pub struct OrderedInputs<Factor> {
    /// The column at each position.
    pub(super) order: Vec<usize>,
    pub(super) factor: Factor,
    /// Under the much stronger damping that the correction needs.
    pub(super) regression: Option<Factor>,
    /// What the regression's matrix was divided by.
    pub(super) mean: f32,
    /// The share of the loss of plain rounding that error feedback leaves.
    pub(super) felt_share: f32,
}

impl<Factor: Send + Sync> OrderedInputs<Factor> {
    /// Factors inputs of one width together. It gives `None` for those that were all zero or not finite.
    pub fn all<S>(solver: &S, factorings: &[Factoring<S::Sums>]) -> Result<Vec<Option<Self>>>
    where
        S: RowSolver<Factor = Factor> + ?Sized,
    {
        let orders: Vec<_> = factorings.par_iter().map(Factoring::order).collect();
        let mut attempts = Vec::new();
        for (factoring, order) in factorings.iter().zip(&orders) {
            let Some(order) = order else { continue };
            let attempt = |inputs, purpose| Attempt { inputs, order, purpose, factor: None, felt_share: 1.0 };
            let rounding =
                Purpose::Rounding { group: factoring.grouping.group, descends: factoring.descends };
            attempts.push(attempt(&factoring.felt, rounding));
            attempts.extend(factoring.regressed.iter().map(|inputs| attempt(inputs, Purpose::Regression)));
        }
        factor_all(solver, &mut attempts)?;

        let mut attempts = attempts.into_iter();
        let ordered = |(factoring, order): (&Factoring<S::Sums>, &Option<Vec<usize>>)| {
            let order = order.clone()?;
            let Attempt { factor, felt_share, .. } = attempts.next()?;
            let regression =
                if factoring.regressed.is_some() { Some(attempts.next()?.factor?) } else { None };
            let mean = factoring.regressed.as_ref().map_or(1.0, Inputs::mean_diagonal);
            Some(Self { order, factor: factor?, regression, mean, felt_share })
        };
        Ok(factorings.iter().zip(&orders).map(ordered).collect())
    }
}
