//! The form in which a matrix is to be written.

use denforge_formats::{Encoding, Result, Tensor, invalid};
use denforge_kernels::rounding::Grid;

use super::pack::Packer;
use crate::tuning::Tuning;

/// Puts the largest weight's plain group scale at 224, half the largest, so the search has room above it.
pub const PEAK_OVER_SCALE: f32 = 6.0 * 224.0;

pub struct Target {
    encoding: Encoding,
    pub grid: Grid,
    shape: Vec<usize>,
    scale: Option<f32>,
    pub row_bytes: usize,
}

impl Target {
    /// NVFP4 gets the tensor scale that suits `scaled_peak`, if there is one.
    pub fn new(source: &Tensor, encoding: Encoding, scaled_peak: Option<f32>) -> Result<Self> {
        let grid = Grid::of(encoding).ok_or_else(|| invalid!("denforge cannot write {encoding}"))?;
        let columns = source.columns();
        let row_bytes = encoding
            .row_bytes(columns)
            .ok_or_else(|| invalid!("{encoding} cannot hold rows of {columns}"))?;
        let scale = scaled_peak.map(|peak| if peak < 1e-20 { 1.0 } else { peak / PEAK_OVER_SCALE });
        Ok(Self { encoding, grid, shape: source.shape().to_vec(), scale, row_bytes })
    }

    pub(super) fn gain(&self) -> f32 {
        1.0 / self.scale.unwrap_or(1.0)
    }

    /// The weights that have the least error are smaller than the source's, by as large a share as they lose.
    /// In a deep model that bias adds up, so the coarse types are stretched to undo part of it. `felt` is the
    /// share of the loss that error feedback leaves.
    pub(super) fn packer(&self, felt: f32) -> Packer<'_> {
        let lost = match self.encoding {
            Encoding::IQ2_XXS => 0.108,
            Encoding::IQ2_XS => 0.083,
            Encoding::Q2_K => 0.070,
            Encoding::IQ2_S => 0.059,
            Encoding::IQ3_XXS => 0.030,
            Encoding::Q3_K | Encoding::IQ3_S => 0.020,
            _ => 0.0,
        };
        Packer { encoding: self.encoding, grid: &self.grid, stretch: 1.0 + Tuning::STRETCH * lost * felt }
    }

    pub(super) fn finish(&self, data: Vec<u8>) -> Result<Tensor> {
        Tensor::new(self.encoding, self.shape.clone(), data)?.with_scales(self.scale.into_iter().collect())
    }
}
