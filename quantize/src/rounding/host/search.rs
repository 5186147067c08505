//! The search for each group's scale, on many groups at once so that the loops vectorise.

use denforge_kernels::Isa;
use denforge_kernels::rounding::{
    Grid, Levels, MAX_GROUP, PEAK_SHARE, SHORTLIST, SIGN_RUN, Size, Steps, runs,
};

use super::feedback::Carry;
use crate::rounding::lattice::Codebook;
use crate::rounding::numbers::{
    Lanes, WIDTH, add_scaled, e4m3_code, e4m3_of, e8m0_code, e8m0_of, lanes, nearest_e2m1, nearest_f16,
    nearest_iq4, reciprocal, whole,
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

/// A group's scale in each row, or its block's units.
#[derive(Clone, Copy)]
pub struct Scale {
    pub steps: Lanes,
    pub offsets: Lanes,
}

impl Scale {
    pub const ZERO: Self = Self { steps: [0.0; WIDTH], offsets: [0.0; WIDTH] };

    #[inline(always)]
    pub fn blend(&mut self, new: &Self, masks: &[u32; WIDTH]) {
        blend(&mut self.steps, &new.steps, masks);
        blend(&mut self.offsets, &new.offsets, masks);
    }
}

/// See [`SHORTLIST`].
pub type Shortlist = [Scale; SHORTLIST];

#[derive(Clone)]
pub struct Rounded {
    pub scale: Scale,
    pub levels: Group,
    pub losses: Lanes,
}

impl Rounded {
    #[inline(always)]
    pub fn values(&self, index: usize) -> Lanes {
        lanes(|lane| self.levels[index][lane] * self.scale.steps[lane] - self.scale.offsets[lane])
    }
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

/// The scale that is being tried, and what it is tried on.
#[repr(C, align(64))]
struct Room {
    targets: Group,
    errors: Group,
    tried: Rounded,
    best: Rounded,
    /// The best scales so far, with their losses.
    ranking: [(Scale, Lanes); SHORTLIST],
}

pub struct Search<'a> {
    pub isa: Isa,
    pub grid: &'a Grid,
    codebook: Option<&'static Codebook>,
    room: Box<Room>,
}

impl<'a> Search<'a> {
    pub fn new(grid: &'a Grid) -> Self {
        let zeros = [[0.0; WIDTH]; MAX_GROUP];
        let best = Rounded { scale: Scale::ZERO, levels: zeros, losses: [0.0; WIDTH] };
        let ranking = [(Scale::ZERO, [0.0; WIDTH]); SHORTLIST];
        let room = Box::new(Room { targets: zeros, errors: zeros, tried: best.clone(), best, ranking });
        Self { isa: Isa::best(), grid, codebook: Codebook::of(grid), room }
    }

    /// The values that the next search is to come close to.
    #[inline(always)]
    pub fn targets(&mut self) -> &mut [Lanes] {
        &mut self.room.targets[..self.grid.group]
    }

    /// Tries each of the type's candidate scales, through the feedback, and keeps the least loss.
    #[inline(never)]
    pub fn best(&mut self, units: &Scale, costs: Costs) -> &Rounded {
        self.isa.vectorize(
            #[inline(always)]
            || {
                let grid = self.grid;
                let Extent { lows, highs, sizes } = Extent::of(self.targets(), grid.size);
                for number in 0..grid.trials.len() + grid.refits {
                    if let Some(trial) = grid.trials.get(number) {
                        self.set_steps(&lanes(|lane| sizes[lane] / trial.reach), trial.away, &units.steps);
                        let middles = lanes(|lane| (highs[lane] + lows[lane]) / 2.0);
                        self.set_offsets(&[trial.centre; WIDTH], &middles, &units.offsets);
                    } else {
                        self.refit(units, costs);
                    }
                    self.try_scale(costs, number == 0);
                    if costs.carry.is_some() {
                        self.rank(number == 0);
                    }
                }
            },
        );
        &self.room.best
    }

    /// Of the last search with feedback.
    pub fn shortlist(&self) -> Shortlist {
        std::array::from_fn(|rank| self.room.ranking[rank].0)
    }

    /// Tries only the scales that did best before, and one refit where the type has any.
    pub fn best_among(&mut self, shortlist: &Shortlist, units: &Scale, costs: Costs) -> &Rounded {
        for (number, scale) in shortlist.iter().enumerate() {
            self.room.tried.scale = *scale;
            self.try_scale(costs, number == 0);
        }
        if self.grid.refits > 0 {
            self.isa.vectorize(
                #[inline(always)]
                || self.refit(units, costs),
            );
            self.try_scale(costs, false);
        }
        &self.room.best
    }

    #[inline(always)]
    fn set_steps(&mut self, steps: &Lanes, away: i32, units: &Lanes) {
        self.room.tried.scale.steps = match self.grid.steps {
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
        let Scale { steps, offsets } = &mut self.room.tried.scale;
        if let (Size::Range, Steps::Multiples { high, .. }) = (self.grid.size, self.grid.steps) {
            *offsets = lanes(|lane| {
                let offset = steps[lane] * levels[lane] - values[lane];
                units[lane] * whole(offset * reciprocal(units[lane]), 0.0, high)
            });
        }
    }

    /// Sets the scales under which the best levels come closest to the targets.
    #[inline(always)]
    fn refit(&mut self, units: &Scale, costs: Costs) {
        let total: f32 = costs.each.iter().sum();
        let [mut level, mut target, mut square, mut product] = [[0.0; WIDTH]; 4];
        for ((targets, levels), cost) in self.room.targets.iter().zip(&self.room.best.levels).zip(costs.each)
        {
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
        self.set_steps(&steps, 0, &units.steps);
        self.set_offsets(&mean, &target, &units.offsets);
    }

    /// Rounds every row under the scale that is being tried, and keeps the result where it is the best.
    #[inline(never)]
    fn try_scale(&mut self, costs: Costs, is_first: bool) {
        let Self { isa, grid, codebook, .. } = *self;
        let room = &mut *self.room;
        isa.vectorize(
            #[inline(always)]
            || {
                match grid.levels {
                    Levels::Whole { low, high } if grid.size == Size::Range => {
                        room.round_each::<true>(
                            isa,
                            costs,
                            #[inline(always)]
                            |exact| whole(exact, low, high),
                        );
                    }
                    Levels::Whole { low, high } => room.round_each::<false>(
                        isa,
                        costs,
                        #[inline(always)]
                        |exact| whole(exact, low, high),
                    ),
                    Levels::Fp4 => room.round_each::<false>(isa, costs, nearest_e2m1),
                    Levels::Iq4 => room.round_each::<false>(isa, costs, nearest_iq4),
                    Levels::Lattice(_) => {
                        if let Some(codebook) = codebook {
                            room.round_runs(isa, costs, codebook);
                        }
                    }
                }
                room.keep_better(grid.group, is_first);
            },
        );
    }

    /// Sorts the scale that was tried into the ranking.
    #[inline(always)]
    fn rank(&mut self, is_first: bool) {
        let Room { tried, ranking, .. } = &mut *self.room;
        let (mut scale, mut losses) = (tried.scale, tried.losses);
        if is_first {
            *ranking = [(scale, [f32::INFINITY; WIDTH]); SHORTLIST];
        }
        for (ranked, least) in ranking {
            // Trials can come to the same scale, which is not worth two places.
            losses = lanes(|lane| if losses[lane] == least[lane] { f32::INFINITY } else { losses[lane] });
            let masks = where_below(&losses, least);
            let (old_scale, old_losses) = (*ranked, *least);
            ranked.blend(&scale, &masks);
            blend(least, &losses, &masks);
            scale.blend(&old_scale, &masks);
            blend(&mut losses, &old_losses, &masks);
        }
    }
}

impl Room {
    /// The target at `index`, moved to make up for the errors from `rounded` on.
    #[inline(always)]
    fn wanted(&self, isa: Isa, costs: Costs, index: usize, rounded: usize) -> Lanes {
        let Some(carry) = costs.carry else { return self.targets[index] };
        let shares = carry[index][rounded..costs.each.len()].iter().copied();
        add_scaled(isa, self.targets[index], self.errors[rounded..].iter().zip(shares))
    }

    /// Gives the weight at `index` its levels.
    #[inline(always)]
    fn settle<const HAS_OFFSETS: bool>(&mut self, index: usize, cost: f32, wanted: &Lanes, levels: &Lanes) {
        let Rounded { scale: Scale { steps, offsets }, losses, .. } = &mut self.tried;
        let values = lanes(|lane| levels[lane] * steps[lane] - if HAS_OFFSETS { offsets[lane] } else { 0.0 });
        *losses =
            lanes(|lane| losses[lane] + cost * (wanted[lane] - values[lane]) * (wanted[lane] - values[lane]));
        self.errors[index] = lanes(|lane| self.targets[index][lane] - values[lane]);
        self.tried.levels[index] = *levels;
    }

    #[inline(always)]
    fn round_each<const HAS_OFFSETS: bool>(&mut self, isa: Isa, costs: Costs, nearest: impl Fn(f32) -> f32) {
        let gains = lanes(|lane| reciprocal(self.tried.scale.steps[lane]));
        self.tried.losses = [0.0; WIDTH];
        for (index, &cost) in costs.each.iter().enumerate().rev() {
            let wanted = self.wanted(isa, costs, index, index + 1);
            let offsets = &self.tried.scale.offsets;
            let raised = if HAS_OFFSETS { lanes(|lane| wanted[lane] + offsets[lane]) } else { wanted };
            let levels = lanes(
                #[inline(always)]
                |lane| nearest(raised[lane] * gains[lane]),
            );
            self.settle::<HAS_OFFSETS>(index, cost, &wanted, &levels);
        }
    }

    /// The weights of a run take their levels together.
    #[inline(always)]
    fn round_runs(&mut self, isa: Isa, costs: Costs, codebook: &Codebook) {
        let gains = lanes(|lane| reciprocal(self.tried.scale.steps[lane]));
        self.tried.losses = [0.0; WIDTH];
        for run in runs(0..costs.each.len(), SIGN_RUN).rev() {
            for index in run.clone() {
                let wanted = self.wanted(isa, costs, index, run.end);
                self.tried.levels[index] = lanes(|lane| wanted[lane] * gains[lane]);
            }
            codebook.snap(isa, &mut self.tried.levels[run.clone()], &costs.each[run.clone()]);
            for index in run.rev() {
                let wanted = self.wanted(isa, costs, index, index + 1);
                let levels = self.tried.levels[index];
                self.settle::<false>(index, costs.each[index], &wanted, &levels);
            }
        }
    }

    #[inline(always)]
    fn keep_better(&mut self, group: usize, is_first: bool) {
        let Self { best, tried, .. } = self;
        let masks = if is_first { [u32::MAX; WIDTH] } else { where_below(&tried.losses, &best.losses) };
        blend(&mut best.losses, &tried.losses, &masks);
        best.scale.blend(&tried.scale, &masks);
        for (best, tried) in best.levels[..group].iter_mut().zip(&tried.levels) {
            blend(best, tried, &masks);
        }
    }
}

/// Sets the mask of each lane whose value is below its limit.
#[inline(always)]
pub fn where_below(values: &Lanes, limits: &Lanes) -> [u32; WIDTH] {
    let mut masks = [0; WIDTH];
    for lane in 0..WIDTH {
        masks[lane] = if values[lane] < limits[lane] { u32::MAX } else { 0 };
    }
    masks
}

/// Takes the new values where the mask is set.
#[inline(always)]
fn blend(old: &mut Lanes, new: &Lanes, masks: &[u32; WIDTH]) {
    *old =
        lanes(|lane| f32::from_bits(new[lane].to_bits() & masks[lane] | old[lane].to_bits() & !masks[lane]));
}
