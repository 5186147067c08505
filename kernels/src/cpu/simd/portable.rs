//! Plain arrays, for any processor.

use std::array::from_fn;

use denforge_formats::fp4;
use half::f16;

use super::{MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; 8];

impl Simd for Portable {
    const LANES: usize = 8;
    const PANEL_VECTORS: usize = 1;
    const FUSES: bool = false;
    type Floats = Floats;

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; 8]
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn sum(self, a: Floats) -> f32 {
        a.iter().sum()
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Floats; MAX_LANES]) {
        let columns: [Floats; 8] = from_fn(|column| from_fn(|row| rows[row][column]));
        rows[..8].copy_from_slice(&columns);
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Floats {
        self.splat(f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn prefetch_far(self, _: *const u8) {}

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Floats {
        // SAFETY: the caller vouches for eight floats.
        unsafe { from.cast::<Floats>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, a: Floats) {
        // SAFETY: the caller vouches for eight floats.
        unsafe { to.cast::<Floats>().write_unaligned(a) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for eight halves.
        unsafe { from.cast::<[f16; 8]>().read_unaligned() }.map(f16::to_f32)
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for eight halves.
        unsafe { from.cast::<[u16; 8]>().read_unaligned() }.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for eight bytes.
        unsafe { from.cast::<[i8; 8]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn load_fp4(self, group: *const u8, first: usize) -> Floats {
        // SAFETY: the caller vouches for the group's eight bytes.
        unsafe { self.load_nibbles(group, first != 0) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8, high: bool) -> Floats {
        // SAFETY: the caller vouches for eight bytes.
        unsafe { from.cast::<[u8; 8]>().read() }
            .map(|byte| fp4::ELEMENTS[usize::from(if high { byte >> 4 } else { byte & 0xF })])
    }

    #[inline(always)]
    fn relu(self, a: Floats) -> Floats {
        a.map(|value| if value < 0.0 { 0.0 } else { value })
    }
}
