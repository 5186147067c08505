//! What calibration learns about the layers that share one input.
//!
//! Below, `x` is a token's input in the source, `x̃` its input in the quantized model, and `r` the
//! residual stream's error where the layer adds to it.

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::Backend;
use faer::{Mat, MatMut};

use crate::linalg::{add_gram, add_product, as_columns};

pub struct Statistics {
    /// The layers' weights, one row after another.
    weights: Vec<f32>,
    /// `Σ x̃ x̃ᵀ`.
    gram: Mat<f32>,
    /// `Σ x̃ (x − x̃)ᵀ`, which is cheaper to gather than the drift when outputs outnumber inputs.
    cross: Option<Mat<f32>>,
    /// `Σ x̃ (W (x − x̃) + r)ᵀ`.
    drift: Mat<f32>,
}

fn difference<B: Backend>(backend: &B, expected: &B::Buf, found: &B::Buf) -> Result<Vec<f32>> {
    Ok(backend.download(expected)?.iter().zip(backend.download(found)?.iter()).map(|(a, b)| a - b).collect())
}

impl Statistics {
    pub fn new(layers: &[Tensor]) -> Self {
        let (inputs, weights) =
            (layers[0].columns(), layers.iter().flat_map(Tensor::to_f32).collect::<Vec<_>>());
        Self {
            gram: Mat::zeros(inputs, inputs),
            cross: None,
            drift: Mat::zeros(inputs, weights.len() / inputs),
            weights,
        }
    }

    pub fn add<B: Backend>(&mut self, backend: &B, expected: &Tapped<B>, found: &Tapped<B>) -> Result<()> {
        let (inputs, outputs) = (self.drift.nrows(), self.drift.ncols());
        let (seen, input_error) =
            (backend.download(&found.input)?, difference(backend, &expected.input, &found.input)?);
        let (seen, input_error) = (as_columns(&seen, inputs), as_columns(&input_error, inputs));
        add_gram(self.gram.as_mut(), seen);
        if let Some((expected, found)) = expected.stream.as_ref().zip(found.stream.as_ref()) {
            let mut error = difference(backend, expected, found)?;
            let mut error = MatMut::from_column_major_slice_mut(&mut error, outputs, seen.ncols());
            add_product(error.as_mut(), as_columns(&self.weights, inputs).transpose(), input_error);
            add_product(self.drift.as_mut(), seen, error.as_ref().transpose());
        } else {
            let cross = self.cross.get_or_insert_with(|| Mat::zeros(inputs, inputs));
            add_product(cross.as_mut(), seen, input_error.transpose());
        }
        Ok(())
    }

    /// The Gram matrix (its lower triangle) and the drift.
    pub fn finish(mut self) -> (Mat<f32>, Mat<f32>) {
        if let Some(cross) = &self.cross {
            add_product(self.drift.as_mut(), cross.as_ref(), as_columns(&self.weights, cross.nrows()));
        }
        (self.gram, self.drift)
    }
}
