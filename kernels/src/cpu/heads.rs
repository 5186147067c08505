//! Many query heads against one set of keys: each lane is a head, and keys are read where they lie.

use super::Buffer;
use super::simd::{MAX_LANES, Simd};

/// Room for the keys of one tile; see [`keys_per_tile`].
pub const MAX_KEYS: usize = 8;
/// The vectors of heads in one tile.
pub const VECTORS: usize = 2;

/// Thirty-two registers hold the sums of eight keys, sixteen those of six.
pub const fn keys_per_tile<S: Simd>() -> usize {
    if S::LANES == 16 { MAX_KEYS } else { 6 }
}

/// Queries as panels of `[channel][VECTORS * S::LANES heads]`, padded with zeros.
pub struct Queries {
    panels: Buffer,
    depth: usize,
    heads: usize,
}

impl Queries {
    /// `rows` holds one head after another.
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, rows: &[f32], depth: usize) -> Self {
        let heads = rows.len() / depth;
        let width = VECTORS * S::LANES;
        let mut panels = Buffer::new(heads.div_ceil(width), depth * width);
        for first in (0..heads.next_multiple_of(width)).step_by(S::LANES) {
            let panel = &mut panels[first / width * depth * width..][..depth * width];
            let present = heads.saturating_sub(first).min(S::LANES);
            let whole = depth / S::LANES * S::LANES;
            for channel in (0..whole).step_by(S::LANES) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                // SAFETY: each present head has a whole vector at `channel`, and the panel a line for each channel.
                unsafe {
                    for (lane, line) in square.iter_mut().enumerate().take(S::LANES) {
                        if lane < present {
                            *line = simd.load(rows.as_ptr().add((first + lane) * depth + channel));
                        }
                    }
                    simd.transpose(&mut square);
                    for (offset, &line) in square.iter().enumerate().take(S::LANES) {
                        simd.store(panel.as_mut_ptr().add((channel + offset) * width + first % width), line);
                    }
                }
            }
            for channel in whole..depth {
                for lane in 0..S::LANES {
                    let value = rows.get((first + lane) * depth + channel);
                    panel[channel * width + first % width + lane] = value.copied().unwrap_or(0.0);
                }
            }
        }
        Self { panels, depth, heads }
    }

    #[inline(always)]
    pub fn panels(&self) -> usize {
        self.panels.rows()
    }

    /// The dot products of one panel's heads with the first [`keys_per_tile`] keys.
    #[inline(always)]
    pub fn dots<S: Simd>(
        &self,
        simd: S,
        panel: usize,
        keys: &[&[f32]; MAX_KEYS],
    ) -> [[S::Floats; VECTORS]; MAX_KEYS] {
        if self.heads <= (panel * VECTORS + 1) * S::LANES {
            self.tile::<S, 1>(simd, panel, keys)
        } else {
            self.tile::<S, VECTORS>(simd, panel, keys)
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn tile<S: Simd, const USED: usize>(
        &self,
        simd: S,
        panel: usize,
        keys: &[&[f32]; MAX_KEYS],
    ) -> [[S::Floats; VECTORS]; MAX_KEYS] {
        let mut starts = [std::ptr::null(); MAX_KEYS];
        for key in 0..MAX_KEYS {
            starts[key] = keys[key][..self.depth].as_ptr();
        }
        let mut sums = [[simd.splat(0.0); VECTORS]; MAX_KEYS];
        assert_eq!(self.panels.columns(), self.depth * VECTORS * S::LANES);
        for (channel, line) in self.panels.row(panel).chunks_exact(VECTORS * S::LANES).enumerate() {
            let mut heads = [simd.splat(0.0); USED];
            // SAFETY: the line holds `VECTORS` vectors, and each key was cut to `depth` values above.
            unsafe {
                for vector in 0..USED {
                    heads[vector] = simd.load(line.as_ptr().add(vector * S::LANES));
                }
                for key in 0..keys_per_tile::<S>() {
                    let value = simd.splat(*starts[key].add(channel));
                    for vector in 0..USED {
                        sums[key][vector] = simd.mul_add(value, heads[vector], sums[key][vector]);
                    }
                }
            }
        }
        sums
    }
}
