//! Loads one vector of weights straight from each stored type.

use denforge_formats::scaled::{MX_BLOCK, MX_BLOCK_BYTES, e8m0};
use denforge_formats::{Layout, Q8_BLOCK, Q8_BLOCK_BYTES, fp4};

use crate::cpu::simd::Simd;

/// How far ahead of a streaming read to prefetch. Hardware prefetchers stop at each page's end.
pub const PREFETCH_BYTES: usize = 2048;

pub trait Stored: Copy {
    /// Bytes that 64 weights take, rounded up.
    const BYTES_PER_64: usize;

    /// The weights of a row from `column` on, without the tensor scale.
    ///
    /// # Safety
    /// `row` starts a row of this type, `column` is a multiple of `S::LANES`, and the row has that
    /// many weights from there.
    unsafe fn load<S: Simd>(simd: S, row: *const u8, column: usize) -> S::Floats;
}

macro_rules! stored {
    ($($name:ident, $bytes:literal, |$simd:ident, $row:ident, $column:ident| $load:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Stored for $name {
            const BYTES_PER_64: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Simd>($simd: S, $row: *const u8, $column: usize) -> S::Floats {
                // SAFETY: the caller vouches for these weights, and so for the block that holds them.
                unsafe { $load }
            }
        }
    )*};
}

stored! {
    F32, 256, |simd, row, column| simd.load(row.add(4 * column).cast());
    F16, 128, |simd, row, column| simd.load_f16(row.add(2 * column));
    Bf16, 128, |simd, row, column| simd.load_bf16(row.add(2 * column));
    Q8, 68, |simd, row, column| {
        let block = row.add(column / Q8_BLOCK * Q8_BLOCK_BYTES);
        let scale = simd.splat_f16(block.cast::<u16>().read_unaligned());
        simd.mul(simd.load_i8(block.add(2 + column % Q8_BLOCK)), scale)
    };
    Mxfp4, 34, |simd, row, column| {
        let block = row.add(column / MX_BLOCK * MX_BLOCK_BYTES);
        simd.mul(simd.load_nibbles(block.add(1 + column % 16), column % MX_BLOCK >= 16), simd.splat(e8m0(*block)))
    };
    Fp4Blocks, 36, |simd, row, column| load_fp4(simd, Layout::Blocks, row, column);
    Fp4TilesS, 40, |simd, row, column| load_fp4(simd, Layout::TilesS, row, column);
    Fp4TilesN, 40, |simd, row, column| load_fp4(simd, Layout::TilesN, row, column);
}

/// # Safety
/// As for [`Stored::load`].
#[inline(always)]
unsafe fn load_fp4<S: Simd>(simd: S, layout: Layout, row: *const u8, column: usize) -> S::Floats {
    let (scale, elements) = layout.group_offsets(column / fp4::GROUP);
    // SAFETY: the caller vouches for the group that holds `column`.
    unsafe {
        let scale = simd.splat(fp4::SCALES[usize::from(*row.add(scale))]);
        simd.mul(simd.load_fp4(row.add(elements), column % fp4::GROUP), scale)
    }
}
