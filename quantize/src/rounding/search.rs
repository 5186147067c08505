//! The search for each group's scale, on many groups at once so that the loops vectorise.

#![expect(clippy::needless_range_loop, reason = "lanes are indexed in step across several arrays")]

use denforge_kernels::Isa;
use denforge_kernels::rounding::{
    Carry, Grid, Lanes, Levels, MAX_GROUP, PEAK_SHARE, SIGN_RUN, Size, Steps, WIDTH,
};

use super::lattice::Codebook;
use super::numbers::{
    e4m3_code, e4m3_of, e8m0_code, e8m0_of, lanes, nearest_e2m1, nearest_f16, nearest_iq4, reciprocal, whole,
};

/// `[weight within the group][row]`. A type with smaller groups uses the first ones.
pub type Group = [Lanes; MAX_GROUP];

/// What a group's errors cost.
#[derive(Clone, Copy)]
pub struct Costs<'a> {
    /// For a unit of squared error at each weight.
    pub each: &'a [f32],
    pub carry: Option<&'a Carry>,
}

#[derive(Clone)]
pub struct Rounded {
    /// Steps and offsets.
    pub scales: [Lanes; 2],
    pub levels: Group,
    pub losses: Lanes,
}

/// The least and the greatest weight of a group, with zero between them, and its [`Size`].
pub struct Extent {
    pub lows: Lanes,
    pub highs: Lanes,
    pub sizes: Lanes,
}

impl Extent {
    #[inline(always)]
    pub fn of(group: &[Lanes], size: Size) -> Self {
        let [mut lows, mut highs, mut squares] = [[0.0_f32; WIDTH]; 3];
        for weights in group {
            for lane in 0..WIDTH {
                lows[lane] = if weights[lane] < lows[lane] { weights[lane] } else { lows[lane] };
                highs[lane] = if weights[lane] > highs[lane] { weights[lane] } else { highs[lane] };
                squares[lane] += weights[lane] * weights[lane];
            }
        }
        let extremes = lanes(|lane| if highs[lane] > -lows[lane] { highs[lane] } else { lows[lane] });
        let sizes = match size {
            Size::Extreme => extremes,
            Size::Magnitude => lanes(|lane| extremes[lane].abs()),
            Size::Range => lanes(|lane| highs[lane] - lows[lane]),
            Size::Spread => lanes(|lane| {
                (squares[lane] / group.len() as f32).sqrt().max(PEAK_SHARE * extremes[lane].abs())
            }),
        };
        Self { lows, highs, sizes }
    }
}

/// The target at `index`, moved to make up for the errors from `rounded` on.
#[inline(always)]
fn wanted(targets: &[Lanes], errors: &Group, costs: Costs, index: usize, rounded: usize) -> Lanes {
    let mut wanted = targets[index];
    if let Some(carry) = costs.carry {
        for earlier in rounded..targets.len() {
            for lane in 0..WIDTH {
                wanted[lane] += errors[earlier][lane] * carry[earlier][index];
            }
        }
    }
    wanted
}

pub struct Search<'a> {
    pub isa: Isa,
    grid: &'a Grid,
    codebook: Option<&'static Codebook>,
    best: Box<Rounded>,
    tried: Box<Rounded>,
    errors: Box<Group>,
}

impl<'a> Search<'a> {
    pub fn new(grid: &'a Grid) -> Self {
        let errors = Box::new([[0.0; WIDTH]; MAX_GROUP]);
        let best = Box::new(Rounded { scales: [[0.0; WIDTH]; 2], levels: *errors, losses: [0.0; WIDTH] });
        Self { isa: Isa::best(), grid, codebook: Codebook::of(grid), tried: best.clone(), best, errors }
    }

    /// Tries each candidate scale, through the feedback, and keeps the least loss.
    pub fn best(&mut self, targets: &[Lanes], units: &[Lanes; 2], costs: Costs) -> &Rounded {
        self.isa.vectorize(
            #[inline(always)]
            || {
                let Extent { lows, highs, sizes } = Extent::of(targets, self.grid.size);
                for number in 0..self.grid.trials.len() + self.grid.refits {
                    if let Some(trial) = self.grid.trials.get(number) {
                        self.set_steps(&lanes(|lane| sizes[lane] / trial.reach), trial.away, &units[0]);
                        let middles = lanes(|lane| (highs[lane] + lows[lane]) / 2.0);
                        self.set_offsets(&[trial.centre; WIDTH], &middles, &units[1]);
                    } else {
                        self.refit(targets, units, costs);
                    }
                    self.round(targets, costs);
                    self.keep_better(number == 0);
                }
            },
        );
        &self.best
    }

    #[inline(always)]
    fn set_steps(&mut self, steps: &Lanes, away: i32, units: &Lanes) {
        self.tried.scales[0] = match self.grid.steps {
            Steps::Multiples { low, high } => lanes(|lane| {
                let above = steps[lane] * reciprocal(units[lane]) + (away as f32 - low);
                units[lane] * (whole(above, 0.0, high - low) + low)
            }),
            Steps::F16 => lanes(|lane| nearest_f16(steps[lane])),
            Steps::E4M3 => lanes(|lane| e4m3_of(e4m3_code(steps[lane]) + away)),
            Steps::E8M0 => lanes(|lane| e8m0_of(e8m0_code(steps[lane]) + away)),
        };
    }

    /// The offsets that send these levels to these values, if the type has any.
    #[inline(always)]
    fn set_offsets(&mut self, levels: &Lanes, values: &Lanes, units: &Lanes) {
        let [steps, offsets] = &mut self.tried.scales;
        if let (Size::Range, Steps::Multiples { high, .. }) = (self.grid.size, self.grid.steps) {
            *offsets = lanes(|lane| {
                let offset = steps[lane] * levels[lane] - values[lane];
                units[lane] * whole(offset * reciprocal(units[lane]), 0.0, high)
            });
        }
    }

    /// Sets the scales under which the best levels come closest to the targets.
    #[inline(always)]
    fn refit(&mut self, targets: &[Lanes], units: &[Lanes; 2], costs: Costs) {
        let total: f32 = costs.each.iter().sum();
        let [mut level, mut target, mut square, mut product] = [[0.0; WIDTH]; 4];
        for ((targets, levels), cost) in targets.iter().zip(&self.best.levels).zip(costs.each) {
            let share = cost / total;
            for lane in 0..WIDTH {
                level[lane] += share * levels[lane];
                target[lane] += share * targets[lane];
                square[lane] += share * levels[lane] * levels[lane];
                product[lane] += share * levels[lane] * targets[lane];
            }
        }
        let mean = if self.grid.size == Size::Range { level } else { [0.0; WIDTH] };
        let steps = lanes(|lane| {
            (product[lane] - mean[lane] * target[lane]) * reciprocal(square[lane] - mean[lane] * mean[lane])
        });
        self.set_steps(&steps, 0, &units[0]);
        self.set_offsets(&mean, &target, &units[1]);
    }

    /// Rounds every row under the scale that is being tried.
    #[inline(always)]
    fn round(&mut self, targets: &[Lanes], costs: Costs) {
        let Rounded { scales: [steps, offsets], levels, losses } = &mut *self.tried;
        let errors = &mut *self.errors;
        let gains = lanes(|lane| reciprocal(steps[lane]));
        *losses = [0.0; WIDTH];
        for index in (0..targets.len()).rev() {
            if let Some(codebook) = self.codebook.filter(|_| index % SIGN_RUN == SIGN_RUN - 1) {
                let run = index + 1 - SIGN_RUN..index + 1;
                for own in run.clone() {
                    let wanted = wanted(targets, errors, costs, own, run.end);
                    levels[own] = lanes(|lane| wanted[lane] * gains[lane]);
                }
                codebook.snap(self.isa, &mut levels[run.clone()], &costs.each[run]);
            }
            let wanted = wanted(targets, errors, costs, index, index + 1);
            let exact = |lane: usize| (wanted[lane] + offsets[lane]) * gains[lane];
            let found = match self.grid.levels {
                Levels::Whole { low, high } => lanes(|lane| whole(exact(lane), low, high)),
                Levels::Fp4 => lanes(|lane| nearest_e2m1(exact(lane))),
                Levels::Iq4 => lanes(|lane| nearest_iq4(exact(lane))),
                Levels::Lattice(_) => levels[index],
            };
            let cost = costs.each[index];
            let values = lanes(|lane| found[lane] * steps[lane] - offsets[lane]);
            levels[index] = found;
            errors[index] = lanes(|lane| targets[index][lane] - values[lane]);
            *losses = lanes(|lane| {
                losses[lane] + cost * (wanted[lane] - values[lane]) * (wanted[lane] - values[lane])
            });
        }
    }

    #[inline(always)]
    fn keep_better(&mut self, is_first: bool) {
        let Self { best, tried, .. } = self;
        let mut masks = [0_u32; WIDTH];
        for lane in 0..WIDTH {
            masks[lane] = if is_first || tried.losses[lane] < best.losses[lane] { u32::MAX } else { 0 };
        }
        blend(&mut best.losses, &tried.losses, &masks);
        for kind in 0..2 {
            blend(&mut best.scales[kind], &tried.scales[kind], &masks);
        }
        for index in 0..self.grid.group {
            blend(&mut best.levels[index], &tried.levels[index], &masks);
        }
    }
}

/// Takes the new values where the mask is set.
#[inline(always)]
pub fn blend(old: &mut Lanes, new: &Lanes, masks: &[u32; WIDTH]) {
    for lane in 0..WIDTH {
        old[lane] = f32::from_bits(new[lane].to_bits() & masks[lane] | old[lane].to_bits() & !masks[lane]);
    }
}
