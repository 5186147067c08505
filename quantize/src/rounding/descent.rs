//! Coordinate descent: each group is rounded again, now that all the others are known, and the new
//! rounding is kept where it lowers the row's loss `e H eᵀ`.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, Par};

use super::factor::cholesky;
use super::feedback::Feedback;
use super::grid::Grid;
use super::panel::Panel;
use super::search::{Groups, MAX_GROUP, SPAN, WIDTH};

pub struct Descent {
    /// `H`, whole and in the solver's order.
    gram: Mat<f32>,
    /// For each group, what its errors cost while the others stay as they are.
    feedback: Vec<Feedback>,
}

impl Descent {
    pub fn new(gram: Mat<f32>, group: usize) -> Option<Self> {
        let feedback_of = |first: usize| {
            cholesky(gram.submatrix(first, first, group, group).to_owned())
                .map(|factor| Feedback::of_factor(factor.as_ref()))
        };
        let feedback = (0..gram.nrows()).step_by(group).map(feedback_of).collect::<Option<_>>()?;
        Some(Self { gram, feedback })
    }

    /// One pass. `errors` are `weights` less their rounded values, and `order` holds the column of each.
    pub fn improve<G: Grid>(
        &self,
        panel: &mut Panel<G>,
        order: &[usize],
        weights: &Mat<f32>,
        errors: &mut Mat<f32>,
    ) {
        let mut slopes = Mat::zeros(WIDTH, SPAN);
        let mut changes = Mat::zeros(WIDTH, G::GROUP);
        let [mut targets, mut moves]: [Groups; 2] = [[[0.0; WIDTH]; MAX_GROUP]; 2];
        for start in (0..order.len()).step_by(SPAN) {
            let span = SPAN.min(order.len() - start);
            let gram = self.gram.subcols(start, span);
            matmul(slopes.subcols_mut(0, span), Accum::Replace, &*errors, gram, 1.0, Par::Seq);
            for offset in (0..span).step_by(G::GROUP) {
                let first = start + offset;
                let end = first + G::GROUP;
                let feedback = &self.feedback[first / G::GROUP];
                for (index, moves) in moves[..G::GROUP].iter_mut().enumerate() {
                    moves.copy_from_slice(slopes.col_as_slice(offset + index));
                }
                let losses = feedback.descend::<G>(panel.isa, &mut moves);
                for index in 0..G::GROUP {
                    let weights = weights.col_as_slice(first + index);
                    let errors = errors.col_as_slice(first + index);
                    targets[index] =
                        std::array::from_fn(|lane| weights[lane] - errors[lane] + moves[index][lane]);
                }
                let (found, kept) = panel.round_below(&order[first..end], &targets, feedback, &losses);
                for index in 0..G::GROUP {
                    let weights = weights.col_as_slice(first + index);
                    let errors = errors.col_as_slice_mut(first + index);
                    for (lane, change) in changes.col_as_slice_mut(index).iter_mut().enumerate() {
                        let error =
                            if kept[lane] { weights[lane] - found.value(index, lane) } else { errors[lane] };
                        *change = error - errors[lane];
                        errors[lane] = error;
                    }
                }
                let rest = offset + G::GROUP;
                let left = start + span - end;
                let coupling = self.gram.submatrix(first, end, G::GROUP, left);
                matmul(slopes.subcols_mut(rest, left), Accum::Add, &changes, coupling, 1.0, Par::Seq);
            }
        }
    }
}
