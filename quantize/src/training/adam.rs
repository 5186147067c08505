//! Adam, on the logarithms of one matrix's factors.

use rayon::prelude::*;

use crate::tuning::Tuning;

/// How far a training has come.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// Counted from zero.
    pub step: usize,
    pub steps: usize,
}

impl Schedule {
    /// A longer training takes smaller steps, so that their noise adds up to no more.
    fn rate(self) -> f32 {
        let steps = self.steps as f32;
        let left = 1.0 - self.step as f32 / steps;
        Tuning::TRAINING_RATE * left * (Tuning::TRAINING_STEPS / steps).sqrt().min(1.0)
    }
}

pub struct Adam {
    /// The logarithms, then the running means of their gradients, and then of the gradients' squares.
    pub state: Vec<f32>,
    /// The type's relative error, which sets the size of a step.
    coarseness: f32,
}

impl Adam {
    pub const FLOATS_PER_SPAN: usize = 3;

    pub fn new(spans: usize, coarseness: f32) -> Self {
        Self { state: vec![0.0; Self::FLOATS_PER_SPAN * spans], coarseness }
    }

    pub fn logarithms(&self) -> &[f32] {
        &self.state[..self.state.len() / Self::FLOATS_PER_SPAN]
    }

    /// A gradient that is not finite is passed over.
    pub fn update(&mut self, gradients: &[f32], schedule: Schedule) {
        let [keep, keep_squares] = Tuning::MOMENTUM;
        let [filled, filled_squares] =
            [keep, keep_squares].map(|keep| 1.0 - keep.powi(schedule.step as i32 + 1));
        let rate = schedule.rate() * self.coarseness;
        let limit = Tuning::MOST_TRAINED * self.coarseness;
        let (logarithms, moments) = self.state.split_at_mut(gradients.len());
        let (means, squares) = moments.split_at_mut(gradients.len());
        let spans = (logarithms, means, squares, gradients).into_par_iter().with_min_len(4096);
        spans.filter(|span| span.3.powi(2).is_finite()).for_each(|(logarithm, mean, square, gradient)| {
            *mean = keep * *mean + (1.0 - keep) * gradient;
            *square = keep_squares * *square + (1.0 - keep_squares) * gradient * gradient;
            let size = (*square / filled_squares).sqrt().max(1e-15);
            *logarithm = (*logarithm - rate * *mean / filled / size).clamp(-limit, limit);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_goes_downhill_at_any_size_of_gradient_and_stays_within_its_limit() {
        let targets = [0.02, -0.03, 5.0, 0.0];
        let mut adam = Adam::new(targets.len(), 0.25);
        for step in 0..48 {
            let own = adam.logarithms();
            let gradients =
                [1e6 * (own[0] - targets[0]), 1e-6 * (own[1] - targets[1]), own[2] - targets[2], f32::NAN];
            adam.update(&gradients, Schedule { step, steps: 48 });
        }
        let expected = [0.02, -0.03, 0.25 * Tuning::MOST_TRAINED, 0.0];
        let found = adam.logarithms();
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 2e-3),
            "{found:?}"
        );
    }
}
