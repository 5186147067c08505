//! The search for each group's scale, on many groups at once so that the loops vectorise.

#![expect(clippy::needless_range_loop, reason = "lanes are indexed in step across several arrays")]

use denforge_kernels::Isa;

use super::feedback::Feedback;
use super::grid::{Grid, Span, reciprocal};

/// Groups searched side by side.
pub const WIDTH: usize = 64;
pub const MAX_GROUP: usize = 32;
/// Columns that take the pull of the rest of their rows in one product.
pub const SPAN: usize = 128;

pub type Lanes = [f32; WIDTH];
/// `[weight within the group][group]`. A type with smaller groups uses the first rows.
pub type Groups = [Lanes; MAX_GROUP];

pub struct Rounded {
    /// Steps and offsets.
    pub scales: [Lanes; 2],
    pub levels: Groups,
    pub losses: Lanes,
}

impl Rounded {
    #[inline(always)]
    pub fn value(&self, index: usize, lane: usize) -> f32 {
        self.scales[0][lane] * self.levels[index][lane] - self.scales[1][lane]
    }
}

/// Rounds every group under its own scale and returns each one's loss.
#[inline(always)]
fn round_groups<G: Grid>(
    targets: &Groups,
    feedback: &Feedback,
    errors: &mut Groups,
    out: &mut Rounded,
) -> Lanes {
    let [steps, offsets] = out.scales;
    let mut gains = [0.0; WIDTH];
    let mut losses = [0.0; WIDTH];
    for lane in 0..WIDTH {
        gains[lane] = reciprocal(steps[lane]);
    }
    for index in (0..G::GROUP).rev() {
        let mut wanted = targets[index];
        let cost = feedback.cost[index];
        if let Some(carry) = &feedback.carry {
            for earlier in index + 1..G::GROUP {
                for lane in 0..WIDTH {
                    wanted[lane] += errors[earlier][lane] * carry[earlier][index];
                }
            }
        }
        for lane in 0..WIDTH {
            let offset = if G::HAS_OFFSETS { offsets[lane] } else { 0.0 };
            let level = G::level((wanted[lane] + offset) * gains[lane]);
            let value = level * steps[lane] - offset;
            out.levels[index][lane] = level;
            errors[index][lane] = targets[index][lane] - value;
            losses[lane] += cost * (wanted[lane] - value) * (wanted[lane] - value);
        }
    }
    losses
}

/// The scales under which these levels come closest to the targets.
#[inline(always)]
fn refit<G: Grid>(targets: &Groups, feedback: &Feedback, levels: &Groups) -> [Lanes; 2] {
    let total: f32 = feedback.cost[..G::GROUP].iter().sum();
    let [mut level, mut target, mut square, mut product] = [[0.0; WIDTH]; 4];
    for index in 0..G::GROUP {
        let share = feedback.cost[index] / total;
        for lane in 0..WIDTH {
            level[lane] += share * levels[index][lane];
            target[lane] += share * targets[index][lane];
            square[lane] += share * levels[index][lane] * levels[index][lane];
            product[lane] += share * levels[index][lane] * targets[index][lane];
        }
    }
    let mut scales = [[0.0; WIDTH]; 2];
    for lane in 0..WIDTH {
        let mean = if G::HAS_OFFSETS { level[lane] } else { 0.0 };
        scales[0][lane] = (product[lane] - mean * target[lane]) * reciprocal(square[lane] - mean * mean);
        scales[1][lane] = scales[0][lane] * mean - target[lane];
    }
    scales
}

/// Tries each candidate scale, through the feedback, and keeps the least loss.
pub fn best_scales<G: Grid>(
    isa: Isa,
    targets: &Groups,
    units: &[Lanes; 2],
    feedback: &Feedback,
    out: &mut Rounded,
) {
    isa.vectorize(
        #[inline(always)]
        || {
            let [mut lows, mut highs] = [[0.0_f32; WIDTH]; 2];
            for targets in &targets[..G::GROUP] {
                for lane in 0..WIDTH {
                    lows[lane] = if targets[lane] < lows[lane] { targets[lane] } else { lows[lane] };
                    highs[lane] = if targets[lane] > highs[lane] { targets[lane] } else { highs[lane] };
                }
            }
            let mut errors = [[0.0; WIDTH]; MAX_GROUP];
            let mut best = [[0.0; WIDTH]; 2];
            let mut least = [f32::INFINITY; WIDTH];
            for trial in 0..G::TRIALS + G::REFITS {
                if trial < G::TRIALS {
                    for lane in 0..WIDTH {
                        [out.scales[0][lane], out.scales[1][lane]] =
                            G::trial(trial, Span { low: lows[lane], high: highs[lane] });
                    }
                } else {
                    out.scales = refit::<G>(targets, feedback, &out.levels);
                }
                for lane in 0..WIDTH {
                    let scale =
                        G::snap([out.scales[0][lane], out.scales[1][lane]], [units[0][lane], units[1][lane]]);
                    [out.scales[0][lane], out.scales[1][lane]] = scale;
                }
                let losses = round_groups::<G>(targets, feedback, &mut errors, out);
                for lane in 0..WIDTH {
                    let better = losses[lane] < least[lane] || trial == 0;
                    best[0][lane] = if better { out.scales[0][lane] } else { best[0][lane] };
                    best[1][lane] = if better { out.scales[1][lane] } else { best[1][lane] };
                    least[lane] = if better { losses[lane] } else { least[lane] };
                }
                if trial + 1 >= G::TRIALS {
                    out.scales = best;
                    out.losses = round_groups::<G>(targets, feedback, &mut errors, out);
                }
            }
        },
    );
}
