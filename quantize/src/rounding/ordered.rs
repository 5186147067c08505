//! Puts a layer's inputs in the order of rounding, and factors their Gram matrix.

use denforge_kernels::rounding::{Coupling, Factors, Grid, Square};

use super::factor::{cholesky, mirrored};
use super::inputs::Inputs;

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

/// The factored inputs of layers that share them.
pub struct OrderedInputs {
    /// The column at each position, and the position of each column.
    pub(super) order: Vec<usize>,
    pub(super) places: Vec<usize>,
    pub(super) factors: Factors,
    /// What the regression's matrix was divided by.
    pub(super) mean: f32,
    /// The share of the loss of plain rounding that error feedback leaves.
    pub(super) felt_share: f32,
}

impl OrderedInputs {
    /// The error from upstream is regressed on `inputs`, and that of rounding is judged on `felt`. It gives
    /// `None` if they were all zero or not finite.
    pub fn new(
        inputs: Inputs,
        felt: Inputs,
        grouping: Grouping,
        descent_passes: usize,
        corrects: bool,
    ) -> Option<Self> {
        let strengths = felt.strengths();
        let mean = inputs.mean_diagonal();
        if !mean.is_normal() || !strengths.iter().all(|strength| strength.is_finite()) {
            return None;
        }
        let order = grouping.order(&strengths);
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &column)| places[column] = place);

        let couplings = |lower: Square| {
            let descent = match descent_passes {
                0 => None,
                _ => Some(Coupling::of_gram(mirrored(&lower), grouping.group)?),
            };
            let trace: f32 = lower.values.iter().step_by(order.len() + 1).sum();
            Some((descent, trace, Coupling::of_factor(cholesky(lower)?, grouping.group)?))
        };
        let (couplings, regression) = rayon::join(
            || felt.factored(&order, couplings),
            || corrects.then(|| inputs.factored(&order, cholesky)),
        );
        let (descent, trace, first_pass) = couplings?;
        let left: f32 = first_pass.feedback.iter().flat_map(|feedback| feedback.cost).sum();
        let felt_share = left / trace;
        let regression = match regression {
            Some(factor) => Some(factor?),
            None => None,
        };
        let factors = Factors { first_pass, descent, descent_passes, regression };
        Some(Self { order, places, factors, mean, felt_share })
    }
}
