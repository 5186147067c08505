//! A damped Gram matrix and its factor, in the forms that the passes read.

use denforge_kernels::rounding::{Damped, Factored, Purpose, runs};
use faer::MatRef;
use rayon::prelude::*;

use super::feedback::Feedback;
use crate::rounding::numbers::{Lanes, WIDTH};
use crate::rounding::square::{Square, add_outer};

pub struct Factor {
    pub(super) lower: Square,
    /// For each group, unless it is for the regression.
    pub(super) feedback: Vec<Feedback>,
    pub(super) gram: Option<Gram>,
}

/// One row's entries in [`WIDTH`] columns. No load of them straddles two cache lines.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Entries(pub Lanes);

/// The whole matrix, for descent.
pub struct Gram {
    /// For each run of [`WIDTH`] columns, all of its rows.
    pub strips: Vec<Vec<Entries>>,
    /// For each group.
    pub feedback: Vec<Feedback>,
}

fn lower_triangle(damped: &Damped<[f32]>) -> Square {
    let Damped { gram, addend, order, gain, ref diagonal, ref outer, .. } = *damped;
    let size = order.len();
    let mut lower = Square::lower_from(size, |row, column| {
        let at = order[row].min(order[column]) * size + order[row].max(order[column]);
        gain * (gram[at] + addend.map_or(0.0, |addend| addend[at]))
    });
    lower.view_mut().diagonal_mut().column_vector_mut().copy_from(faer::ColRef::from_slice(diagonal));
    if !outer.is_empty() {
        add_outer(lower.view_mut(), MatRef::from_row_major_slice(outer, size, outer.len() / size), 1.0);
    }
    lower
}

fn blocks_on_diagonal(matrix: &Square, group: usize) -> impl Iterator<Item = MatRef<'_, f32>> {
    runs(0..matrix.size, group).map(|group| matrix.view().get(group.clone(), group))
}

impl Factor {
    pub(super) fn of(damped: &Damped<[f32]>) -> Option<Factored<Self>> {
        let matrix = lower_triangle(damped);
        let gram = match damped.purpose {
            Purpose::Rounding { group, descends: true } => Some(Gram::of(&matrix, group)?),
            _ => None,
        };
        let lower = matrix.cholesky()?;
        let feedback = match damped.purpose {
            Purpose::Rounding { group, .. } => {
                blocks_on_diagonal(&lower, group).map(Feedback::of_factor).collect()
            }
            Purpose::Regression => Vec::new(),
        };
        let squares = lower.view().diagonal().column_vector().squared_norm_l2();
        Some(Factored { factor: Self { lower, feedback, gram }, squares })
    }
}

impl Gram {
    /// From its lower triangle.
    fn of(lower: &Square, group: usize) -> Option<Self> {
        /// The rows that are turned together, which stay in the level 1 cache.
        const BAND: usize = 64;
        let feedback = blocks_on_diagonal(lower, group).map(Feedback::of_gram).collect::<Option<_>>()?;
        let strip = |index: usize| {
            let columns = index * WIDTH..lower.size.min((index + 1) * WIDTH);
            let mut strip = vec![Entries([0.0; WIDTH]); lower.size];
            for (row, entries) in strip[..columns.end].iter_mut().enumerate() {
                entries.0[..columns.len()].copy_from_slice(&lower.column(row)[columns.clone()]);
            }
            for rows in runs(columns.start..lower.size, BAND) {
                for (lane, column) in (0..WIDTH).zip(columns.clone()) {
                    let rows = rows.start.max(column)..rows.end;
                    let below = &lower.column(column)[rows.clone()];
                    strip[rows].iter_mut().zip(below).for_each(|(entries, &entry)| entries.0[lane] = entry);
                }
            }
            strip
        };
        Some(Self { strips: (0..lower.size.div_ceil(WIDTH)).into_par_iter().map(strip).collect(), feedback })
    }
}
