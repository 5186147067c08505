//! Instructions that have no intrinsic in every supported version of Rust, and the proofs that they exist.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::Neon;

/// NEON with `sdot`: Apple's chips, Neoverse, and Cortex from the A55 and A75 on.
pub type Dotprod = Neon<true>;

impl Dotprod {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    /// Adds to each lane the products of its four bytes.
    #[inline(always)]
    pub fn sdot(self, mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: `self` exists only where the processor has the instruction, which touches only registers.
        unsafe {
            asm!(
                ".arch_extension dotprod",
                "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
                sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }

    /// The same, with one lane of `b` for all.
    #[inline(always)]
    pub fn sdot_lane<const LANE: usize>(self, mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: as above.
        unsafe {
            asm!(
                ".arch_extension dotprod",
                "sdot {sums:v}.4s, {a:v}.16b, {b:v}.4b[{lane}]",
                sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b, lane = const LANE,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// `smmla` too: Grace, DGX Spark, Graviton 3, and Apple's chips from the M2 on.
#[derive(Clone, Copy, Debug)]
pub struct I8mm(());

impl I8mm {
    pub fn detect() -> Option<Self> {
        Dotprod::detect().filter(|_| is_aarch64_feature_detected!("i8mm")).map(|_| Self(()))
    }

    /// Each side is two rows of eight bytes. Lane `2 * i + j` gains the product of `a`'s row `i` and `b`'s `j`.
    #[inline(always)]
    pub fn smmla(self, mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: `self` exists only where the processor has the instruction, which touches only registers.
        unsafe {
            asm!(
                ".arch_extension i8mm",
                "smmla {sums:v}.4s, {a:v}.16b, {b:v}.16b",
                sums = inout(vreg) sums, a = in(vreg) a, b = in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// Reads the first four of eight F16s.
#[inline(always)]
pub fn widen_low(halves: uint16x8_t) -> float32x4_t {
    let floats;
    // SAFETY: every processor has the instruction, which touches only registers.
    unsafe {
        asm!(
            "fcvtl {floats:v}.4s, {halves:v}.4h",
            floats = lateout(vreg) floats, halves = in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

/// Reads the last four.
#[inline(always)]
pub fn widen_high(halves: uint16x8_t) -> float32x4_t {
    let floats;
    // SAFETY: as above.
    unsafe {
        asm!(
            "fcvtl2 {floats:v}.4s, {halves:v}.8h",
            floats = lateout(vreg) floats, halves = in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}
