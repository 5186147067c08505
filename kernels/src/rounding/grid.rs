//! What the search for a group's scale needs to know of each type.
//!
//! A weight is `step * level - offset`. Each group has a step and an offset. Where the type stores them
//! as small multiples of two *units* for each block, the units are fixed first, from the source's
//! weights, so that groups can be rounded in any order.

use denforge_formats::{Encoding, codebooks};

/// The weights of a lattice type whose signs are stored together.
pub const SIGN_RUN: usize = 8;
/// A lattice group's size is its root mean square, or this share of its largest weight if that is more.
pub const PEAK_SHARE: f32 = 1.0 / 3.0;
/// Refits included.
pub const MAX_TRIALS: usize = 16;
/// How many of the scales that did best at first are tried in descent, before one refit if the type has any.
/// Descent moves a group's targets so little that another scale seldom wins.
pub const SHORTLIST: usize = 4;

/// A codebook of magnitudes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lattice {
    /// One after another.
    pub points: &'static [i8],
    /// The coordinates of a point: 4 or 8.
    pub width: usize,
    /// A level is a coordinate times this.
    pub gain: f32,
    /// Whether each run must have an even number of negative weights.
    pub has_even_signs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Levels {
    /// The whole numbers of a range.
    Whole {
        low: f32,
        high: f32,
    },
    Fp4,
    Iq4,
    Lattice(Lattice),
}

/// The steps that can be stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Steps {
    /// The unit times `low`, `low + 1` and so on. Offsets, if there are any, are whole and up to `high` too.
    Multiples {
        low: f32,
        high: f32,
    },
    F16,
    E4M3,
    E8M0,
}

/// What a group's trial steps are in proportion to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// The weight that is furthest from zero, with its sign.
    Extreme,
    Magnitude,
    /// From the least weight to the greatest, with zero between them. Only these types have offsets.
    Range,
    /// See [`PEAK_SHARE`].
    Spread,
}

/// One candidate for a group's scale.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Trial {
    /// The group's size over the step.
    pub reach: f32,
    /// How many stored steps to go up from the nearest.
    pub away: i32,
    /// The level that the middle of the range is sent to, in a type with offsets.
    pub centre: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    /// The weights that share a step, and those that share units or are packed together.
    pub group: usize,
    pub block: usize,
    pub levels: Levels,
    pub steps: Steps,
    pub size: Size,
    /// A block's largest size over its unit for steps, and its least weight over that for offsets.
    pub units: [f32; 2],
    pub trials: Vec<Trial>,
    /// How often the best scale is refitted by least squares and tried again.
    pub refits: usize,
}

fn reaching(reaches: impl IntoIterator<Item = f32>) -> Vec<Trial> {
    reaches.into_iter().map(|reach| Trial { reach, away: 0, centre: 0.0 }).collect()
}

fn around(reach: f32, aways: impl IntoIterator<Item = i32>) -> Vec<Trial> {
    aways.into_iter().map(|away| Trial { reach, away, centre: 0.0 }).collect()
}

impl Grid {
    /// `None` for the types that need no search, and for those that denforge does not write.
    pub fn of(encoding: Encoding) -> Option<Self> {
        let fine = |half: f32| (0..10).map(move |index| 0.28 * index as f32 - half - 0.7);
        let lattice = |points, width, gain, has_even_signs| Lattice { points, width, gain, has_even_signs };
        Some(match encoding.canonical() {
            // Codes above the plain one send the largest weight towards 4 or 3, where the grid is finer.
            Encoding::NVFP4 => Self::fp4(16, 64, Steps::E4M3, around(6.0, -2..8)),
            Encoding::Mxfp4 => Self::fp4(32, 32, Steps::E8M0, around(6.0, -1..2)),
            Encoding::Q6_K => Self::signed(32.0, fine(32.0)).in_blocks(16, 128.0, 30.0),
            Encoding::Q5_0 => Self::signed(16.0, fine(16.0)),
            Encoding::Q4_0 => {
                Self::signed(8.0, [-9.2, -8.8, -8.4, -8.0, -7.6, -7.2, -6.8, 7.8, 7.4, 7.0, 6.6])
            }
            Encoding::Q3_K => Self::signed(4.0, [-4.9, -4.55, -4.2, -3.9, -3.6, -3.3, 3.9, 3.5, 3.15, 2.85])
                .in_blocks(16, 32.0, 3.4),
            Encoding::Q5_K => Self::with_offsets(32, 31.0, 63.0, [62.0 * 31.0, 62.0]),
            Encoding::Q4_K => Self::with_offsets(32, 15.0, 63.0, [62.0 * 15.0, 62.0]),
            Encoding::Q2_K => Self::with_offsets(16, 3.0, 15.0, [15.0 * 3.2, 16.5]),
            Encoding::IQ4_NL => Self::iq4(),
            Encoding::IQ4_XS => Self::iq4().in_blocks(32, 32.0, 113.0),
            Encoding::IQ3_S => {
                Self::lattice(32, 13.0, lattice(codebooks::IQ3_S.as_flattened(), 4, 2.0, false))
            }
            Encoding::IQ3_XXS => {
                Self::lattice(32, 12.5, lattice(codebooks::IQ3_XXS.as_flattened(), 4, 0.5, true))
            }
            Encoding::IQ2_S => {
                Self::lattice(16, 5.6, lattice(codebooks::IQ2_S.as_flattened(), 8, 0.25, false))
            }
            Encoding::IQ2_XS => {
                Self::lattice(16, 5.6, lattice(codebooks::IQ2_XS.as_flattened(), 8, 0.25, true))
            }
            Encoding::IQ2_XXS => {
                Self::lattice(32, 5.4, lattice(codebooks::IQ2_XXS.as_flattened(), 8, 0.25, true))
            }
            _ => return None,
        })
    }

    /// Every level is this times a number that fits a signed byte.
    pub fn level_unit(&self) -> f32 {
        match self.levels {
            Levels::Whole { .. } | Levels::Iq4 => 1.0,
            Levels::Fp4 => 0.5,
            Levels::Lattice(lattice) => lattice.gain,
        }
    }

    /// Descent keeps a group's new rounding if its loss is below this share of the old one's. A rounding that
    /// is found again differs in the last bits. An F16 step can always gain a trifle, by changing every weight.
    pub fn share_to_beat(&self) -> f32 {
        if self.steps == Steps::F16 { 0.99 } else { 0.9999 }
    }

    pub fn has_units(&self) -> bool {
        matches!(self.steps, Steps::Multiples { .. })
    }

    /// The weights that are rounded together, and so must stay next to each other.
    pub fn run(&self) -> usize {
        if let Levels::Lattice(_) = self.levels { SIGN_RUN } else { 1 }
    }

    /// The trials take every step in reach, so nothing is refitted.
    fn fp4(group: usize, block: usize, steps: Steps, trials: Vec<Trial>) -> Self {
        Self {
            group,
            block,
            levels: Levels::Fp4,
            steps,
            size: Size::Magnitude,
            units: [0.0; 2],
            trials,
            refits: 0,
        }
    }

    /// The levels reach further on one side, and the step's sign chooses the extreme weight's side.
    fn with_sides(levels: Levels, reaches: impl IntoIterator<Item = f32>) -> Self {
        let trials = reaching(reaches);
        Self {
            group: 32,
            block: 32,
            levels,
            steps: Steps::F16,
            size: Size::Extreme,
            units: [0.0; 2],
            trials,
            refits: 1,
        }
    }

    fn signed(half: f32, reaches: impl IntoIterator<Item = f32>) -> Self {
        Self::with_sides(Levels::Whole { low: -half, high: half - 1.0 }, reaches)
    }

    fn iq4() -> Self {
        Self::with_sides(
            Levels::Iq4,
            [-141., -134., -127., -121., -115., -109., -103., 125., 119., 113., 107., 101.],
        )
    }

    /// The same levels under signed multiples. The largest multiple gives the block's extreme this `reach`.
    fn in_blocks(self, group: usize, half: f32, reach: f32) -> Self {
        let steps = Steps::Multiples { low: -half, high: half - 1.0 };
        Self { group, block: 256, steps, units: [reach * (half - 1.0), 0.0], ..self }
    }

    /// Four widths around the range's own, each centred on it and shifted a quarter step either way.
    fn with_offsets(group: usize, top: f32, high: f32, units: [f32; 2]) -> Self {
        let trial = |index: usize| Trial {
            reach: top + 0.5 * (index / 3) as f32 - 0.4,
            away: 0,
            centre: top / 2.0 + 0.25 * (index % 3) as f32 - 0.25,
        };
        Self {
            group,
            block: 256,
            levels: Levels::Whole { low: 0.0, high: top },
            steps: Steps::Multiples { low: 1.0, high },
            size: Size::Range,
            units,
            trials: (0..12).map(trial).collect(),
            refits: 2,
        }
    }

    /// `reach` suits normal weights. The units leave room above the largest group, which feedback widens.
    fn lattice(group: usize, reach: f32, lattice: Lattice) -> Self {
        Self {
            group,
            block: 256,
            levels: Levels::Lattice(lattice),
            steps: Steps::Multiples { low: 0.5, high: 15.5 },
            size: Size::Spread,
            units: [14.0 * reach, 0.0],
            trials: around(reach, -2..3),
            refits: 0,
        }
    }
}
