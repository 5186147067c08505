//! What the solver is told of a layer's inputs, and how their Gram matrix is damped.

use denforge_kernels::rounding::{Damped, Purpose};

use crate::tuning::{Damping, Tuning};

pub struct Inputs<'a, Sums: ?Sized> {
    /// A sum over `tokens`, of which only the upper triangle is read.
    pub gram: &'a Sums,
    /// More sums, on the host.
    pub addend: Option<Vec<f32>>,
    /// Of both together.
    pub diagonal: Vec<f32>,
    /// A row for each huge first token. They join after damping, in which they could drown the rest.
    pub firsts: &'a [f32],
    pub tokens: usize,
    pub damping: Damping,
    /// One of [`Tuning::CAUTIONS`].
    pub caution: f32,
}

pub fn sum_of_squares(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum()
}

impl<Sums: ?Sized> Inputs<'_, Sums> {
    pub(super) fn mean_diagonal(&self) -> f32 {
        let sum: f64 = self.diagonal.iter().copied().map(f64::from).sum();
        sum as f32 / self.diagonal.len() as f32
    }

    /// Each input's sum of squares.
    pub(super) fn strengths(&self) -> Vec<f32> {
        let mut strengths = self.diagonal.clone();
        for first in self.firsts.chunks(strengths.len()) {
            strengths.iter_mut().zip(first).for_each(|(strength, value)| *strength += value * value);
        }
        strengths
    }

    /// The damped Gram matrix over its mean diagonal, with the inputs in this order.
    pub(super) fn damped<'a>(
        &'a self,
        order: &'a [usize],
        fallback: f32,
        purpose: Purpose,
    ) -> Damped<'a, Sums> {
        let size = order.len();
        let scarcity = size as f32 / self.tokens as f32;
        let Damping { flat, own } = self.damping;
        let flat = flat[0] + flat[1] * scarcity + self.caution * fallback;
        let own = own[0].max(own[1] * scarcity);
        let mean = self.mean_diagonal();
        let most_gain = f64::from(Tuning::MAX_FIRST_SHARE) * size as f64 / sum_of_squares(self.firsts);
        let first_gain = (most_gain as f32).min(1.0 / mean).sqrt();
        let mut outer = Vec::with_capacity(self.firsts.len());
        let mut diagonal = Vec::with_capacity(size);
        for &column in order {
            let start = outer.len();
            outer.extend(self.firsts.chunks_exact(size).map(|first| first_gain * first[column]));
            let shrinkage = self.caution * Tuning::FIRST_SHRINKAGE * sum_of_squares(&outer[start..]) as f32;
            diagonal.push((1.0 + own) * self.diagonal[column] / mean + flat + shrinkage);
        }
        let addend = self.addend.as_deref();
        Damped { gram: self.gram, addend, order, gain: 1.0 / mean, diagonal, outer, purpose }
    }
}

pub(super) fn trace<Sums: ?Sized>(matrix: &Damped<Sums>) -> f32 {
    matrix.diagonal.iter().sum::<f32>() + sum_of_squares(&matrix.outer) as f32
}
