//! A few rows of a matrix as columns of lanes, and what is found for them.

use std::ops::Range;

use denforge_formats::Tensor;
use denforge_kernels::rounding::{Grid, RoundedRows, Size, places_of};

use super::search::{Extent, Rounded, Scale};
use crate::rounding::numbers::{Lanes, WIDTH, lanes, nearest_f16, whole_byte};

/// Rows of a power of two would all meet in the same sets of the cache.
const ROW_PADDING: usize = 16;

/// Its columns are in the order of rounding.
pub struct Panel {
    /// The row in each lane. Lanes with no row hold zeros.
    pub rows: Vec<usize>,
    /// The weights, until the first pass puts their errors in their place.
    pub values: Vec<Lanes>,
    /// For each block in the source's order. They are zero where the type has none.
    units: Vec<Scale>,
    /// The block of each group.
    blocks: Vec<usize>,
    pub found: Found,
}

pub struct Found {
    codes: Vec<[i8; WIDTH]>,
    /// For each group.
    pub scales: Vec<Scale>,
}

/// An F16 unit of which `largest` is at most `multiple`. A subnormal one may not fall short.
fn unit_for(largest: f32, multiple: f32) -> f32 {
    let wanted = largest / multiple;
    let unit = nearest_f16(wanted);
    if unit < 0.999 * wanted { nearest_f16(unit + 6e-8) } else { unit }
}

fn find_units(grid: &Grid, weights: &[Lanes], blocks: &[usize]) -> Vec<Scale> {
    let mut units = vec![Scale::ZERO; weights.len() / grid.block];
    if !grid.has_units() {
        return units;
    }
    for (group, &block) in weights.chunks_exact(grid.group).zip(blocks) {
        let Extent { lows, sizes, .. } = Extent::of(group, grid.size);
        let Scale { steps, offsets } = &mut units[block];
        *steps = lanes(|lane| steps[lane].max(sizes[lane].abs()));
        *offsets = lanes(|lane| offsets[lane].max(lows[lane].abs()));
    }
    for Scale { steps, offsets } in &mut units {
        *steps = lanes(|lane| unit_for(steps[lane], grid.units[0]));
        *offsets =
            lanes(|lane| if grid.size == Size::Range { unit_for(offsets[lane], grid.units[1]) } else { 0.0 });
    }
    units
}

impl Panel {
    /// At most [`WIDTH`] rows, times `gain`.
    pub fn read(tensor: &Tensor, rows: Vec<usize>, gain: f32, grid: &Grid, order: &[usize]) -> Self {
        /// Rows are turned so many at a time, which stay in the cache.
        const BAND: usize = 16;
        let columns = order.len();
        let pitch = columns + ROW_PADDING;
        let mut values = vec![[0.0; WIDTH]; columns];
        let mut band = vec![0.0; BAND * pitch];
        for (index, rows) in rows.chunks(BAND).enumerate() {
            band[rows.len() * pitch..].fill(0.0);
            for (decoded, &row) in band.chunks_exact_mut(pitch).zip(rows) {
                tensor.decode_rows(row, &mut decoded[..columns]);
            }
            let decoded: [&[f32]; BAND] = std::array::from_fn(|row| &band[row * pitch..][..columns]);
            for (values, &column) in values.iter_mut().zip(order) {
                let own = &mut values.as_chunks_mut::<BAND>().0[index];
                (0..BAND).for_each(|row| own[row] = gain * decoded[row][column]);
            }
        }
        let blocks: Vec<_> = order.iter().step_by(grid.group).map(|column| column / grid.block).collect();
        let found = Found { codes: vec![[0; WIDTH]; columns], scales: vec![Scale::ZERO; blocks.len()] };
        Self { rows, units: find_units(grid, &values, &blocks), values, blocks, found }
    }

    pub fn units_of(&self, group: usize) -> &Scale {
        &self.units[self.blocks[group]]
    }
}

impl Found {
    #[inline(always)]
    pub fn keep(&mut self, grid: &Grid, group: Range<usize>, rounded: &Rounded) {
        self.keep_where(grid, group, rounded, &[u32::MAX; WIDTH]);
    }

    /// Takes a group's new rounding in the lanes whose mask is set.
    #[inline(always)]
    pub fn keep_where(&mut self, grid: &Grid, group: Range<usize>, rounded: &Rounded, masks: &[u32; WIDTH]) {
        self.scales[group.start / grid.group].blend(&rounded.scale, masks);
        let gain = 1.0 / grid.level_unit();
        let mut narrow = [0; WIDTH];
        for lane in 0..WIDTH {
            narrow[lane] = masks[lane] as i8;
        }
        for (codes, levels) in self.codes[group].iter_mut().zip(&rounded.levels) {
            let mut kept = *codes;
            for lane in 0..WIDTH {
                kept[lane] = whole_byte(gain * levels[lane]) & narrow[lane] | kept[lane] & !narrow[lane];
            }
            *codes = kept;
        }
    }

    /// The rounded weights of some columns of one group.
    #[inline(always)]
    pub fn decode(&self, grid: &Grid, first: usize, out: &mut [Lanes]) {
        let Scale { steps, offsets } = self.scales[first / grid.group];
        let unit = grid.level_unit();
        for (values, codes) in out.iter_mut().zip(&self.codes[first..]) {
            *values = lanes(|lane| unit * f32::from(codes[lane]) * steps[lane] - offsets[lane]);
        }
    }
}

/// The panels must hold a run of rows between them.
pub fn rounded_rows(panels: &[Panel], grid: &Grid, order: &[usize]) -> RoundedRows {
    let rows = || panels.iter().flat_map(|panel| &panel.rows);
    let first = rows().min().copied().unwrap_or(0);
    let count = rows().count();
    let columns = order.len();
    let groups = columns / grid.group;
    let blocks = columns / grid.block;
    let mut out = RoundedRows {
        codes: vec![0; count * columns],
        steps: vec![0.0; count * groups],
        offsets: vec![0.0; if grid.size == Size::Range { count * groups } else { 0 }],
        units: vec![[0.0; 2]; if grid.has_units() { count * blocks } else { 0 }],
    };
    let places = places_of(order);
    for Panel { rows, units, found, .. } in panels {
        let lanes = || (0..WIDTH).zip(rows.iter().map(|row| row - first));
        for (group, places) in places.chunks_exact(grid.group).enumerate() {
            let scale = &found.scales[places[0] / grid.group];
            for (lane, row) in lanes() {
                out.steps[row * groups + group] = scale.steps[lane];
                if grid.size == Size::Range {
                    out.offsets[row * groups + group] = scale.offsets[lane];
                }
            }
        }
        for (run, places) in places.as_chunks::<16>().0.iter().enumerate() {
            let codes = places.map(|place| found.codes[place]);
            for (lane, row) in lanes() {
                let own = &mut out.codes[row * columns + run * codes.len()..][..codes.len()];
                own.iter_mut().zip(&codes).for_each(|(code, codes)| *code = codes[lane]);
            }
        }
        for (block, units) in units.iter().enumerate().filter(|_| grid.has_units()) {
            lanes().for_each(|(lane, row)| {
                out.units[row * blocks + block] = [units.steps[lane], units.offsets[lane]]
            });
        }
    }
    out
}
