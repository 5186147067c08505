//! Reads fields of a tile into words and vectors. Offsets are constants, so no bounds check remains.

use super::Unpacked;
use crate::cpu::simd::ByteSimd;

/// For each lane of a half's steps, its group of 16 and its run of 32.
pub const GROUPS: [u32; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
pub const RUNS: [u32; 8] = [0, 1, 2, 3, 0, 1, 2, 3];

/// As `std::array::from_fn`, but sure to be inlined, which the instructions within need.
#[inline(always)]
pub fn each<T: Copy, const N: usize>(value: impl Fn(usize) -> T) -> [T; N] {
    let mut values = [value(0); N];
    #[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    for index in 1..N {
        values[index] = value(index);
    }
    values
}

/// `each`, with a closure that is inlined too.
macro_rules! array {
    (|$index:ident| $value:expr) => {
        $crate::cpu::matmul::packed::bits::each(
            #[inline(always)]
            |$index: usize| $value,
        )
    };
}
pub(super) use array;

#[inline(always)]
pub fn short(tile: &[u8], at: usize) -> u16 {
    bytemuck::pod_read_unaligned(&tile[at..at + 2])
}

#[inline(always)]
pub fn word(tile: &[u8], at: usize) -> u32 {
    bytemuck::pod_read_unaligned(&tile[at..at + 4])
}

#[inline(always)]
pub fn long(tile: &[u8], at: usize) -> u64 {
    bytemuck::pod_read_unaligned(&tile[at..at + 8])
}

pub trait Bits: ByteSimd {
    #[inline(always)]
    fn bytes(self, byte: u8) -> Self::Ints {
        self.splat_i32(i32::from_ne_bytes([byte; 4]))
    }

    #[inline(always)]
    fn run_at(self, tile: &[u8], at: usize) -> Self::Ints {
        // SAFETY: the slice has the 32 bytes.
        unsafe { self.load_ints(tile[at..at + 32].as_ptr()) }
    }

    #[inline(always)]
    fn twice_at(self, tile: &[u8], at: usize) -> Self::Ints {
        // SAFETY: the slice has the 16 bytes.
        unsafe { self.load_twice(tile[at..at + 16].as_ptr()) }
    }

    /// The `width` bits of each byte from bit `from` on, moved to start at bit `to`.
    #[inline(always)]
    fn field(self, bytes: Self::Ints, width: usize, from: usize, to: usize) -> Self::Ints {
        let distance = [from.abs_diff(to) as u32; 8];
        let moved =
            if from > to { self.shift_right(bytes, distance) } else { self.shift_left(bytes, distance) };
        self.and(moved, self.bytes(((1 << width) - 1) << to))
    }

    /// The low nibbles of 16 bytes, and then the high ones.
    #[inline(always)]
    fn nibbles_at(self, tile: &[u8], at: usize) -> Self::Ints {
        self.and(self.shift_right(self.twice_at(tile, at), [0, 0, 0, 0, 4, 4, 4, 4]), self.bytes(0xF))
    }

    /// A byte of ones for each bit that is set.
    #[inline(always)]
    fn masks(self, bits: u32) -> Self::Ints {
        let owners = self.longs(array!(|byte| byte as u64 * 0x0101_0101_0101_0101));
        let places = self.longs([0x8040_2010_0804_0201; 4]);
        self.equal_bytes(self.and(self.pick_bytes(self.splat_i32(bits as i32), owners), places), places)
    }

    /// For each lane, one of the fields of `width` bits in a word.
    #[inline(always)]
    fn fields_of(self, word: u32, width: u32, which: [u32; 8]) -> Self::Ints {
        let shifted = self.shift_right(self.splat_i32(word as i32), array!(|lane| width * which[lane]));
        self.and(shifted, self.splat_i32((1 << width) - 1))
    }

    /// For each lane, one of the bytes of a long.
    #[inline(always)]
    fn bytes_of(self, long: u64, which: [u32; 8]) -> Self::Ints {
        self.pick_bytes(self.longs([long; 4]), self.words(array!(|lane| which[lane] | 0x8080_8000)))
    }

    /// `(multiples + shift) * unit`, where the unit is an F16 times `gain`.
    #[inline(always)]
    fn steps(self, multiples: Self::Ints, shift: f32, unit: u16, gain: f32) -> Self::Floats {
        let unit = self.mul(self.splat_f16(unit), self.splat(gain));
        let multiples = self.to_floats(multiples);
        self.mul(if shift == 0.0 { multiples } else { self.add(multiples, self.splat(shift)) }, unit)
    }

    /// For codes that are their levels plus `bias`.
    #[inline(always)]
    fn biased(self, codes: [Self::Ints; 4], bias: u8, steps: Self::Floats) -> Unpacked<Self> {
        Unpacked { codes, steps, offsets: self.mul(steps, self.splat(-f32::from(bias))) }
    }
}

impl<S: ByteSimd> Bits for S {}
