//! Encoders for the types of under eight bits. One search and one error compensation serve them all.

mod calibrated;
mod host;
mod inputs;
mod lattice;
mod numbers;
mod ordered;
mod outputs;
mod pack;
pub mod rows;
mod square;
mod target;
#[cfg(test)]
mod tests;

use denforge_formats::{Result, Tensor};
use rayon::prelude::*;

pub use calibrated::{Calibrated, round_calibrated};
pub use host::{HostSolver, working_bytes};
pub use inputs::{Inputs, sum_of_squares};
pub use numbers::WIDTH;
use numbers::reciprocal;
pub use ordered::{Factoring, Grouping, OrderedInputs};
pub use outputs::Outputs;
pub use rows::peak;
pub use square::add_outer;
pub use target::{PEAK_OVER_SCALE, Target};

/// With fewer tokens than this, a matrix is rounded by the data-free search.
pub const MIN_TOKENS: usize = 32;

/// Inputs that calibration never excited keep a floor, so that their weights still count.
fn costs_of(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().map(|&value| f64::from(value)).sum::<f64>() / importance.len() as f64;
    importance.iter().map(|value| value * reciprocal(mean as f32) + 0.01).collect()
}

/// Rounds each group on its own. `importance` is the mean square of each input.
pub fn round(tensor: &Tensor, target: &Target, importance: Option<&[f32]>) -> Result<Tensor> {
    let costs = importance.map_or_else(|| vec![1.0; tensor.columns()], costs_of);
    let packer = target.packer(1.0);
    let mut data = vec![0; tensor.rows() * target.row_bytes];
    let tasks = data.par_chunks_mut(WIDTH * target.row_bytes).with_max_len(1);
    tasks.enumerate().for_each(|(task, out)| {
        let rows = task * WIDTH..tensor.rows().min((task + 1) * WIDTH);
        packer.pack(&host::round_alone(tensor, rows, target, &costs), 0, out);
    });
    target.finish(data)
}
