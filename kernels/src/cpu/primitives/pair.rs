//! Two vectors side by side, at the edge of a row or within it.

use crate::cpu::simd::{MAX_LANES, Simd};

pub const VECTORS: usize = 2;

pub type Pair<S> = [<S as Simd>::Floats; VECTORS];

#[inline(always)]
pub fn scaled<S: Simd>(simd: S, factor: f32, [first, second]: Pair<S>) -> Pair<S> {
    let factor = simd.splat(factor);
    [simd.mul(factor, first), simd.mul(factor, second)]
}

#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, sums: Pair<S>, factor: f32, [first, second]: Pair<S>) -> Pair<S> {
    let factor = simd.splat(factor);
    [simd.mul_add(factor, first, sums[0]), simd.mul_add(factor, second, sums[1])]
}

/// Too few values are filled up with zeros.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32]) -> Pair<S> {
    let mut padded;
    let mut from = values.as_ptr();
    if values.len() < VECTORS * S::LANES {
        padded = [0.0; VECTORS * MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        from = padded.as_ptr();
    }
    // SAFETY: either slice has two whole vectors.
    unsafe { [simd.load(from), simd.load(from.add(S::LANES))] }
}

/// As many values as there is room for.
#[inline(always)]
pub fn store<S: Simd>(simd: S, out: &mut [f32], pair: Pair<S>) {
    if out.len() >= VECTORS * S::LANES {
        return store_whole(simd, out, pair);
    }
    let mut padded = [0.0; VECTORS * MAX_LANES];
    store_whole(simd, &mut padded, pair);
    out.copy_from_slice(&padded[..out.len()]);
}

#[inline(always)]
fn store_whole<S: Simd>(simd: S, out: &mut [f32], [first, second]: Pair<S>) {
    let to = out[..VECTORS * S::LANES].as_mut_ptr();
    // SAFETY: the slice has two whole vectors.
    unsafe {
        simd.store(to, first);
        simd.store(to.add(S::LANES), second);
    }
}
