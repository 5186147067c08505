//! The seam between calibration and the device that rounds weights with error feedback.
//!
//! With the inputs' Gram matrix `H = L Lᵀ`, a row's output error is `‖(w − q) L‖²`. `L` is lower
//! triangular, so going from the last column to the first, each term of that sum has one new weight.
//!
//! Calibration decides the order, the damping and what to do when a matrix has no factor. The device does
//! whatever touches a whole matrix, so that only vectors, stored weights and codes have to reach or leave it.

mod grid;

use std::ops::Range;

use denforge_formats::{Result, Tensor};

pub use grid::{Grid, Lattice, Levels, MAX_TRIALS, PEAK_SHARE, SHORTLIST, SIGN_RUN, Size, Steps, Trial};

pub const MAX_GROUP: usize = 32;
/// Columns whose errors reach the rest of their rows in one product.
pub const SPAN: usize = 128;

/// What a matrix is factored for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Regression,
    /// Of groups of so many weights. Descent needs the matrix itself, beside its factor.
    Rounding {
        group: usize,
        descends: bool,
    },
}

/// How to make a matrix from a Gram matrix: put it in order, scale it, replace its diagonal, and add `F Fᵀ`.
pub struct Damped<'a, Sums: ?Sized> {
    /// Row by row. Only the entries on and above the diagonal are read.
    pub gram: &'a Sums,
    /// Is added to `gram` first, and is laid out like it.
    pub addend: Option<&'a [f32]>,
    /// The column at each position. The columns of a group stay together.
    pub order: &'a [usize],
    pub gain: f32,
    pub diagonal: Vec<f32>,
    /// `F`, with a row for each position. It may have no columns.
    pub outer: Vec<f32>,
    pub purpose: Purpose,
}

pub struct Factored<Factor> {
    pub factor: Factor,
    /// The sum of the squares of its diagonal.
    pub squares: f32,
}

/// Moves the weights by a regression of the error from upstream on the inputs.
pub struct Correction<'a, Sums: ?Sized, Factor> {
    /// `inputs × outputs`, row by row: each input times the output error that it comes with.
    pub drift: &'a Sums,
    /// For the drift.
    pub gain: f32,
    pub factor: &'a Factor,
    /// A row's moves are shrunk until none is larger. A row whose moves are not finite stays as it is.
    pub max_move: f32,
}

/// Error feedback across rows. Each block of rows is rounded in steps, from its last *place* to its first.
pub struct RowCoupling {
    pub block: usize,
    /// The places in one step.
    pub stride: usize,
    /// The row at each place of each block.
    pub rows: Vec<usize>,
    /// For each of those, how far it moves for a unit of error at each place of its block. Only the places
    /// of earlier steps are read.
    pub carries: Vec<f32>,
}

impl RowCoupling {
    /// The places of each step, in the order of rounding.
    pub fn steps(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.block).step_by(self.stride).rev().map(|start| start..self.block.min(start + self.stride))
    }
}

/// One matrix to round.
pub struct Problem<'a, Sums: ?Sized, Factor> {
    pub weights: &'a Tensor,
    /// For the weights.
    pub gain: f32,
    pub grid: &'a Grid,
    /// The one that the factors were made in.
    pub order: &'a [usize],
    pub factor: &'a Factor,
    pub correction: Option<Correction<'a, Sums, Factor>>,
    pub coupling: Option<&'a RowCoupling>,
}

/// Consecutive rows, with their columns in the source's order. Each array holds one row after another.
#[derive(Default)]
pub struct RoundedRows {
    /// For each weight, its level over [`Grid::level_unit`].
    pub codes: Vec<i8>,
    /// For each group.
    pub steps: Vec<f32>,
    /// Likewise, if the type has any.
    pub offsets: Vec<f32>,
    /// For each block, if the type has any.
    pub units: Vec<[f32; 2]>,
}

#[derive(Clone, Copy)]
pub struct Schedule {
    /// Of coordinate descent, where the factor was made for it.
    pub passes: usize,
    /// How many of the host's threads to make work for. It changes no result.
    pub threads: usize,
}

/// The matrices of one call all have the same number of inputs.
pub trait RowSolver: Sync {
    /// A matrix of sums on the device.
    type Sums: Sync + ?Sized;
    type Factor: Send + Sync;

    fn diagonals(&self, grams: &[&Self::Sums]) -> Result<Vec<Vec<f32>>>;

    /// Gives `None` for a matrix that is not positive definite.
    fn factor(&self, matrices: &[Damped<Self::Sums>]) -> Result<Vec<Option<Factored<Self::Factor>>>>;

    /// Corrects each matrix, rounds it from the last group to the first, and descends. Its rows come in runs.
    fn round(
        &self,
        problems: &[Problem<Self::Sums, Self::Factor>],
        schedule: Schedule,
    ) -> Result<Vec<Vec<RoundedRows>>>;
}

/// The position of each column.
pub fn places_of(order: &[usize]) -> Vec<usize> {
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &column)| places[column] = place);
    places
}

/// Cuts a range into runs of `length`, of which the last may be short.
pub fn runs(range: Range<usize>, length: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}
