//! Where the sides of a product come from.

use std::marker::PhantomData;

use bytemuck::cast_slice;

use super::RUN;
use crate::cpu::matmul::stored::{self, Stored};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::{MAX_LANES, Simd};

pub trait Lines: Sync {
    fn count(&self) -> usize;
    fn length(&self) -> usize;
    /// What the loaded values are to be multiplied by.
    fn scale(&self) -> f32;
    /// A run of each line from `first_line` on, in a lane of its own. Past a line's end come zeros, and
    /// lanes past the last line hold anything.
    fn load<S: Simd>(&self, simd: S, first_line: usize, run: usize, out: &mut [S::Floats; RUN]);
}

/// Each row of a matrix is a line.
pub struct StoredRows<'a, W> {
    stored: PhantomData<fn() -> W>,
    data: &'a [u8],
    row_bytes: usize,
    columns: usize,
    scale: f32,
}

impl<'a, W> StoredRows<'a, W> {
    /// # Safety
    /// Each `row_bytes` of `data` are `columns` weights of type `W`.
    pub unsafe fn new(data: &'a [u8], row_bytes: usize, columns: usize, scale: f32) -> Self {
        Self { stored: PhantomData, data, row_bytes, columns, scale }
    }
}

impl<'a> StoredRows<'a, stored::F32> {
    pub fn of(x: &'a Buffer) -> Self {
        // SAFETY: a buffer's rows are F32, with nothing between them.
        unsafe { Self::new(cast_slice(x), x.columns() * size_of::<f32>(), x.columns(), 1.0) }
    }
}

impl<W: Stored> Lines for StoredRows<'_, W> {
    fn count(&self) -> usize {
        self.data.len() / self.row_bytes
    }

    fn length(&self) -> usize {
        self.columns
    }

    fn scale(&self) -> f32 {
        self.scale
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    fn load<S: Simd>(&self, simd: S, first_line: usize, run: usize, out: &mut [S::Floats; RUN]) {
        assert!(self.columns.is_multiple_of(S::LANES));
        let last_start = self.data.len() - self.row_bytes;
        let mut rows = [self.data.as_ptr(); MAX_LANES];
        for lane in 0..S::LANES {
            rows[lane] = rows[lane].wrapping_add(((first_line + lane) * self.row_bytes).min(last_start));
            // The same run of the next strip.
            let ahead = rows[lane].wrapping_add(S::LANES * self.row_bytes + run * W::BYTES_PER_64);
            for line in 0..W::BYTES_PER_64.div_ceil(64) {
                simd.prefetch_far(ahead.wrapping_add(64 * line));
            }
        }
        for (index, out) in out.chunks_exact_mut(S::LANES).enumerate() {
            let column = run * RUN + index * S::LANES;
            if column >= self.columns {
                out.fill(simd.splat(0.0));
                continue;
            }
            let mut square = [simd.splat(0.0); MAX_LANES];
            for lane in 0..S::LANES {
                // SAFETY: each pointer starts a row of `W`, which is whole vectors and goes on past `column`.
                square[lane] = unsafe { W::load(simd, rows[lane], column) };
            }
            simd.transpose(&mut square);
            out.copy_from_slice(&square[..S::LANES]);
        }
    }
}

/// Each column of a buffer is a line.
pub struct Columns<'a>(pub &'a Buffer);

impl Lines for Columns<'_> {
    fn count(&self) -> usize {
        self.0.columns()
    }

    fn length(&self) -> usize {
        self.0.rows()
    }

    fn scale(&self) -> f32 {
        1.0
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, first_line: usize, run: usize, out: &mut [S::Floats; RUN]) {
        let values: &[f32] = self.0;
        for (row, out) in (run * RUN..).zip(out) {
            let rest = values.get(row * self.count() + first_line..).unwrap_or_default();
            let mut padded = [0.0; MAX_LANES];
            let from = if rest.len() >= S::LANES {
                rest.as_ptr()
            } else {
                padded[..rest.len()].copy_from_slice(rest);
                padded.as_ptr()
            };
            // The next run, which no hardware prefetcher finds across so many pages.
            simd.prefetch_far(from.wrapping_add(RUN * self.count()).cast());
            // SAFETY: either slice has a whole vector.
            *out = unsafe { simd.load(from) };
        }
    }
}
