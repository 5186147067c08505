//! Unpacks the types that have a code for each weight. Their decoders in `formats` show the layouts plainly.

use denforge_formats::codebooks::IQ4_LEVELS;

use super::bits::{Bits, GROUPS, RUNS, array, long, short, word};
use super::{Codes, Packed, Unpacked};
use crate::cpu::simd::ByteSimd;

/// The F16 at the start of each of a half's four short blocks.
#[inline(always)]
fn leading_steps<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> S::Floats {
    let steps: [u16; 4] = array!(|run| short(tile, (4 * half + run) * (tile.len() / 8)));
    simd.spread_halves(bytemuck::cast(steps))
}

#[inline(always)]
fn iq4_levels<S: ByteSimd>(simd: S, tile: &[u8], at: usize) -> S::Ints {
    let levels: [u8; 16] = array!(|code| IQ4_LEVELS[code] as i8 as u8);
    simd.pick_bytes(simd.twice_at(&levels, 0), simd.nibbles_at(tile, at))
}

pub struct Q4;

impl Packed for Q4 {
    const TILE_BYTES: usize = 8 * 18;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| simd.nibbles_at(tile, 18 * (4 * half + run) + 2));
        simd.biased(codes, 8, leading_steps(simd, tile, half))
    }
}

pub struct Q5;

impl Packed for Q5 {
    const TILE_BYTES: usize = 8 * 22;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| {
            let block = 22 * (4 * half + run);
            let fifths = simd.and(simd.masks(word(tile, block + 2)), simd.bytes(16));
            simd.or(simd.nibbles_at(tile, block + 6), fifths)
        });
        simd.biased(codes, 16, leading_steps(simd, tile, half))
    }
}

pub struct Iq4Nl;

impl Packed for Iq4Nl {
    const TILE_BYTES: usize = 8 * 18;
    const CODES: Codes = Codes::Signed;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| iq4_levels(simd, tile, 18 * (4 * half + run) + 2));
        simd.biased(codes, 0, leading_steps(simd, tile, half))
    }
}

pub struct Iq4Xs;

impl Packed for Iq4Xs {
    const TILE_BYTES: usize = 136;
    const CODES: Codes = Codes::Signed;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| iq4_levels(simd, tile, 8 + 16 * (4 * half + run)));
        let low = simd.fields_of(short(tile, 4 + 2 * half).into(), 4, RUNS);
        let high = simd.shift_left(simd.fields_of(tile[2 + half].into(), 2, RUNS), [4; 8]);
        simd.biased(codes, 0, simd.steps(simd.or(low, high), -32.0, short(tile, 0), 1.0))
    }
}

pub struct Q2K;

impl Packed for Q2K {
    const TILE_BYTES: usize = 84;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 16;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let planes = simd.run_at(tile, 16 + 32 * half);
        let scales = simd.bytes_of(long(tile, 8 * half), GROUPS);
        Unpacked {
            codes: array!(|run| simd.field(planes, 2, 2 * run, 0)),
            steps: simd.steps(simd.field(scales, 4, 0, 0), 0.0, short(tile, 80), 1.0),
            offsets: simd.steps(simd.shift_right(scales, [4; 8]), 0.0, short(tile, 82), -1.0),
        }
    }
}

pub struct Q3K;

impl Packed for Q3K {
    const TILE_BYTES: usize = 110;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 16;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let thirds = simd.run_at(tile, 0);
        let planes = simd.run_at(tile, 32 + 32 * half);
        let codes = array!(
            |run| simd.or(simd.field(planes, 2, 2 * run, 0), simd.field(thirds, 1, 4 * half + run, 2))
        );
        let low = long(tile, 96) >> (4 * half) & 0x0F0F_0F0F_0F0F_0F0F;
        let high = u64::from(word(tile, 104) >> (4 * half));
        let high = (high & 0x0303_0303) << 4 | (high & 0x0C0C_0C0C) << 34;
        simd.biased(codes, 4, simd.steps(simd.bytes_of(low | high, GROUPS), -32.0, short(tile, 108), 1.0))
    }
}

/// Q4_K and Q5_K, by the size of their blocks.
pub struct WithOffsets<const BYTES: usize>;

impl<const BYTES: usize> Packed for WithOffsets<BYTES> {
    const TILE_BYTES: usize = BYTES;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| {
            let low =
                simd.field(simd.run_at(tile, BYTES - 128 + 64 * half + run / 2 * 32), 4, run % 2 * 4, 0);
            if BYTES == 144 {
                low
            } else {
                simd.or(low, simd.field(simd.run_at(tile, 16), 1, 4 * half + run, 4))
            }
        });
        let [steps, offsets] = array!(|kind| {
            let own = word(tile, 4 + 4 * kind);
            let later = word(tile, 12) >> (4 * kind) & 0x0F0F_0F0F | own >> 2 & 0x3030_3030;
            let multiples = if half == 0 {
                simd.fields_of(own & 0x3F3F_3F3F, 8, RUNS)
            } else {
                simd.fields_of(later, 8, RUNS)
            };
            simd.steps(multiples, 0.0, short(tile, 2 * kind), [1.0, -1.0][kind])
        });
        Unpacked { codes, steps, offsets }
    }
}

pub struct Q6K;

impl Packed for Q6K {
    const TILE_BYTES: usize = 210;
    const CODES: Codes = Codes::UpTo64;
    const GROUP: usize = 16;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let high = simd.run_at(tile, 128 + 32 * half);
        let codes = array!(|run| {
            let low = simd.field(simd.run_at(tile, 64 * half + run % 2 * 32), 4, run / 2 * 4, 0);
            simd.or(low, simd.field(high, 2, 2 * run, 4))
        });
        let raised = simd.bytes_of(long(tile, 192 + 8 * half) ^ 0x8080_8080_8080_8080, GROUPS);
        simd.biased(codes, 32, simd.steps(raised, -128.0, short(tile, 208), 1.0))
    }
}
