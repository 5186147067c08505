//! A small vector trait, and its implementations.
//!
//! A value of an implementing type proves that the processor has its instructions. Kernels are
//! generic, `#[inline(always)]` throughout, and take their target features from [`Isa::run`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod portable;

pub use isa::Isa;

/// The most lanes, and the most vectors across a panel, of any implementation.
pub const MAX_LANES: usize = 16;
pub const MAX_PANEL_VECTORS: usize = 4;
/// What the first side of `dot_bytes` needs added to any signed byte. x86 reads it as unsigned, Arm as signed.
pub const BYTE_OFFSET: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// Loads and stores are unsafe: the pointer must be valid for a whole vector's worth, aligned or not.
pub trait Simd: Copy {
    const LANES: usize;
    /// Vectors across one panel of a matrix product; six rows of them must fit in the registers.
    const PANEL_VECTORS: usize;
    const PANEL: usize = Self::LANES * Self::PANEL_VECTORS;
    /// Whether a multiplication and an addition are one instruction.
    const FUSES: bool = true;
    type Floats: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn sum(self, a: Self::Floats) -> f32;
    /// Keeps NaN.
    fn relu(self, a: Self::Floats) -> Self::Floats;
    /// Transposes the first `LANES` vectors.
    fn transpose(self, rows: &mut [Self::Floats; MAX_LANES]);
    fn splat_f16(self, bits: u16) -> Self::Floats;
    /// A hint only, so any address will do.
    fn prefetch(self, address: *const u8);
    /// As `prefetch`, but only into the level 2 cache.
    fn prefetch_far(self, address: *const u8);

    unsafe fn load(self, from: *const f32) -> Self::Floats;
    unsafe fn store(self, to: *mut f32, a: Self::Floats);
    unsafe fn load_f16(self, from: *const u8) -> Self::Floats;
    unsafe fn load_bf16(self, from: *const u8) -> Self::Floats;
    unsafe fn load_i8(self, from: *const u8) -> Self::Floats;
    /// The E2M1 values of an 8-byte NVFP4 group, from element `first` on (0, or 8 with 8 lanes).
    unsafe fn load_fp4(self, group: *const u8, first: usize) -> Self::Floats;
    /// The E2M1 values in the low or the high nibbles of `LANES` bytes.
    unsafe fn load_nibbles(self, from: *const u8, high: bool) -> Self::Floats;

    /// The lanes, and then zeros.
    #[inline(always)]
    fn to_array(self, a: Self::Floats) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector has more lanes.
        unsafe { self.store(lanes.as_mut_ptr(), a) };
        lanes
    }
}

/// Arithmetic for integer activations. A vector is `4 * LANES` bytes: one run of 32, or two.
pub trait IntSimd: Simd {
    const RUNS: usize = Self::LANES / 8;
    /// Whether products of bytes are summed in 32 bits, and so may be of any bytes.
    const HAS_WIDE_BYTE_SUMS: bool;
    type Ints: Copy;

    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn abs(self, a: Self::Floats) -> Self::Floats;
    /// NaN wherever `b` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Each lane's four values as its four signed bytes. They must be in range.
    fn round_to_bytes(self, values: [Self::Floats; 4]) -> Self::Ints;
    fn add_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn splat_i32(self, value: i32) -> Self::Ints;
    fn add_i32(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub_i32(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// Looks up the low and the high nibble of each byte.
    fn lookup_nibbles(self, bytes: Self::Ints, table: &[i8; 16]) -> [Self::Ints; 2];
    /// Sides for `dot_bytes` with the same products. On x86 they are `|a|`, and `b` with the sign of `a`.
    fn move_signs(self, a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2];
    /// For each lane, its `4 * N` byte products summed. Any `2 * N` of them must sum within an `i16`.
    fn dot_bytes<const N: usize>(self, unsigned: [Self::Ints; N], signed: [Self::Ints; N]) -> Self::Ints;
    /// Adds each lane's four byte products to its *byte sums*. Unless those are wide, they are two `i16`s that
    /// wrap, and each takes two products, whose own sum must fit.
    fn add_byte_products(self, sums: Self::Ints, unsigned: Self::Ints, signed: Self::Ints) -> Self::Ints;
    fn negate_byte_sums(self, sums: Self::Ints) -> Self::Ints;
    fn byte_sums_to_floats(self, sums: Self::Ints) -> Self::Floats;
    /// Adds to each lane the products of its two `i16`s.
    fn add_pairs(self, sums: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Four E4M3 bytes for each run, each filling two lanes with 1/256 of its value.
    fn spread_e4m3(self, scales: [u32; 2]) -> Self::Floats;
    /// One F16 for each run, filling its eight lanes.
    fn spread_f16(self, scales: [u16; 2]) -> Self::Floats;

    unsafe fn load_ints(self, from: *const u8) -> Self::Ints;
    unsafe fn store_ints(self, to: *mut u8, a: Self::Ints);
    /// 32 bytes from each of the first `RUNS` pointers.
    unsafe fn load_runs(self, from: [*const u8; 2]) -> Self::Ints;
    /// The elements of `2 * RUNS` MXFP4 blocks, and each block's scale in four lanes.
    unsafe fn load_mx_blocks(self, from: *const u8) -> (Self::Ints, Self::Floats);
}

/// For unpacking the K and IQ types, whose layouts are runs of 32 bytes. It has eight lanes, or *words*.
pub trait ByteSimd: IntSimd {
    fn words(self, words: [u32; 8]) -> Self::Ints;
    fn longs(self, longs: [u64; 4]) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// All ones where they are equal.
    fn equal_bytes(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// `a`, negated where `signs` is -1. Every other sign is 1.
    fn with_signs(self, a: Self::Ints, signs: Self::Ints) -> Self::Ints;
    /// Shifts each word by its own count.
    fn shift_left(self, a: Self::Ints, counts: [u32; 8]) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, counts: [u32; 8]) -> Self::Ints;
    /// Each half picks from its own sixteen bytes of the table. An index of 128 gives zero.
    fn pick_bytes(self, table: Self::Ints, indices: Self::Ints) -> Self::Ints;
    /// Four F16s, in each half.
    fn spread_halves(self, halves: u64) -> Self::Floats;
    /// The sums of sixteen products: those of the four first halves, then those of the second ones. Two
    /// products must sum within an `i16`, or with `is_small` eight.
    fn sum_halves(self, unsigned: [Self::Ints; 4], signed: [Self::Ints; 4], is_small: bool) -> Self::Ints;

    /// Sixteen bytes, in each half.
    unsafe fn load_twice(self, from: *const u8) -> Self::Ints;
}

/// Work that is generic over the vector type. `run` must be `#[inline(always)]`.
pub trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

pub trait IntKernel {
    fn run<S: IntSimd>(self, simd: S);
}

pub trait ByteKernel {
    fn run<S: ByteSimd>(self, simd: S);
}

/// Defines trait methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($qualifier:ident)+ ($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($qualifier)+ (self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the processor has these instructions, and the
            // methods that take pointers are unsafe and require them to be valid.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
