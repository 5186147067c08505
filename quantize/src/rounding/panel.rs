//! Turns a few rows of a matrix into columns of lanes, and their rounded levels into bytes.

use denforge_formats::{Encoding, Tensor};
use denforge_kernels::rounding::{Grid, Lanes, RoundedPanel, Size, Steps, WIDTH};

use super::lattice::Codebook;
use super::numbers::{lanes, nearest_f16};
use super::pack::Block;
use super::search::Extent;
use crate::tuning::Tuning;

/// Rows of a power of two would all meet in the same sets of the cache.
const ROW_PADDING: usize = 16;
const MAX_BLOCK: usize = 256;

/// At most [`WIDTH`] rows, times `gain`, column after column.
pub fn read_columns(tensor: &Tensor, rows: &[usize], gain: f32) -> Vec<Lanes> {
    let columns = tensor.columns();
    let pitch = columns + ROW_PADDING;
    let mut values = vec![0.0; WIDTH * pitch];
    for (values, &row) in values.chunks_exact_mut(pitch).zip(rows) {
        tensor.decode_rows(row, &mut values[..columns]);
    }
    (0..columns).map(|column| lanes(|lane| gain * values[lane * pitch + column])).collect()
}

/// An F16 unit of which `largest` is at most `multiple`. A subnormal one may not fall short.
fn unit_for(largest: f32, multiple: f32) -> f32 {
    let wanted = largest / multiple;
    let unit = nearest_f16(wanted);
    if unit < 0.999 * wanted { nearest_f16(unit + 6e-8) } else { unit }
}

/// The units of each block. They are zero where the type has none.
pub fn units_of(grid: &Grid, weights: &[Lanes]) -> Vec<[Lanes; 2]> {
    let of_block = |block: &[Lanes]| {
        let mut units = [[0.0_f32; WIDTH]; 2];
        if !matches!(grid.steps, Steps::Multiples { .. }) {
            return units;
        }
        for group in block.chunks_exact(grid.group) {
            let Extent { lows, sizes, .. } = Extent::of(group, grid.size);
            units[0] = lanes(|lane| units[0][lane].max(sizes[lane].abs()));
            units[1] = lanes(|lane| units[1][lane].max(lows[lane].abs()));
        }
        let offsets = |lane: usize| unit_for(units[1][lane], grid.units[1]);
        let offsets = if grid.size == Size::Range { lanes(offsets) } else { [0.0; WIDTH] };
        [lanes(|lane| unit_for(units[0][lane], grid.units[0])), offsets]
    };
    weights.chunks_exact(grid.block).map(of_block).collect()
}

/// The weights that have the least error are smaller than the source's, by as large a share as they lose.
/// In a deep model that bias adds up, so the coarse types are stretched to undo part of it. `felt` is the
/// share of the loss that error feedback leaves.
pub fn stretch(encoding: Encoding, felt: f32) -> f32 {
    let lost = match encoding {
        Encoding::IQ2_XXS => 0.108,
        Encoding::IQ2_XS => 0.083,
        Encoding::Q2_K => 0.070,
        Encoding::IQ2_S => 0.059,
        Encoding::IQ3_XXS => 0.030,
        Encoding::Q3_K | Encoding::IQ3_S => 0.020,
        _ => 0.0,
    };
    1.0 + Tuning::STRETCH * lost * felt
}

/// What is needed to write a rounded panel's rows.
pub struct Packer<'a> {
    pub encoding: Encoding,
    pub grid: &'a Grid,
    /// Where each column lies in the panel.
    pub places: &'a [usize],
    pub units: &'a [[Lanes; 2]],
    /// See [`stretch`].
    pub stretch: f32,
}

impl Packer<'_> {
    /// Each lane goes to the row of `out` that `rows` names.
    pub fn pack(&self, rounded: &RoundedPanel, rows: impl Iterator<Item = usize> + Clone, out: &mut [u8]) {
        let Grid { group, block, .. } = *self.grid;
        let block_bytes = self.encoding.row_bytes(block).unwrap_or(0);
        let codebook = Codebook::of(self.grid);
        let levels = &mut [0.0; MAX_BLOCK][..block];
        let scales = &mut [[0.0; 2]; MAX_BLOCK / 16][..block / group];
        for (index, (places, units)) in self.places.chunks_exact(block).zip(self.units).enumerate() {
            for (lane, row) in (0..WIDTH).zip(rows.clone()) {
                for (level, &place) in levels.iter_mut().zip(places) {
                    *level = rounded.levels[place][lane];
                }
                for (scale, places) in scales.iter_mut().zip(places.chunks_exact(group)) {
                    let [steps, offsets] = &rounded.scales[places[0] / group];
                    *scale = [self.stretch * steps[lane], self.stretch * offsets[lane]];
                }
                let out = &mut out[(row * self.units.len() + index) * block_bytes..][..block_bytes];
                Block { levels, scales, units: units.each_ref().map(|units| self.stretch * units[lane]) }
                    .pack(self.encoding, codebook, out);
            }
        }
    }
}
