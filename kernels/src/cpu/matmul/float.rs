//! Any stored type, loaded as F32, times activations that are F32 or were rounded from it.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::cast_slice;
use denforge_formats::{Encoding, Layout, decode_row};

use super::stored::{self, PREFETCH_BYTES, Stored};
use super::tiles::Tiles;
use super::{ROW_UNIT, Share, even_depth, int16, rough};
use crate::cpu::primitives::buffer::{Buffer, Window};
use crate::cpu::primitives::tile::{Product, Strided, TILE_ROWS, spans};
use crate::cpu::simd::{Isa, Kernel, MAX_LANES, Simd};

/// Columns unpacked at a time: a task's rows of them fill about half of a 512 kB level 2 cache.
pub const MAX_DEPTH: usize = 384;

/// The activations. The weights are rounded as they are.
#[derive(Clone, Copy)]
pub enum Left<'a> {
    Floats(&'a Buffer),
    Int16(&'a int16::Input),
    Rough(&'a rough::Input),
}

/// The rows of a weight that one task multiplies.
#[derive(Clone, Copy)]
struct Rows<'a> {
    encoding: Encoding,
    data: &'a [u8],
    row_bytes: usize,
    columns: usize,
    scale: f32,
}

impl Rows<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.data.len() / self.row_bytes
    }
}

pub fn multiply(isa: Isa, left: Left, share: Share) {
    let Share { weight, rows, tokens, few, mut out } = share;
    let encoding = weight.encoding();
    let row_bytes = weight.row_bytes();
    let columns = weight.columns();
    let scale = weight.scale_of_row(0);
    let kernel = match encoding {
        Encoding::F32 => multiply_as::<stored::F32>,
        Encoding::F16 => multiply_as::<stored::F16>,
        Encoding::Bf16 => multiply_as::<stored::Bf16>,
        Encoding::Q8_0 => multiply_as::<stored::Q8>,
        Encoding::Mxfp4 => multiply_as::<stored::Mxfp4>,
        Encoding::Nvfp4(Layout::Blocks) => multiply_as::<stored::Fp4Blocks>,
        Encoding::Nvfp4(Layout::TilesS) => multiply_as::<stored::Fp4TilesS>,
        Encoding::Nvfp4(Layout::TilesN) => multiply_as::<stored::Fp4TilesN>,
        // These have no vector loads, so a few rows at a time are decoded first.
        Encoding::Fp8 { .. } | Encoding::Other(_) => {
            let mut decoded = Buffer::new(if few { 1 } else { ROW_UNIT }, columns);
            for part in spans(0..rows.len(), decoded.rows()) {
                let values = &mut decoded[..part.len() * columns];
                weight.decode_rows(rows.start + part.start, values);
                let data = cast_slice(values);
                let rows =
                    Rows { encoding: Encoding::F32, data, row_bytes: 4 * columns, columns, scale: 1.0 };
                multiply_as::<stored::F32>(isa, left, tokens.clone(), rows, few, out.narrowed(part));
            }
            return;
        }
    };
    let data = &weight.data()[rows.start * row_bytes..rows.end * row_bytes];
    kernel(isa, left, tokens, Rows { encoding, data, row_bytes, columns, scale }, few, out);
}

/// `W` must be the rows' own type, and they as long as the activations; the kernels' loads rely on it.
fn multiply_as<W: Stored>(
    isa: Isa,
    left: Left,
    tokens: Range<usize>,
    rows: Rows,
    few: bool,
    mut out: Window,
) {
    let length = rows.columns;
    let stored = PhantomData::<W>;
    let depth = match left {
        Left::Floats(x) if few && length.is_multiple_of(MAX_LANES) => {
            return isa.run(Dots { stored, x, tokens, rows, out });
        }
        Left::Rough(x) => {
            // SAFETY: `W` is the rows' own type.
            let right = unsafe { rough::StoredRows::<W>::new(rows.data, rows.row_bytes, length, rows.scale) };
            let write = rough::Write::Replace;
            return x.multiply(
                isa,
                &right,
                rough::Task { left_lines: tokens, right_lines: 0..rows.len(), write, out },
            );
        }
        Left::Floats(_) => even_depth(length, MAX_DEPTH),
        Left::Int16(x) => x.depth(),
    };
    let width = rows.len();
    let panels = &mut *Buffer::new(width.next_multiple_of(ROW_UNIT), depth);
    let out = &mut out;
    for columns in spans(0..length, depth) {
        isa.run(Unpack { stored, rows, columns: columns.clone(), panels });
        let tokens = tokens.clone();
        let accumulate = columns.start > 0;
        if let Left::Floats(x) = left {
            isa.run(Tiles { x, tokens, columns, panels, width, accumulate, out });
        } else if let Left::Int16(x) = left {
            isa.run_int(Tiles { x, tokens, columns, panels, width, accumulate, out });
        }
    }
}

/// One dot product after another, straight from the stored bytes.
struct Dots<'a, 'b, W> {
    stored: PhantomData<W>,
    x: &'a Buffer,
    tokens: Range<usize>,
    rows: Rows<'a>,
    out: Window<'b>,
}

impl<W: Stored> Kernel for Dots<'_, '_, W> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { tokens, rows, mut out, .. } = self;
        let columns = self.x.columns();
        let scale = rows.scale;
        for (index, row) in rows.data.chunks_exact(rows.row_bytes).enumerate() {
            for token in tokens.clone() {
                let row = row.as_ptr();
                let x = self.x.row(token)[..columns].as_ptr();
                let mut sums = [simd.splat(0.0); 4];
                // SAFETY: both rows have `columns` values, which `multiply_as` found to be whole vectors.
                unsafe {
                    for block in 0..columns / 64 {
                        for line in 0..W::BYTES_PER_64.div_ceil(64) {
                            simd.prefetch(
                                row.wrapping_add(block * W::BYTES_PER_64 + 64 * line + PREFETCH_BYTES),
                            );
                        }
                        for vector in 0..64 / S::LANES {
                            let column = 64 * block + vector * S::LANES;
                            let sum = &mut sums[vector % 4];
                            *sum = simd.mul_add(W::load(simd, row, column), simd.load(x.add(column)), *sum);
                        }
                    }
                    for column in (columns / 64 * 64..columns).step_by(S::LANES) {
                        sums[0] = simd.mul_add(W::load(simd, row, column), simd.load(x.add(column)), sums[0]);
                    }
                }
                let sum = simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]));
                out.row(token - tokens.start)[index] = scale * simd.sum(sum);
            }
        }
    }
}

/// Decodes a block of the weight into panels of `[column][S::PANEL rows]`.
struct Unpack<'a, W> {
    stored: PhantomData<W>,
    rows: Rows<'a>,
    columns: Range<usize>,
    panels: &'a mut [f32],
}

impl<W: Stored> Kernel for Unpack<'_, W> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { rows, columns, panels, .. } = self;
        let scale = simd.splat(rows.scale);
        let whole = columns.len() / S::LANES * S::LANES;
        let Rows { data, row_bytes, .. } = rows;
        for first in (0..rows.len().next_multiple_of(S::PANEL)).step_by(S::LANES) {
            let panel =
                &mut panels[first / S::PANEL * S::PANEL * columns.len()..][..S::PANEL * columns.len()];
            // Lanes past the last row repeat it; their products are thrown away.
            let row_of = |lane: usize| (first + lane).min(rows.len() - 1);
            let mut starts = [data.as_ptr(); MAX_LANES];
            for (lane, start) in starts.iter_mut().enumerate() {
                *start = data[row_of(lane) * row_bytes..].as_ptr();
            }
            for offset in (0..whole).step_by(S::LANES) {
                let mut square = [scale; MAX_LANES];
                let column = columns.start + offset;
                // SAFETY: each row has a whole vector at `column`, and the panel a line for each column.
                unsafe {
                    for lane in 0..S::LANES {
                        // The same columns of the rows that come next.
                        simd.prefetch(
                            starts[lane].wrapping_add(S::LANES * row_bytes + column * W::BYTES_PER_64 / 64),
                        );
                        square[lane] = simd.mul(W::load(simd, starts[lane], column), scale);
                    }
                    simd.transpose(&mut square);
                    for (lane, &line) in square.iter().enumerate().take(S::LANES) {
                        let at = (offset + lane) * S::PANEL + first % S::PANEL;
                        simd.store(panel.as_mut_ptr().add(at), line);
                    }
                }
            }
            if whole < columns.len() {
                let mut values = Buffer::new(1, columns.end);
                for lane in 0..S::LANES {
                    decode_row(rows.encoding, &data[row_of(lane) * row_bytes..][..row_bytes], &mut values);
                    for offset in whole..columns.len() {
                        panel[offset * S::PANEL + first % S::PANEL + lane] =
                            rows.scale * values[columns.start + offset];
                    }
                }
            }
        }
    }
}

impl Kernel for Tiles<'_, '_, &Buffer> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { tokens, width, accumulate, out, .. } = self;
        let depth = self.columns.len();
        let stride = self.x.columns();
        for tile in spans(0..tokens.len(), TILE_ROWS) {
            let first = (tokens.start + tile.start) * stride + self.columns.start;
            let left = Strided { values: &self.x[first..], stride };
            for panel in spans(0..width, S::PANEL) {
                let right = Strided { values: &self.panels[panel.start * depth..], stride: S::PANEL };
                if panel.len() == S::PANEL {
                    Product { left, right, depth, accumulate }.write(simd, out, tile.clone(), panel.start);
                    continue;
                }
                let mut edge = [0.0; TILE_ROWS * ROW_UNIT];
                let product = Product { left, right, depth, accumulate: false };
                product.write(simd, &mut Window::of(&mut edge, ROW_UNIT), 0..tile.len(), 0);
                for (token, sums) in tile.clone().zip(edge.chunks_exact(ROW_UNIT)) {
                    for (out, &sum) in out.row(token)[panel.clone()].iter_mut().zip(sums) {
                        *out = if accumulate { *out + sum } else { sum };
                    }
                }
            }
        }
    }
}
