//! The search for each group's scale, on many groups at once so that the loops vectorise.

use std::ops::RangeInclusive;

use denforge_formats::fp4::{GROUP, MAX_SCALE_CODE};
use denforge_kernels::Isa;

/// Groups searched side by side.
pub const WIDTH: usize = 64;
/// Scale codes tried, around the one that maps a group's largest weight to 6. Lower ones clip it;
/// higher ones map it towards 4 or 3, where the grid is finer.
const CODE_OFFSETS: RangeInclusive<i32> = -2..=7;

/// `[weight within the group][group]`, already divided by the tensor scale.
pub type Groups = [[f32; WIDTH]; GROUP];

/// How errors interact within a group, whose weights are rounded from the last to the first.
pub struct Feedback {
    /// What a unit of squared error costs at each weight.
    pub cost: [f32; GROUP],
    /// `carry[i][j]`, for `j < i`: how far weight `j` should move for each unit of error in weight `i`.
    pub carry: [[f32; GROUP]; GROUP],
}

pub struct Rounded {
    scale_codes: [i32; WIDTH],
    /// E2M1 values.
    elements: Groups,
}

impl Rounded {
    pub fn scale_code(&self, lane: usize) -> u8 {
        self.scale_codes[lane] as u8
    }

    pub fn code(&self, index: usize, lane: usize) -> u8 {
        const CODE_OF_DOUBLE: [u8; 16] = [0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7];
        let element = self.elements[index][lane];
        CODE_OF_DOUBLE[(2.0 * element.abs()) as usize & 15] | u8::from(element < 0.0) << 3
    }

    pub fn value(&self, index: usize, lane: usize) -> f32 {
        self.elements[index][lane] * scale_of(self.scale_codes[lane])
    }
}

/// The nearest E2M1 value, ties to the even code.
#[inline(always)]
fn round_element(value: f32) -> f32 {
    let magnitude = if value.abs() < 6.0 { value.abs() } else { 6.0 };
    // Adding 2^22 times the binade leaves one mantissa bit; below 1 the step stays a half.
    let shift = f32::from_bits((magnitude.to_bits() & 0x7F80_0000).max(0x3F80_0000) + (22 << 23));
    ((magnitude + shift) - shift).copysign(value)
}

#[inline(always)]
fn scale_of(code: i32) -> f32 {
    if code < 8 { code as f32 / 512.0 } else { f32::from_bits(((code + (120 << 3)) << 20) as u32) }
}

#[inline(always)]
fn nearest_code(scale: f32) -> i32 {
    let code = if scale < 1.0 / 64.0 {
        (scale * 512.0 + 0.5) as i32
    } else {
        ((scale.to_bits() >> 19) as i32 + 1) / 2 - (120 << 3)
    };
    code.min(MAX_SCALE_CODE.into())
}

/// Rounds every group under its own scale code and returns each one's loss.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "lanes are indexed in step across several arrays")]
fn round_groups(targets: &Groups, feedback: Option<&Feedback>, out: &mut Rounded) -> [f32; WIDTH] {
    let (mut scales, mut gains, mut losses) = ([0.0; WIDTH], [0.0; WIDTH], [0.0; WIDTH]);
    for lane in 0..WIDTH {
        scales[lane] = scale_of(out.scale_codes[lane]);
        gains[lane] = 1.0 / scales[lane];
    }
    let mut errors: Groups = [[0.0; WIDTH]; GROUP];
    for index in (0..GROUP).rev() {
        let (mut wanted, cost) = (targets[index], feedback.map_or(1.0, |feedback| feedback.cost[index]));
        if let Some(feedback) = feedback {
            for earlier in index + 1..GROUP {
                for lane in 0..WIDTH {
                    wanted[lane] += errors[earlier][lane] * feedback.carry[earlier][index];
                }
            }
        }
        for lane in 0..WIDTH {
            let element = round_element(wanted[lane] * gains[lane]);
            let miss = wanted[lane] - element * scales[lane];
            out.elements[index][lane] = element;
            errors[index][lane] = targets[index][lane] - element * scales[lane];
            losses[lane] += cost * miss * miss;
        }
    }
    losses
}

/// Tries each candidate scale, through the feedback if there is any, and keeps the least loss.
pub fn best_scales(isa: Isa, targets: &Groups, feedback: Option<&Feedback>) -> Rounded {
    isa.vectorize(
        #[inline(always)]
        || {
            let mut peaks = [0.0_f32; WIDTH];
            for targets in targets {
                for (peak, target) in peaks.iter_mut().zip(targets) {
                    *peak = peak.max(target.abs());
                }
            }
            let plain = peaks.map(|peak| nearest_code(peak / 6.0));
            let mut trial = Rounded { scale_codes: [1; WIDTH], elements: [[0.0; WIDTH]; GROUP] };
            let (mut best_codes, mut least) = ([1; WIDTH], [f32::INFINITY; WIDTH]);
            for offset in CODE_OFFSETS {
                for (code, plain) in trial.scale_codes.iter_mut().zip(plain) {
                    *code = (plain + offset).clamp(1, MAX_SCALE_CODE.into());
                }
                let losses = round_groups(targets, feedback, &mut trial);
                for lane in 0..WIDTH {
                    let better = losses[lane] < least[lane];
                    best_codes[lane] = if better { trial.scale_codes[lane] } else { best_codes[lane] };
                    least[lane] = if better { losses[lane] } else { least[lane] };
                }
            }
            trial.scale_codes = best_codes;
            round_groups(targets, feedback, &mut trial);
            trial
        },
    )
}

#[cfg(test)]
mod tests {
    use denforge_formats::fp4::SCALES;

    use super::*;

    #[test]
    fn element_ties_go_to_the_even_code_and_large_values_saturate() {
        let cases = [
            (0.25, 0.),
            (0.75, 1.),
            (1.25, 1.),
            (1.75, 2.),
            (2.5, 2.),
            (3.5, 4.),
            (5., 4.),
            (5.01, 6.),
            (1e9, 6.),
            (0.3, 0.5),
        ];
        for (value, expected) in cases {
            assert_eq!((round_element(value), round_element(-value)), (expected, -expected));
        }
    }

    #[test]
    fn scale_codes_round_trip() {
        for code in 0..=i32::from(MAX_SCALE_CODE) {
            assert_eq!(scale_of(code), SCALES[code as usize]);
            assert_eq!(nearest_code(SCALES[code as usize] * 1.02), code);
        }
        assert_eq!(nearest_code(1e30), 0x7E);
    }
}
