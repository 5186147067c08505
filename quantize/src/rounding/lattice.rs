//! Finds the nearest point of an IQ2 or IQ3 codebook, exactly, for many rows at once.
//!
//! A point's loss is the sum of the losses of its two halves. There are at most 81 halves, so they are
//! tabulated, and each point then costs one comparison.

#![expect(clippy::needless_range_loop, reason = "lanes are indexed in step across several arrays")]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use denforge_formats::Encoding;
use denforge_kernels::Isa;
use denforge_kernels::rounding::{Grid, Lattice, Levels, SIGN_RUN};

use super::numbers::{Lanes, WIDTH, lanes};

const MAX_HALVES: usize = 81;
/// A half's number replaces so many of the last bits of a loss. Losses are positive, so their bits sort.
const HALF_BITS: u32 = 7;
const HALF_MASK: u32 = (1 << HALF_BITS) - 1;
/// So many rows keep their minima in registers, and their tables in the level 1 cache.
const ROWS: usize = 32;

type Losses = [[f32; ROWS]; MAX_HALVES];

pub struct Codebook {
    lattice: Lattice,
    /// The values that a coordinate can have, in rising order.
    levels: Vec<f32>,
    digits: Digits,
    /// Each second half that occurs, with the first halves that it is found with.
    pairs: Vec<(u8, Vec<u8>)>,
    /// Each half's coordinates.
    halves: Vec<[f32; SIGN_RUN / 2]>,
    /// Each point's index, by its second half and its first.
    indices: Vec<[u16; MAX_HALVES]>,
}

static CODEBOOKS: LazyLock<Vec<Codebook>> = LazyLock::new(|| {
    let lattice = |grid: Grid| if let Levels::Lattice(lattice) = grid.levels { Some(lattice) } else { None };
    Encoding::SUPPORTED.into_iter().filter_map(Grid::of).filter_map(lattice).map(Codebook::new).collect()
});

/// Halves are numbered with their first coordinate running fastest.
struct Digits {
    base: usize,
    /// By a coordinate's byte.
    of_byte: [u8; 256],
}

impl Digits {
    /// `coordinates` are those that occur, in rising order.
    fn new(coordinates: &[i8]) -> Self {
        let digit =
            |byte: usize| coordinates.partition_point(|&lower| lower < (byte as i8).saturating_abs()) as u8;
        Self { base: coordinates.len(), of_byte: std::array::from_fn(digit) }
    }

    fn number_of(&self, half: &[i8]) -> usize {
        let digit = |coordinate: i8| usize::from(self.of_byte[usize::from(coordinate as u8)]);
        half.iter().rev().fold(0, |number, &coordinate| number * self.base + digit(coordinate))
    }
}

impl Codebook {
    pub fn of(grid: &Grid) -> Option<&'static Self> {
        let Levels::Lattice(lattice) = grid.levels else { return None };
        let key = |lattice: Lattice| (lattice.width, lattice.points.len());
        CODEBOOKS.iter().find(|codebook| key(codebook.lattice) == key(lattice))
    }

    fn new(lattice: Lattice) -> Self {
        let coordinates = Vec::from_iter(BTreeSet::from_iter(lattice.points.iter().copied()));
        let digits = Digits::new(&coordinates);
        let levels: Vec<_> = coordinates.iter().map(|&value| lattice.gain * f32::from(value)).collect();
        let mut pairs: BTreeMap<u8, Vec<u8>> = BTreeMap::new();
        let mut indices = vec![[0; MAX_HALVES]; MAX_HALVES];
        for (point, index) in lattice.points.chunks(lattice.width).zip(0..) {
            let (first, second) = point.split_at(lattice.width / 2);
            let [first, second] = [first, second].map(|half| digits.number_of(half));
            pairs.entry(second as u8).or_default().push(first as u8);
            indices[second][first] = index;
        }
        let half = |number: usize| {
            std::array::from_fn(|axis| levels[number / levels.len().pow(axis as u32) % levels.len()])
        };
        let halves = (0..MAX_HALVES).map(half).collect();
        Self { lattice, levels, digits, pairs: pairs.into_iter().collect(), halves, indices }
    }

    /// The index of the point with these coordinates, whatever their signs.
    pub fn index_of(&self, point: &[i8]) -> u16 {
        let (first, second) = point.split_at(point.len() / 2);
        self.indices[self.digits.number_of(second)][self.digits.number_of(first)]
    }

    /// Replaces a run of values with their levels.
    pub fn snap(&self, isa: Isa, run: &mut [Lanes], costs: &[f32]) {
        isa.vectorize(
            #[inline(always)]
            || {
                let signs = self.signs(run, costs);
                for (values, signs) in run.iter_mut().zip(&signs) {
                    *values = lanes(|lane| values[lane] * signs[lane]);
                }
                let width = self.lattice.width;
                let mut tables = [[[0.0; ROWS]; MAX_HALVES]; 2];
                for (point, costs) in run.chunks_exact_mut(width).zip(costs.chunks_exact(width)) {
                    for first_row in (0..WIDTH).step_by(ROWS) {
                        self.snap_sizes(point, costs, first_row, &mut tables);
                    }
                }
                for (values, signs) in run.iter_mut().zip(&signs) {
                    *values = lanes(|lane| values[lane] * signs[lane]);
                }
            },
        );
    }

    /// Where the negative ones must be even in number, the weight that costs least takes the wrong sign.
    #[inline(always)]
    fn signs(&self, run: &[Lanes], costs: &[f32]) -> [Lanes; SIGN_RUN] {
        let mut signs = [[0.0; WIDTH]; SIGN_RUN];
        let mut product = [1.0; WIDTH];
        let mut least = [f32::INFINITY; WIDTH];
        let mut cheapest = [0.0; WIDTH];
        for axis in 0..SIGN_RUN {
            let prices = lanes(|lane| costs[axis] * run[axis][lane].abs());
            signs[axis] = lanes(|lane| if run[axis][lane] < 0.0 { -1.0 } else { 1.0 });
            product = lanes(|lane| product[lane] * signs[axis][lane]);
            cheapest = lanes(|lane| if prices[lane] < least[lane] { axis as f32 } else { cheapest[lane] });
            least = lanes(|lane| if prices[lane] < least[lane] { prices[lane] } else { least[lane] });
        }
        for axis in (0..SIGN_RUN).filter(|_| self.lattice.has_even_signs) {
            let flips = lanes(|lane| if cheapest[lane] == axis as f32 { product[lane] } else { 1.0 });
            signs[axis] = lanes(|lane| signs[axis][lane] * flips[lane]);
        }
        signs
    }

    /// The loss of every half. Each coordinate multiplies the entries so far by the number of levels.
    #[inline(always)]
    fn tabulate(&self, half: &[Lanes], costs: &[f32], first_row: usize, table: &mut Losses) {
        table[0] = [0.0; ROWS];
        let mut entries = 1;
        for (sizes, cost) in half.iter().zip(costs) {
            let sizes = &sizes[first_row..first_row + ROWS];
            for (digit, level) in self.levels.iter().enumerate().rev() {
                let mut own = [0.0; ROWS];
                for row in 0..ROWS {
                    own[row] = cost * (sizes[row] - level) * (sizes[row] - level);
                }
                for entry in 0..entries {
                    let mut sums = table[entry];
                    for row in 0..ROWS {
                        sums[row] += own[row];
                    }
                    table[digit * entries + entry] = sums;
                }
            }
            entries *= self.levels.len();
        }
    }

    #[inline(always)]
    fn snap_sizes(&self, point: &mut [Lanes], costs: &[f32], first_row: usize, tables: &mut [Losses; 2]) {
        let half = point.len() / 2;
        let [firsts, seconds] = tables;
        self.tabulate(&point[..half], &costs[..half], first_row, firsts);
        self.tabulate(&point[half..], &costs[half..], first_row, seconds);
        let firsts: &mut [[u32; ROWS]; MAX_HALVES] = bytemuck::cast_mut(firsts);
        for (losses, number) in firsts.iter_mut().zip(0..self.levels.len().pow(half as u32) as u32) {
            // Or else the compiler vectorises across the halves, with gathers, which doubles the search's time.
            let number = std::hint::black_box(number);
            for row in 0..ROWS {
                losses[row] = losses[row] & !HALF_MASK | number;
            }
        }
        let mut best = [u32::MAX; ROWS];
        for (second, partners) in &self.pairs {
            let mut least = [u32::MAX; ROWS];
            for &first in partners {
                let losses = &firsts[usize::from(first)];
                for row in 0..ROWS {
                    least[row] = least[row].min(losses[row]);
                }
            }
            let losses = &seconds[usize::from(*second)];
            for row in 0..ROWS {
                let loss =
                    (f32::from_bits(least[row]) + losses[row]).to_bits() & !((1 << (2 * HALF_BITS)) - 1);
                best[row] = best[row].min(loss | u32::from(*second) << HALF_BITS | least[row] & HALF_MASK);
            }
        }
        for (row, best) in (first_row..).zip(best) {
            let first = &self.halves[(best & HALF_MASK) as usize];
            let second = &self.halves[(best >> HALF_BITS & HALF_MASK) as usize];
            for axis in 0..half {
                point[axis][row] = first[axis];
                point[half + axis][row] = second[axis];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_point_is_nearer_than_the_one_that_is_found() {
        let mut random = fastrand::Rng::with_seed(1);
        for codebook in CODEBOOKS.iter() {
            let Lattice { points, width, gain, has_even_signs } = codebook.lattice;
            let top = codebook.levels[codebook.levels.len() - 1];
            let costs = [0.0; SIGN_RUN].map(|_| 0.1 + random.f32());
            let run =
                [[0.0; WIDTH]; SIGN_RUN].map(|row| row.map(|_| top * (random.f32() + random.f32() - 1.0)));
            let mut found = run;
            codebook.snap(Isa::best(), &mut found, &costs);
            let firsts = (0..SIGN_RUN).step_by(width);
            for (lane, first) in (0..WIDTH).flat_map(|lane| firsts.clone().map(move |at| (lane, at))) {
                let levels = found.map(|levels| levels[lane]);
                let loss = |point: &[i8]| -> f32 {
                    let miss = |at: usize| {
                        (gain * f32::from(point[at - first])).copysign(levels[at]) - run[at][lane]
                    };
                    (first..first + width).map(|at| costs[at] * miss(at).powi(2)).sum()
                };
                let codes = levels.map(|level| (level / gain) as i8);
                let own =
                    &points[width * usize::from(codebook.index_of(&codes[first..first + width]))..][..width];
                assert!(own.iter().zip(&levels[first..]).all(|(&a, b)| gain * f32::from(a) == b.abs()));
                assert!(points.chunks(width).all(|point| loss(own) < 1.005 * loss(point)));
                let negative = levels.iter().filter(|&&level| level < 0.0).count();
                assert!(!has_even_signs || negative % 2 == 0);
            }
        }
    }
}
