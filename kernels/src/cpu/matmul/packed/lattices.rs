//! Unpacks the IQ1, IQ2 and IQ3 types, in which an index stands for 8 or 4 weights.

use denforge_formats::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

use super::bits::{Bits, GROUPS, RUNS, array, long, short, word};
use super::{Codes, Packed, Unpacked};
use crate::cpu::simd::ByteSimd;

/// The greatest levels, which as a bias make every code positive.
const IQ2_TOP: u8 = 43;
const IQ3_XXS_TOP: u8 = 62;
const IQ3_S_TOP: u8 = 15;
const IQ1_TOP: u8 = 9;

/// For seven stored signs, eight bytes of 1 or -1, of which an even number are negative.
static EVEN_SIGNS: [[i8; 8]; 128] = {
    let mut table = [[1; 8]; 128];
    let mut at = 0;
    while at < 128 * 8 {
        let seven: usize = at / 8;
        let is_negative = if at % 8 == 7 { seven.count_ones() as usize } else { seven >> (at % 8) } & 1;
        table[seven][at % 8] = 1 - 2 * is_negative as i8;
        at += 1;
    }
    table
};

/// Four entries of a table, whose length is a power of two.
#[inline(always)]
fn look_up<S: ByteSimd, const N: usize>(simd: S, table: &[[i8; 8]; N], indices: [usize; 4]) -> S::Ints {
    simd.longs(array!(|at| bytemuck::cast(table[indices[at] % N])))
}

#[inline(always)]
fn look_up_fours<S: ByteSimd, const N: usize>(simd: S, table: &[[i8; 4]; N], indices: [usize; 8]) -> S::Ints {
    simd.words(array!(|at| bytemuck::cast(table[indices[at] % N])))
}

#[inline(always)]
fn even_signs<S: ByteSimd>(simd: S, sevens: u32) -> S::Ints {
    look_up(simd, &EVEN_SIGNS, array!(|at| sevens as usize >> (7 * at)))
}

#[inline(always)]
fn free_signs<S: ByteSimd>(simd: S, bits: u32) -> S::Ints {
    simd.or(simd.masks(bits), simd.bytes(1))
}

#[inline(always)]
fn codes<S: ByteSimd>(simd: S, points: S::Ints, signs: S::Ints, top: u8) -> S::Ints {
    simd.add_bytes(simd.with_signs(points, signs), simd.bytes(top))
}

/// The top nibbles of four runs' words.
#[inline(always)]
fn top_nibbles<S: ByteSimd>(simd: S, words: [u32; 4]) -> S::Ints {
    simd.shift_right(simd.words(array!(|lane| words[lane % 4])), [28; 8])
}

/// A point of -1, 0 and 1 is moved up or down by an eighth, so its levels are eighths.
#[inline(always)]
fn iq1_codes<S: ByteSimd>(simd: S, indices: [usize; 4], downs: [usize; 4]) -> S::Ints {
    let raised = simd.add_bytes(look_up(simd, &IQ1, indices), simd.bytes(1));
    let ups = simd.longs(array!(|at| (!downs[at] & 1) as u64 * 0x0202_0202_0202_0202));
    simd.or(simd.shift_left(raised, [3; 8]), ups)
}

pub struct Iq2Xxs;

impl Packed for Iq2Xxs {
    const TILE_BYTES: usize = 66;
    const CODES: Codes = Codes::UpTo128;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let words: [u32; 4] = array!(|run| word(tile, 6 + 8 * (4 * half + run)));
        let codes = array!(|run| {
            let points = look_up(simd, &IQ2_XXS, array!(|at| tile[2 + 8 * (4 * half + run) + at].into()));
            codes(simd, points, even_signs(simd, words[run]), IQ2_TOP)
        });
        simd.biased(codes, IQ2_TOP, simd.steps(top_nibbles(simd, words), 0.5, short(tile, 0), 0.25))
    }
}

pub struct Iq2Xs;

impl Packed for Iq2Xs {
    const TILE_BYTES: usize = 74;
    const CODES: Codes = Codes::UpTo128;
    const GROUP: usize = 16;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| {
            let both: [usize; 4] = array!(|at| short(tile, 2 + 8 * (4 * half + run) + 2 * at).into());
            let signs = look_up(simd, &EVEN_SIGNS, array!(|at| both[at] >> 9));
            codes(simd, look_up(simd, &IQ2_XS, both), signs, IQ2_TOP)
        });
        let multiples = simd.fields_of(word(tile, 66 + 4 * half), 4, GROUPS);
        simd.biased(codes, IQ2_TOP, simd.steps(multiples, 0.5, short(tile, 0), 0.25))
    }
}

pub struct Iq2S;

impl Packed for Iq2S {
    const TILE_BYTES: usize = 82;
    const CODES: Codes = Codes::UpTo128;
    const GROUP: usize = 16;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| {
            let run = 4 * half + run;
            let high = usize::from(tile[66 + run]);
            let indices = array!(|at| usize::from(tile[2 + 4 * run + at]) | high << (8 - 2 * at) & 0x300);
            codes(simd, look_up(simd, &IQ2_S, indices), free_signs(simd, word(tile, 34 + 4 * run)), IQ2_TOP)
        });
        let multiples = simd.fields_of(word(tile, 74 + 4 * half), 4, GROUPS);
        simd.biased(codes, IQ2_TOP, simd.steps(multiples, 0.5, short(tile, 0), 0.25))
    }
}

pub struct Iq3Xxs;

impl Packed for Iq3Xxs {
    const TILE_BYTES: usize = 98;
    const CODES: Codes = Codes::UpTo128;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let words: [u32; 4] = array!(|run| word(tile, 66 + 4 * (4 * half + run)));
        let codes = array!(|run| {
            let points =
                look_up_fours(simd, &IQ3_XXS, array!(|at| tile[2 + 8 * (4 * half + run) + at].into()));
            codes(simd, points, even_signs(simd, words[run]), IQ3_XXS_TOP)
        });
        simd.biased(codes, IQ3_XXS_TOP, simd.steps(top_nibbles(simd, words), 0.5, short(tile, 0), 0.5))
    }
}

pub struct Iq3S;

impl Packed for Iq3S {
    const TILE_BYTES: usize = 110;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| {
            let run = 4 * half + run;
            let high = usize::from(tile[66 + run]);
            let indices = array!(|at| usize::from(tile[2 + 8 * run + at]) | high << (8 - at) & 0x100);
            codes(
                simd,
                look_up_fours(simd, &IQ3_S, indices),
                free_signs(simd, word(tile, 74 + 4 * run)),
                IQ3_S_TOP,
            )
        });
        let multiples = simd.fields_of(short(tile, 106 + 2 * half).into(), 4, RUNS);
        simd.biased(codes, IQ3_S_TOP, simd.steps(multiples, 0.5, short(tile, 0), 2.0))
    }
}

pub struct Iq1S;

impl Packed for Iq1S {
    const TILE_BYTES: usize = 50;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 32;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let shared: [usize; 4] = array!(|run| short(tile, 34 + 2 * (4 * half + run)).into());
        let codes = array!(|run| {
            let low = 2 + 4 * (4 * half + run);
            let indices = array!(|at| usize::from(tile[low + at]) | shared[run] >> (3 * at) << 8);
            iq1_codes(simd, indices, [shared[run] >> 15; 4])
        });
        let multiples = simd.words(array!(|lane| shared[lane % 4] as u32 >> 12 & 7));
        simd.biased(codes, IQ1_TOP, simd.steps(multiples, 0.5, short(tile, 0), 0.25))
    }
}

pub struct Iq1M;

impl Packed for Iq1M {
    const TILE_BYTES: usize = 56;
    const CODES: Codes = Codes::UpTo32;
    const GROUP: usize = 16;

    #[inline(always)]
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S> {
        let codes = array!(|run| {
            let run = 4 * half + run;
            let high = usize::from(short(tile, 32 + 2 * run));
            let indices = array!(|at| usize::from(tile[4 * run + at]) | high >> (4 * at) << 8);
            iq1_codes(simd, indices, array!(|at| high >> (4 * at + 3)))
        });
        let scales = long(tile, 48);
        let unit =
            (scales >> 12 & 0xF | scales >> 24 & 0xF0 | scales >> 36 & 0xF00 | scales >> 48 & 0xF000) as u16;
        let own = (scales >> (32 * half)) as u32;
        let multiples = simd.fields_of(own & 0xFFF | own >> 16 << 12, 3, GROUPS);
        simd.biased(codes, IQ1_TOP, simd.steps(multiples, 0.5, unit, 0.25))
    }
}
