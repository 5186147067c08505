//! A matrix that is being written.

use denforge_formats::{Encoding, Result, Tensor, invalid};
use denforge_kernels::rounding::Grid;

/// Puts the largest weight's plain group scale at 224, half the largest, so the search has room above it.
pub const PEAK_OVER_SCALE: f32 = 6.0 * 224.0;

pub struct Target {
    encoding: Encoding,
    pub grid: Grid,
    shape: Vec<usize>,
    scale: Option<f32>,
    pub row_bytes: usize,
    pub data: Vec<u8>,
}

impl Target {
    pub fn new(source: &Tensor, encoding: Encoding, scaled_peak: Option<f32>) -> Result<Self> {
        let grid = Grid::of(encoding).ok_or_else(|| invalid!("denforge cannot write {encoding}"))?;
        let columns = source.columns();
        let row_bytes = encoding
            .row_bytes(columns)
            .ok_or_else(|| invalid!("{encoding} cannot hold rows of {columns}"))?;
        let scale = scaled_peak.map(|peak| if peak < 1e-20 { 1.0 } else { peak / PEAK_OVER_SCALE });
        let data = vec![0; source.rows() * row_bytes];
        Ok(Self { encoding, grid, shape: source.shape().to_vec(), scale, row_bytes, data })
    }

    pub fn gain(&self) -> f32 {
        1.0 / self.scale.unwrap_or(1.0)
    }

    pub fn finish(self) -> Result<Tensor> {
        Tensor::new(self.encoding, self.shape, self.data)?.with_scales(self.scale.into_iter().collect())
    }
}
