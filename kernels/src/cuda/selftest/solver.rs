//! Compares the card's rounding with the host's. One flipped weight changes the rest of its row, so what
//! must agree is the corrected weights and the loss.

use denforge_formats::{Result, invalid};

use super::relative_error;
use crate::rounding::{Coupling, Factors, Grid, Lanes, Panel, RoundedPanel, RowSolver, Square, WIDTH};

/// Leaving out descent alone would exceed it.
pub const LIMIT: f64 = 0.02;

fn random_factor(size: usize, random: &mut fastrand::Rng) -> Square {
    let entry = |at: usize| match (at % size).cmp(&(at / size)) {
        std::cmp::Ordering::Less => 0.0,
        std::cmp::Ordering::Equal => 1.0 + random.f32(),
        std::cmp::Ordering::Greater => 0.3 * (random.f32() - 0.5),
    };
    Square { size, values: (0..size * size).map(entry).collect() }
}

fn random_factors(size: usize, group: usize, random: &mut fastrand::Rng) -> Option<Factors> {
    let factor = random_factor(size, random);
    let entry =
        |at: usize| factor.values.chunks(size).map(|column| column[at % size] * column[at / size]).sum();
    let gram = Square { size, values: (0..size * size).map(entry).collect() };
    Some(Factors {
        descent: Some(Coupling::of_gram(gram, group)?),
        first_pass: Coupling::of_factor(factor, group)?,
        descent_passes: 2,
        regression: Some(random_factor(size, random)),
    })
}

fn random_panel<'a>(factors: &'a Factors, grid: &Grid, seed: u64) -> Panel<'a> {
    let mut random = fastrand::Rng::with_seed(seed);
    let columns = factors.first_pass.matrix.size;
    let mut values = |size: f32| -> Vec<Lanes> {
        (0..columns).map(|_| [0.0; WIDTH].map(|_| size * (random.f32() + random.f32() - 1.0))).collect()
    };
    let units = grid.units.map(|reach| [if reach > 0.0 { 1.5 / reach } else { 0.0 }; WIDTH]);
    // The limit binds in some rows only.
    Panel {
        factors,
        weights: values(1.0),
        drift: values(0.2),
        max_move: 0.35,
        units: vec![units; columns / grid.group],
    }
}

/// Column after column.
fn values(rounded: &RoundedPanel, group: usize) -> Vec<f32> {
    let value = |at: usize| {
        let [steps, offsets] = &rounded.scales[at / WIDTH / group];
        rounded.levels[at / WIDTH][at % WIDTH] * steps[at % WIDTH] - offsets[at % WIDTH]
    };
    (0..rounded.levels.len() * WIDTH).map(value).collect()
}

fn corrected(rounded: &RoundedPanel, group: usize) -> Vec<f32> {
    values(rounded, group)
        .iter()
        .zip(rounded.errors.as_flattened())
        .map(|(value, error)| value + error)
        .collect()
}

fn loss(rounded: &RoundedPanel, factor: &Square) -> f64 {
    let felt = |column: &[f32], lane: usize| -> f32 {
        column.iter().zip(&rounded.errors).map(|(entry, errors)| entry * errors[lane]).sum()
    };
    let columns = factor.values.chunks(factor.size);
    columns.flat_map(|column| (0..WIDTH).map(move |lane| f64::from(felt(column, lane)).powi(2))).sum()
}

pub fn disagreement(card: &dyn RowSolver, host: &dyn RowSolver, grid: &Grid) -> Result<f64> {
    let mut random = fastrand::Rng::with_seed(1);
    // The last span is short where the type allows.
    let columns = 160_usize.next_multiple_of(grid.block);
    let factors =
        (0..2).map(|_| random_factors(columns, grid.group, &mut random)).collect::<Option<Vec<_>>>();
    let factors = factors.ok_or_else(|| invalid!("the test's matrix has no factor"))?;
    let panels =
        || factors.iter().zip(2..).map(|(factors, seed)| random_panel(factors, grid, seed)).collect();
    let found = card.solve(grid, panels())?;
    let expected = host.solve(grid, panels())?;
    let [found_loss, expected_loss] = [&found, &expected].map(|panels| {
        panels
            .iter()
            .zip(&factors)
            .map(|(panel, factors)| loss(panel, &factors.first_pass.matrix))
            .sum::<f64>()
    });
    let [found, expected] = [&found, &expected]
        .map(|panels| panels.iter().flat_map(|panel| corrected(panel, grid.group)).collect::<Vec<_>>());
    Ok(relative_error(&found, &expected).max((found_loss / expected_loss - 1.0).abs()))
}
