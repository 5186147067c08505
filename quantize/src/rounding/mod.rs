//! Encoders for the types of under eight bits. One search and one error compensation serve them all.

mod calibrated;
mod factor;
mod host;
mod inputs;
mod lattice;
mod numbers;
mod ordered;
mod outputs;
mod pack;
mod panel;
pub mod rows;
mod search;
mod target;
#[cfg(test)]
mod tests;

use denforge_formats::{Encoding, Result, Tensor};
use denforge_kernels::rounding::{RoundedPanel, WIDTH};
use rayon::prelude::*;

pub use calibrated::{Calibrated, round_calibrated};
pub use factor::add_outer;
pub use host::HostSolver;
pub use inputs::Inputs;
use numbers::reciprocal;
pub use ordered::{Grouping, OrderedInputs};
pub use outputs::Outputs;
use panel::{Packer, read_columns, stretch, units_of};
use search::{Costs, Search};
pub use target::PEAK_OVER_SCALE;
use target::Target;

/// With fewer tokens than this, a matrix is rounded by the data-free search.
pub const MIN_TOKENS: usize = 32;

/// Inputs that calibration never excited keep a floor, so that their weights still count.
fn costs_of(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().map(|&value| f64::from(value)).sum::<f64>() / importance.len() as f64;
    importance.iter().map(|value| value * reciprocal(mean as f32) + 0.01).collect()
}

/// Rounds each group on its own. NVFP4 gets the tensor scale that suits `scaled_peak`, if there is one.
/// `importance` is the mean square of each input.
pub fn round(
    tensor: &Tensor,
    encoding: Encoding,
    scaled_peak: Option<f32>,
    importance: Option<&[f32]>,
) -> Result<Tensor> {
    let mut target = Target::new(tensor, encoding, scaled_peak)?;
    let gain = target.gain();
    let grid = &target.grid;
    let costs = importance.map_or_else(|| vec![1.0; tensor.columns()], costs_of);
    let places = Vec::from_iter(0..tensor.columns());
    let stretch = stretch(encoding, 1.0);
    let tasks = target.data.par_chunks_mut(WIDTH * target.row_bytes).with_max_len(1);
    tasks.enumerate().for_each(|(task, out)| {
        let rows = Vec::from_iter(task * WIDTH..tensor.rows().min((task + 1) * WIDTH));
        let mut levels = read_columns(tensor, &rows, gain);
        let units = units_of(grid, &levels);
        let mut search = Search::new(grid);
        let mut scales = Vec::new();
        for (group, each) in levels.chunks_exact_mut(grid.group).zip(costs.chunks_exact(grid.group)) {
            let units = &units[scales.len() * grid.group / grid.block];
            let best = search.best(group, units, Costs { each, carry: None });
            group.copy_from_slice(&best.levels[..grid.group]);
            scales.push(best.scales);
        }
        let rounded = RoundedPanel { levels, scales, errors: Vec::new() };
        let packer = Packer { encoding, grid, places: &places, units: &units, stretch };
        packer.pack(&rounded, 0..rows.len(), out);
    });
    target.finish()
}
