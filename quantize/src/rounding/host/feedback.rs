//! How the errors within one group bear on each other. Its weights are rounded from the last to the first.

use denforge_kernels::Isa;
use denforge_kernels::rounding::MAX_GROUP;
use faer::MatRef;

use crate::rounding::numbers::{Lanes, WIDTH, add_scaled, lanes};

/// `carry[j][i]`, for `j < i`: how far weight `j` should move for each unit of error in weight `i`.
pub type Carry = [[f32; MAX_GROUP]; MAX_GROUP];

pub struct Feedback {
    /// For a unit of squared error at each weight.
    pub cost: [f32; MAX_GROUP],
    pub carry: Carry,
}

impl Feedback {
    const ZERO: Self = Self { cost: [0.0; MAX_GROUP], carry: [[0.0; MAX_GROUP]; MAX_GROUP] };

    pub fn of_factor(factor: MatRef<f32>) -> Self {
        let mut feedback = Self::ZERO;
        for column in 0..factor.ncols() {
            let diagonal = factor[(column, column)];
            feedback.cost[column] = diagonal * diagonal;
            (column + 1..factor.nrows())
                .for_each(|row| feedback.carry[column][row] = factor[(row, column)] / diagonal);
        }
        feedback
    }

    /// From a lower triangle. `None` unless the matrix is positive definite.
    pub fn of_gram(gram: MatRef<f32>) -> Option<Self> {
        let mut feedback = Self::ZERO;
        for column in 0..gram.ncols() {
            for row in column..gram.nrows() {
                let Self { cost, carry } = &feedback;
                let known: f32 = (0..column).map(|at| carry[at][row] * carry[at][column] * cost[at]).sum();
                let rest = gram[(row, column)] - known;
                if row == column {
                    feedback.cost[column] = Some(rest).filter(|&rest| rest > 0.0)?;
                } else {
                    feedback.carry[column][row] = rest / cost[column];
                }
            }
        }
        Some(feedback)
    }

    /// Turns what a group feels of other groups' errors, through the factor, into the moves to its best values.
    #[inline(always)]
    pub fn moves_from_felt(&self, isa: Isa, felt: &mut [Lanes]) {
        for (felt, cost) in felt.iter_mut().zip(self.cost) {
            let gain = 1.0 / cost.sqrt();
            *felt = lanes(|lane| felt[lane] * gain);
        }
        self.substitute_down(isa, felt);
    }

    /// The same from the slopes of the loss. It returns how far the loss would fall.
    #[inline(always)]
    pub fn moves_from_slopes(&self, isa: Isa, slopes: &mut [Lanes]) -> Lanes {
        let mut falls = [0.0; WIDTH];
        for index in 0..slopes.len() {
            let shares = (0..index).map(|before| -self.carry[before][index] * self.cost[before]);
            let rest = add_scaled(isa, slopes[index], slopes.iter().zip(shares));
            let gain = 1.0 / self.cost[index];
            slopes[index] = lanes(|lane| rest[lane] * gain);
            falls = lanes(|lane| falls[lane] + rest[lane] * rest[lane] * gain);
        }
        self.substitute_down(isa, slopes);
        falls
    }

    #[inline(always)]
    fn substitute_down(&self, isa: Isa, moves: &mut [Lanes]) {
        for index in (0..moves.len()).rev() {
            let shares = self.carry[index][index + 1..].iter().map(|carry| -carry);
            moves[index] = add_scaled(isa, moves[index], moves[index + 1..].iter().zip(shares));
        }
    }
}
