//! Products of bytes on Arm, where 32 narrow registers call for other shapes than x86's.

mod batch;
mod q4_k;
mod q8;
mod running;
mod single;
mod tile;

use std::arch::aarch64::{int8x16_t, vaddlvq_s8};

pub use batch::BatchInput;
pub use single::SingleInput;

/// A loop up to a constant, for bodies so long that the compiler would not unroll it, and would keep arrays in memory.
#[inline(always)]
fn unrolled(count: usize, mut body: impl FnMut(usize)) {
    macro_rules! each {
        ($($index:literal)*) => { $(if $index < count { body($index) })* };
    }
    assert!(count <= 8);
    each!(0 1 2 3 4 5 6 7);
}

/// The sum of sixteen codes.
#[inline(always)]
fn total(codes: int8x16_t) -> i32 {
    // SAFETY: every processor has NEON.
    unsafe { vaddlvq_s8(codes) }.into()
}
