//! Rounds activations to NVFP4 as the CUDA kernels do for Blackwell's FP4 instruction, bit for bit.
//!
//! With a scale for each token, each group tries the five E4M3 scales around the one that maps its largest
//! value to 6, and keeps the first with the least squared error. That is llama.cpp's recipe. With a static
//! scale it takes the nearest, as vLLM does.

use denforge_formats::Fp4Scale;
use denforge_formats::fp4::{ELEMENTS, GROUP, MAX_SCALE_CODE, SCALES};

use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::Isa;

/// From the nearest scale code, in the order in which they are tried.
const TRIALS: [i32; 5] = [0, -1, 1, -2, 2];

/// The nearest E2M1 value, and the one with an even code on a tie.
#[inline(always)]
pub fn nearest_element(value: f32) -> f32 {
    let size = value.abs();
    let passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5.0];
    let steps =
        (0..passed.len()).map(|code| if passed[code] { ELEMENTS[code + 1] - ELEMENTS[code] } else { 0.0 });
    steps.sum::<f32>().copysign(value)
}

#[inline(always)]
pub fn nearest_scale_code(size: f32) -> i32 {
    if size < 1.0 / 64.0 {
        return (size * 512.0).round_ties_even() as i32;
    }
    let bits = size.to_bits();
    (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) as i32 - 120 * 8).min(MAX_SCALE_CODE.into())
}

#[inline(always)]
fn round_group(values: [f32; GROUP], trials: &[i32]) -> [f32; GROUP] {
    let nearest =
        nearest_scale_code(values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 6.0);
    let mut best = [0.0; GROUP];
    let mut least_error = f32::INFINITY;
    for code in trials.iter().map(|offset| nearest + offset) {
        if !(0..=MAX_SCALE_CODE.into()).contains(&code) {
            continue;
        }
        let step = SCALES[code as usize];
        let inverse = if code == 0 { 0.0 } else { 1.0 / step };
        let tried = values.map(|value| nearest_element(value * inverse) * step);
        let error =
            values.iter().zip(tried).fold(0.0, |sum, (value, tried)| sum + (value - tried) * (value - tried));
        if error < least_error {
            best = tried;
            least_error = error;
        }
    }
    best
}

#[inline(always)]
fn round_input(input: &[f32], scale: Fp4Scale, out: &mut [f32]) {
    // As integers, magnitudes keep their order and NaN comes out on top.
    let largest = f32::from_bits(input.iter().fold(0, |bits, value| value.abs().to_bits().max(bits)));
    let (scale, trials) = match scale {
        Fp4Scale::PerToken => (largest / (6.0 * 448.0), &TRIALS[..]),
        Fp4Scale::Static(scale) => (if largest.is_finite() { scale } else { largest }, &TRIALS[..1]),
    };
    let gain = if scale > 1e-30 { 1.0 / scale } else { 0.0 };
    for (out, values) in out.chunks_mut(GROUP).zip(input.chunks(GROUP)) {
        let group = std::array::from_fn(|at| values.get(at).map_or(0.0, |value| value * gain));
        out.iter_mut().zip(round_group(group, trials)).for_each(|(out, value)| *out = value * scale);
    }
}

/// The values that inputs of this width stand for once rounded. One that is not finite becomes NaN.
pub fn round_trip(isa: Isa, x: &Buffer, width: usize, scale: Fp4Scale) -> Buffer {
    let mut out = Buffer::new(x.rows(), x.columns());
    out.for_each_row(
        isa,
        #[inline(always)]
        |index, out| {
            for (input, out) in x.row(index).chunks(width).zip(out.chunks_mut(width)) {
                round_input(input, scale, out);
            }
        },
    );
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_even_code() {
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5.0, 7.0];
        assert_eq!(ties.map(nearest_element), [0.0, 1.0, 1.0, 2.0, 2.0, 4.0, -4.0, 6.0]);
        for code in 0..MAX_SCALE_CODE.into() {
            let [below, above] = [code, code + 1].map(|code: i32| SCALES[code as usize]);
            assert_eq!(nearest_scale_code(below), code);
            assert_eq!(nearest_scale_code((below + above) / 2.0), code + code % 2);
        }
    }

    #[test]
    fn a_neighbouring_scale_wins_where_it_errs_less() {
        // The nearest scale to 6.2 / 6 is 1, under which the other values would all miss by 0.375.
        let mut values = [3.375; GROUP];
        values[0] = 6.2;
        let mut expected = [3.375; GROUP];
        expected[0] = 6.75;
        assert_eq!(round_group(values, &TRIALS), expected);
    }
}
