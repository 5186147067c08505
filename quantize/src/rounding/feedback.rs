//! What the errors within one group cost, and how they bear on each other.

use denforge_kernels::Isa;
use faer::MatRef;

use super::grid::{Grid, reciprocal};
use super::search::{Groups, Lanes, MAX_GROUP, WIDTH};

/// A group's weights are rounded from the last to the first.
pub struct Feedback {
    /// For a unit of squared error at each weight.
    pub cost: [f32; MAX_GROUP],
    /// `carry[i][j]`, for `j < i`: how far weight `j` should move for each unit of error in weight `i`.
    pub carry: Option<Box<[[f32; MAX_GROUP]; MAX_GROUP]>>,
}

impl Feedback {
    pub const UNIFORM: &Self = &Self { cost: [1.0; MAX_GROUP], carry: None };

    /// From a group's square of a lower Cholesky factor.
    pub fn of_factor(factor: MatRef<f32>) -> Self {
        let size = factor.nrows();
        let carry = |i: usize| {
            std::array::from_fn(|j| if j < i && i < size { factor[(i, j)] / factor[(j, j)] } else { 0.0 })
        };
        Self {
            cost: std::array::from_fn(|j| if j < size { factor[(j, j)].powi(2) } else { 0.0 }),
            carry: Some(Box::new(std::array::from_fn(carry))),
        }
    }

    /// Turns errors as they are felt, with what they carry, back into the errors themselves.
    #[inline(always)]
    pub fn uncarry<G: Grid>(&self, values: &mut Groups) {
        let Some(carry) = &self.carry else { return };
        for index in (0..G::GROUP).rev() {
            let mut value = values[index];
            for earlier in index + 1..G::GROUP {
                for lane in 0..WIDTH {
                    value[lane] -= values[earlier][lane] * carry[earlier][index];
                }
            }
            values[index] = value;
        }
    }

    /// Turns half the loss's slopes into the moves to its minimum, and returns how far it falls.
    pub fn descend<G: Grid>(&self, isa: Isa, slopes: &mut Groups) -> Lanes {
        let mut falls = [0.0; WIDTH];
        isa.vectorize(
            #[inline(always)]
            || {
                for index in 0..G::GROUP {
                    let mut slope = slopes[index];
                    if let Some(carry) = &self.carry {
                        for before in 0..index {
                            let share = carry[index][before] * self.cost[before];
                            for lane in 0..WIDTH {
                                slope[lane] -= slopes[before][lane] * share;
                            }
                        }
                    }
                    let gain = 1.0 / self.cost[index];
                    for lane in 0..WIDTH {
                        slopes[index][lane] = slope[lane] * gain;
                        falls[lane] += slope[lane] * slope[lane] * gain;
                    }
                }
                self.uncarry::<G>(slopes);
            },
        );
        falls
    }

    /// Inputs that calibration never excited keep a floor, so that their weights still count.
    pub fn of_importance(importance: &[f32], group: usize) -> Vec<Self> {
        let mean =
            (importance.iter().map(|&value| f64::from(value)).sum::<f64>() / importance.len() as f64) as f32;
        let cost = |value: Option<&f32>| value.map_or(0.0, |value| value * reciprocal(mean) + 0.01);
        let of_group =
            |values: &[f32]| Self { cost: std::array::from_fn(|j| cost(values.get(j))), carry: None };
        importance.chunks(group).map(of_group).collect()
    }
}
