//! Compares the card's rounding with the host's. One flipped weight changes the rest of its row, so what
//! must agree is the factors' diagonals and the loss, which is taken from moves that are known beforehand.

use denforge_formats::{Result, Tensor, invalid};

use super::relative_error;
use crate::rounding::{
    Correction, Damped, Factored, Grid, Problem, Purpose, RoundedRows, RowCoupling, RowSolver, Schedule,
};
use crate::{Backend, Cuda};

/// Leaving out descent alone would exceed it.
pub const LIMIT: f64 = 0.02;

/// No tile or team divides the rows, and no step the blocks.
const ROWS: usize = 45;
const BLOCK: usize = 15;
const STRIDE: usize = 8;
const FIRSTS: usize = 3;
const PASSES: usize = 2;
/// It binds in some rows only.
const MAX_MOVE: f32 = 0.3;
const RIDGE: f32 = 2.0;
const GAIN: f32 = 0.5;

/// One matrix and its sums. The last of three has its errors fed across rows.
struct Case {
    size: usize,
    order: Vec<usize>,
    gram: Vec<f32>,
    addend: Vec<f32>,
    outer: Vec<f32>,
    weights: Tensor,
    /// The moves that the regression is to find, row by row.
    moves: Vec<f32>,
    coupling: Option<RowCoupling>,
}

fn noise(random: &mut fastrand::Rng, count: usize, size: f32) -> Vec<f32> {
    (0..count).map(|_| size * (random.f32() + random.f32() - 1.0)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn random_gram(random: &mut fastrand::Rng, size: usize, rank: usize, strength: f32) -> Vec<f32> {
    let inputs = noise(random, size * rank, strength);
    inputs.chunks(rank).flat_map(|a| inputs.chunks(rank).map(|b| dot(a, b) as f32)).collect()
}

fn random_coupling(random: &mut fastrand::Rng) -> RowCoupling {
    let mut rows = Vec::from_iter(0..ROWS);
    rows.chunks_mut(BLOCK).for_each(|block| random.shuffle(block));
    RowCoupling { block: BLOCK, stride: STRIDE, rows, carries: noise(random, ROWS * BLOCK, 0.4) }
}

impl Case {
    fn new(random: &mut fastrand::Rng, grid: &Grid, is_coupled: bool) -> Result<Self> {
        // The last span is short where the type allows.
        let size = 160_usize.next_multiple_of(grid.block);
        let mut groups = Vec::from_iter((0..size).step_by(grid.group));
        random.shuffle(&mut groups);
        let mut moves = noise(random, ROWS * size, 0.25);
        moves.chunks_mut(size).step_by(2).flatten().for_each(|value| *value *= 2.0);
        Ok(Self {
            size,
            order: groups.into_iter().flat_map(|first| (first..first + grid.group).rev()).collect(),
            gram: random_gram(random, size, size, 0.2),
            addend: random_gram(random, size, 8, 0.3),
            outer: noise(random, size * FIRSTS, 0.5),
            weights: Tensor::from_f32(vec![ROWS, size], &noise(random, ROWS * size, 2.0))?,
            moves,
            coupling: is_coupled.then(|| random_coupling(random)),
        })
    }

    fn diagonal(&self, ridge: f32) -> Vec<f32> {
        self.order
            .iter()
            .map(|column| {
                ridge + GAIN * (self.gram[column * (self.size + 1)] + self.addend[column * (self.size + 1)])
            })
            .collect()
    }

    fn damped<'a, Sums: ?Sized>(&'a self, gram: &'a Sums, ridge: f32, purpose: Purpose) -> Damped<'a, Sums> {
        let diagonal = self.diagonal(ridge);
        Damped {
            gram,
            addend: Some(&self.addend),
            order: &self.order,
            gain: GAIN,
            diagonal,
            outer: self.outer.clone(),
            purpose,
        }
    }

    /// The damped matrix, in the source's order.
    fn matrix(&self, ridge: f32) -> Vec<f32> {
        let mut matrix: Vec<_> = self.gram.iter().zip(&self.addend).map(|(a, b)| GAIN * (a + b)).collect();
        let firsts = || self.order.iter().zip(self.outer.chunks(FIRSTS));
        for (row, own) in firsts() {
            matrix[row * (self.size + 1)] += ridge;
            firsts().for_each(|(column, other)| matrix[row * self.size + column] += dot(own, other) as f32);
        }
        matrix
    }

    fn drift(&self) -> Vec<f32> {
        let matrix = self.matrix(RIDGE);
        matrix
            .chunks(self.size)
            .flat_map(|input| {
                self.moves.chunks(self.size).map(|moves| (dot(input, moves) / f64::from(GAIN)) as f32)
            })
            .collect()
    }

    /// Of the rounded rows against those that the solver should have aimed at.
    fn loss(&self, grid: &Grid, rounded: &[RoundedRows]) -> f64 {
        let value = |rows: &RoundedRows, at: usize| {
            let level = grid.level_unit() * f32::from(rows.codes[at]);
            level * rows.steps[at / grid.group] - rows.offsets.get(at / grid.group).unwrap_or(&0.0)
        };
        let mut values = rounded.iter().flat_map(|rows| (0..rows.codes.len()).map(move |at| value(rows, at)));
        let mut errors: Vec<Vec<f32>> = Vec::new();
        for (weights, moves) in self.weights.to_f32().chunks(self.size).zip(self.moves.chunks(self.size)) {
            let share =
                (MAX_MOVE / moves.iter().fold(0.0_f32, |largest, own| largest.max(own.abs()))).min(1.0);
            let corrected = weights.iter().zip(moves).map(|(weight, own)| GAIN * weight + share * own);
            errors.push(corrected.map(|corrected| corrected - values.next().unwrap_or(f32::NAN)).collect());
        }
        let mut shifted = errors.clone();
        if let Some(RowCoupling { rows, carries, .. }) = &self.coupling {
            for (index, &row) in rows.iter().enumerate() {
                for place in (index % BLOCK + 1).next_multiple_of(STRIDE)..BLOCK {
                    let done = &errors[rows[index / BLOCK * BLOCK + place]];
                    shifted[row]
                        .iter_mut()
                        .zip(done)
                        .for_each(|(own, done)| *own += carries[index * BLOCK + place] * done);
                }
            }
        }
        let matrix = self.matrix(0.1);
        let of_row = |errors: &Vec<f32>| -> f64 {
            matrix
                .chunks(self.size)
                .zip(errors)
                .map(|(entries, &own)| f64::from(own) * dot(entries, errors))
                .sum()
        };
        shifted.iter().map(of_row).sum()
    }
}

/// A case's sums where a solver reads them.
struct Sums<'a, T: ?Sized> {
    gram: &'a T,
    drift: &'a T,
}

struct Outcome {
    /// The Gram matrices' diagonals, and then the sums of squares of the factors'.
    numbers: Vec<f32>,
    /// Without feedback across rows, and with it.
    losses: [f64; 2],
}

fn solve<S: RowSolver>(
    solver: &S,
    grid: &Grid,
    cases: &[Case],
    sums: &[Sums<S::Sums>],
    round: impl Fn(&[Problem<S::Sums, S::Factor>]) -> Result<Vec<Vec<RoundedRows>>>,
) -> Result<Outcome> {
    let mut numbers = solver.diagonals(&Vec::from_iter(sums.iter().map(|sums| sums.gram)))?.concat();
    let rounding = Purpose::Rounding { group: grid.group, descends: true };
    let mut damped = Vec::new();
    for (case, sums) in cases.iter().zip(sums) {
        damped.extend([
            case.damped(sums.gram, 0.1, rounding),
            case.damped(sums.gram, RIDGE, Purpose::Regression),
        ]);
    }
    damped.push(cases[0].damped(sums[0].gram, -0.5, Purpose::Regression));
    let mut factors = solver.factor(&damped)?;
    let is_refused = factors.pop().flatten().is_none();
    let factors: Option<Vec<Factored<_>>> = factors.into_iter().collect();
    let factors =
        factors.filter(|_| is_refused).ok_or_else(|| invalid!("the wrong matrices have factors"))?;
    numbers.extend(factors.iter().map(|factor| factor.squares / cases[0].size as f32));

    let problems = cases.iter().zip(sums).zip(factors.chunks(2)).map(|((case, sums), factors)| Problem {
        weights: &case.weights,
        gain: GAIN,
        grid,
        order: &case.order,
        factor: &factors[0].factor,
        correction: Some(Correction {
            drift: sums.drift,
            gain: GAIN,
            factor: &factors[1].factor,
            max_move: MAX_MOVE,
        }),
        coupling: case.coupling.as_ref(),
    });
    let mut losses = [0.0; 2];
    for (case, rounded) in cases.iter().zip(round(&Vec::from_iter(problems))?) {
        losses[usize::from(case.coupling.is_some())] += case.loss(grid, &rounded);
    }
    Ok(Outcome { numbers, losses })
}

pub fn disagreement(card: &Cuda, host: &impl RowSolver<Sums = [f32]>, grid: &Grid) -> Result<f64> {
    let mut random = fastrand::Rng::with_seed(1);
    let cases = [false, false, true].map(|is_coupled| Case::new(&mut random, grid, is_coupled));
    let cases = cases.into_iter().collect::<Result<Vec<_>>>()?;
    let size = cases[0].size;
    // Nothing may be read below the diagonal.
    let upper = |case: &Case| {
        Vec::from_iter(
            case.gram
                .iter()
                .enumerate()
                .map(|(at, &entry)| if at % size < at / size { f32::NAN } else { entry }),
        )
    };
    let values: Vec<_> = cases.iter().map(|case| [upper(case), case.drift()]).collect();
    let on_host: Vec<_> =
        values.iter().map(|[gram, drift]| Sums { gram: &gram[..], drift: &drift[..] }).collect();
    let schedule = Schedule { passes: PASSES, threads: 1 };
    let expected = solve(host, grid, &cases, &on_host, |problems| host.round(problems, schedule))?;

    let upload = |[gram, drift]: &[Vec<f32>; 2]| Ok([card.upload(gram, size)?, card.upload(drift, ROWS)?]);
    let buffers = values.iter().map(upload).collect::<Result<Vec<_>>>()?;
    let on_card: Vec<_> = buffers.iter().map(|[gram, drift]| Sums { gram, drift }).collect();
    // Two matrices share a batch, and the third is cut in two.
    let found = solve(card, grid, &cases, &on_card, |problems| {
        let mut rounded = card.round(&problems[..2], schedule)?;
        rounded.extend(card.round_in_batches(&problems[2..], PASSES, 2 * BLOCK * size)?);
        Ok(rounded)
    })?;
    let ratios = [0, 1].map(|kind| (found.losses[kind] / expected.losses[kind]) as f32);
    Ok(relative_error(&found.numbers, &expected.numbers).max(relative_error(&ratios, &[1.0; 2])))
}
