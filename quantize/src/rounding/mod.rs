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
#[cfg(test)]
mod tests;

use denforge_formats::{Encoding, Result, Tensor, invalid};
use denforge_kernels::rounding::{Grid, RoundedPanel, WIDTH};
use rayon::prelude::*;

pub use calibrated::{Calibrated, round_calibrated};
pub use factor::add_outer;
pub use host::HostSolver;
pub use inputs::{InputKind, Inputs};
use numbers::reciprocal;
pub use ordered::{Grouping, OrderedInputs};
pub use outputs::Outputs;
use panel::{Packer, read_columns, stretch, units_of};
use rows::row_peaks;
use search::{Costs, Search};

/// With fewer tokens than this, a matrix is rounded by the data-free search.
pub const MIN_TOKENS: usize = 32;
/// Puts the largest weight's plain group scale at 224, half the largest, so the search has room above it.
pub const PEAK_OVER_SCALE: f32 = 6.0 * 224.0;

pub fn peak(tensor: &Tensor) -> f32 {
    row_peaks(tensor).reduce(|| 0.0, f32::max)
}

/// A matrix that is being written.
struct Target {
    encoding: Encoding,
    grid: Grid,
    shape: Vec<usize>,
    scale: Option<f32>,
    row_bytes: usize,
    data: Vec<u8>,
}

impl Target {
    fn new(source: &Tensor, encoding: Encoding, scaled_peak: Option<f32>) -> Result<Self> {
        let grid = Grid::of(encoding).ok_or_else(|| invalid!("denforge cannot write {encoding}"))?;
        let columns = source.columns();
        let row_bytes = encoding
            .row_bytes(columns)
            .ok_or_else(|| invalid!("{encoding} cannot hold rows of {columns}"))?;
        let scale = scaled_peak.map(|peak| if peak < 1e-20 { 1.0 } else { peak / PEAK_OVER_SCALE });
        let data = vec![0; source.rows() * row_bytes];
        Ok(Self { encoding, grid, shape: source.shape().to_vec(), scale, row_bytes, data })
    }

    fn gain(&self) -> f32 {
        1.0 / self.scale.unwrap_or(1.0)
    }

    fn finish(self) -> Result<Tensor> {
        Tensor::new(self.encoding, self.shape, self.data)?.with_scales(self.scale.into_iter().collect())
    }
}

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
    let tasks = target.data.par_chunks_mut(WIDTH * target.row_bytes).with_max_len(1);
    tasks.enumerate().for_each(|(task, out)| {
        let rows = Vec::from_iter(task * WIDTH..tensor.rows().min((task + 1) * WIDTH));
        let mut levels = read_columns(tensor, &rows, gain);
        let units = units_of(grid, &levels);
        let mut search = Search::new(grid);
        let mut scales = Vec::new();
        for (group, each) in levels.chunks_exact_mut(grid.group).zip(costs.chunks_exact(grid.group)) {
            let best = search.best(
                group,
                &units[scales.len() * grid.group / grid.block],
                Costs { each, carry: None },
            );
            group.copy_from_slice(&best.levels[..grid.group]);
            scales.push(best.scales);
        }
        let rounded = RoundedPanel { levels, scales, errors: Vec::new() };
        Packer { encoding, grid, places: &places, units: &units, stretch: stretch(encoding, 1.0) }.pack(
            &rounded,
            0..rows.len(),
            out,
        );
    });
    target.finish()
}
