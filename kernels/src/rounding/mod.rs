//! The seam between calibration and the device that rounds weights with error feedback.
//!
//! With the inputs' Gram matrix `H = L Lᵀ`, a row's output error is `‖(w − q) L‖²`. `L` is lower
//! triangular, so going from the last column to the first, each term of that sum has one new weight.

mod grid;

use bytemuck::{Pod, Zeroable};
use denforge_formats::Result;

pub use grid::{Grid, Lattice, Levels, MAX_TRIALS, PEAK_SHARE, SIGN_RUN, Size, Steps, Trial};

/// The rows of a panel, which are rounded side by side.
pub const WIDTH: usize = 64;
pub const MAX_GROUP: usize = 32;
/// Columns that take the pull of the rest of their rows in one product.
pub const SPAN: usize = 128;
/// A rounding that is found again differs from its own loss in the last bits, and is not worth storing.
pub const CLEARLY_BELOW: f32 = 0.9999;

/// One value for each row of a panel.
pub type Lanes = [f32; WIDTH];
/// `carry[i][j]`, for `j < i`: how far weight `j` should move for each unit of error in weight `i`.
pub type Carry = [[f32; MAX_GROUP]; MAX_GROUP];

/// What the errors within one group cost. Its weights are rounded from the last to the first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Feedback {
    /// For a unit of squared error at each weight.
    pub cost: [f32; MAX_GROUP],
    pub carry: Carry,
}

impl Feedback {
    fn of_factor(size: usize, factor: impl Fn(usize, usize) -> f32) -> Self {
        let mut feedback = Self::zeroed();
        for column in 0..size {
            let diagonal = factor(column, column);
            feedback.cost[column] = diagonal * diagonal;
            (column + 1..size).for_each(|row| feedback.carry[row][column] = factor(row, column) / diagonal);
        }
        feedback
    }

    /// `None` unless the matrix is positive definite.
    fn of_gram(size: usize, gram: impl Fn(usize, usize) -> f32) -> Option<Self> {
        let mut feedback = Self::zeroed();
        for column in 0..size {
            for row in column..size {
                let Self { cost, carry } = &feedback;
                let known: f32 = (0..column).map(|at| carry[row][at] * carry[column][at] * cost[at]).sum();
                let rest = gram(row, column) - known;
                if row == column {
                    feedback.cost[column] = Some(rest).filter(|&rest| rest > 0.0)?;
                } else {
                    feedback.carry[row][column] = rest / cost[column];
                }
            }
        }
        Some(feedback)
    }
}

/// A square matrix, column after column.
pub struct Square {
    pub size: usize,
    pub values: Vec<f32>,
}

/// How errors bear on each other in one kind of pass over the groups.
pub struct Coupling {
    pub matrix: Square,
    /// For each group.
    pub feedback: Vec<Feedback>,
}

impl Coupling {
    fn new(matrix: Square, group: usize, is_factor: bool) -> Option<Self> {
        let of_group = |first: usize| {
            let entry =
                |row: usize, column: usize| matrix.values[(first + column) * matrix.size + first + row];
            if is_factor { Some(Feedback::of_factor(group, entry)) } else { Feedback::of_gram(group, entry) }
        };
        let feedback = (0..matrix.size).step_by(group).map(of_group).collect::<Option<_>>()?;
        Some(Self { matrix, feedback })
    }

    /// From `L`, for the first pass. Only its lower triangle is read.
    pub fn of_factor(factor: Square, group: usize) -> Option<Self> {
        Self::new(factor, group, true)
    }

    /// From the whole of `H`, for coordinate descent.
    pub fn of_gram(gram: Square, group: usize) -> Option<Self> {
        Self::new(gram, group, false)
    }
}

/// What is known of one matrix's inputs.
pub struct Factors {
    pub first_pass: Coupling,
    /// `None` without passes.
    pub descent: Option<Coupling>,
    pub descent_passes: usize,
    /// The lower factor under the much stronger damping that the correction needs, if there is one.
    pub regression: Option<Square>,
}

/// Some rows of a matrix, with their columns in the order of the factors. Lanes with no row hold zeros.
pub struct Panel<'a> {
    pub factors: &'a Factors,
    pub weights: Vec<Lanes>,
    /// Each input times the error from upstream, which is regressed on the inputs to correct the weights.
    pub drift: Vec<Lanes>,
    /// How far that correction may move a weight.
    pub max_move: f32,
    /// For each group, the units of its block.
    pub units: Vec<[Lanes; 2]>,
}

pub struct RoundedPanel {
    pub levels: Vec<Lanes>,
    /// For each group, steps and offsets.
    pub scales: Vec<[Lanes; 2]>,
    /// The corrected weights less their rounded values.
    pub errors: Vec<Lanes>,
}

pub trait RowSolver: Sync {
    /// How many panels to bring to each call, from one thread. `None` asks for one, from many threads.
    fn panels_at_once(&self, columns: usize) -> Option<usize>;

    /// Corrects each panel, rounds it from the last group to the first, and descends. All have the same
    /// number of columns and of passes, and those with the same factors are next to each other.
    fn solve(&self, grid: &Grid, panels: Vec<Panel>) -> Result<Vec<RoundedPanel>>;
}
