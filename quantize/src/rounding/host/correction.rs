//! Regresses the error from upstream on the inputs, and moves the weights by the result.

use denforge_kernels::rounding::{Correction, SPAN, runs};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{MatRef, Par};

use super::Problem;
use super::panel::Panel;
use super::products::{Products, Pull, matrix_mut};
use crate::rounding::numbers::{Lanes, WIDTH, lanes};

/// One panel's drift, which turns into its moves.
struct Moves {
    rows: usize,
    columns: Vec<Lanes>,
}

pub fn correct(problem: &Problem, panels: &mut [Panel]) {
    let Some(Correction { drift, gain, factor, max_move }) = problem.correction else { return };
    let outputs = problem.weights.rows();
    let read = |Panel { rows, .. }: &Panel| {
        let is_run = rows.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let mut columns = vec![[0.0; WIDTH]; problem.order.len()];
        for (values, &column) in columns.iter_mut().zip(problem.order) {
            let drift = &drift[column * outputs..][..outputs];
            if is_run {
                values
                    .iter_mut()
                    .zip(&drift[rows[0]..][..rows.len()])
                    .for_each(|(value, own)| *value = gain * own);
            } else {
                values.iter_mut().zip(rows).for_each(|(value, &row)| *value = gain * drift[row]);
            }
        }
        Moves { rows: rows.len(), columns }
    };
    let mut moves: Vec<_> = panels.iter().map(read).collect();
    solve(factor.lower.view(), &mut moves);
    for (panel, moves) in panels.iter_mut().zip(moves) {
        apply(&mut panel.values, &moves.columns, max_move);
    }
}

/// Divides by `L Lᵀ`: by `Lᵀ` from the first span on, and then by `L` from the last.
fn solve(lower: MatRef<f32>, panels: &mut [Moves]) {
    let mut products = Products::default();
    for span in runs(0..lower.nrows(), SPAN) {
        let pulls = panels.iter_mut().map(|Moves { rows, columns }| {
            let (known, sums) = columns[..span.end].split_at_mut(span.start);
            Pull { rows: *rows, known, sums }
        });
        let mut pulls: Vec<_> = pulls.collect();
        products.add(&mut pulls, lower.get(span.clone(), ..span.start).transpose(), -1.0);
        let own = lower.get(span.clone(), span);
        for Pull { rows, sums, .. } in pulls {
            solve_lower_triangular_in_place(own, matrix_mut(sums, rows).transpose_mut(), Par::Seq);
        }
    }
    for span in runs(0..lower.nrows(), SPAN).rev() {
        let pulls = panels.iter_mut().map(|Moves { rows, columns }| {
            let (sums, known) = columns[span.start..].split_at_mut(span.len());
            Pull { rows: *rows, known, sums }
        });
        let mut pulls: Vec<_> = pulls.collect();
        products.add(&mut pulls, lower.get(span.end.., span.clone()), -1.0);
        let own = lower.get(span.clone(), span).transpose();
        for Pull { rows, sums, .. } in pulls {
            solve_upper_triangular_in_place(own, matrix_mut(sums, rows).transpose_mut(), Par::Seq);
        }
    }
}

fn apply(weights: &mut [Lanes], moves: &[Lanes], limit: f32) {
    // As integers, magnitudes keep their order and NaN comes out on top.
    let mut largest = [0_i32; WIDTH];
    for moves in moves {
        largest
            .iter_mut()
            .zip(moves)
            .for_each(|(largest, own)| *largest = own.abs().to_bits().cast_signed().max(*largest));
    }
    let largest = largest.map(|bits| f32::from_bits(bits.cast_unsigned()));
    let shares = largest.map(|largest| if largest <= limit { 1.0 } else { limit / largest });
    for (weights, moves) in weights.iter_mut().zip(moves) {
        *weights =
            lanes(|lane| weights[lane] + if shares[lane] > 0.0 { moves[lane] * shares[lane] } else { 0.0 });
    }
}
