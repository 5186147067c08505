//! Branch-free scalar maths that the compiler vectorises under [`Isa::vectorize`](crate::Isa::vectorize).
//!
//! Sums run in a fixed number of lanes, so every instruction set gives the same bits.

use crate::cpu::simd::Simd;

pub const LANES: usize = 16;
/// Adding this to a small float rounds it to the nearest even integer, left in the low mantissa bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// `e^x` to about one unit in the last place. `x` is clamped to ±60, which keeps later products
/// clear of slow subnormals. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    exp_by(x, |a, b, c| a * b + c)
}

/// [`exp`] in fewer instructions where they can be fused, so its last bit depends on the instruction set.
#[inline(always)]
pub(crate) fn fused_exp<S: Simd>(x: f32) -> f32 {
    if S::FUSES {
        exp_by(
            x,
            #[inline(always)]
            |a, b, c| a.mul_add(b, c),
        )
    } else {
        exp(x)
    }
}

#[inline(always)]
fn exp_by(x: f32, mul_add: impl Fn(f32, f32, f32) -> f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = x.clamp(-60.0, 60.0);
    let shifted = mul_add(x, std::f32::consts::LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let r = mul_add(whole, -LN_2_LOW, mul_add(whole, -LN_2_HIGH, x));
    let tail = mul_add(r * r, mul_add(r, 1. / 720., 1. / 120.), mul_add(r, 1. / 24., 1. / 6.));
    let growth = mul_add(r * r, mul_add(r, tail, 0.5), r);
    (1.0 + growth) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Twice the root of two over π, and the weight of the cube, in GELU's approximation.
pub const GELU_GAIN: f32 = 1.595_769;
pub const GELU_CUBIC: f32 = 0.044_715;

/// The approximation by tanh, as `(1 + tanh u) / 2` is `sigmoid(2u)`.
#[inline(always)]
pub(crate) fn gelu(x: f32) -> f32 {
    x * sigmoid(GELU_GAIN * (x + GELU_CUBIC * x * x * x))
}

/// Not vectorised: it runs once for each head or expert.
pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// An integer that sorts as the number does, with both zeros alike.
#[inline(always)]
pub fn ordered(x: f32) -> i32 {
    let bits = (x + 0.0).to_bits() as i32;
    bits ^ ((bits >> 31) & i32::MAX)
}

#[inline(always)]
pub fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = larger(lanes[lane], chunk[lane]);
        }
    }
    rest.iter().copied().fold(fold_lanes(lanes, larger), larger)
}

/// The sum of `term` over the values.
#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] += term(chunk[lane]);
        }
    }
    rest.iter().fold(fold_lanes(lanes, |a, b| a + b), |sum, &value| sum + term(value))
}

#[inline(always)]
fn fold_lanes(lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    // The barrier stops the compiler from narrowing the loop that filled the lanes to suit this fold.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}
