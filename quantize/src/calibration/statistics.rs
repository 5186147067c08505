//! What calibration learns about the layers that share one input. The sums stay on the device.
//!
//! Below, `x` is a token's input in the source, `x̃` its input in the quantized model, and `r` the
//! residual stream's error where the layer adds to it.

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend};

pub struct Statistics<'a, B: Backend> {
    backend: &'a B,
    inputs: usize,
    pub tokens: usize,
    /// Each layer's weight and number of outputs.
    layers: Vec<(B::Matrix, usize)>,
    /// `Σ x̃ x̃ᵀ`, on and above the diagonal.
    gram: B::Buf,
    /// For layers that do not add to the stream, `Σ x̃ (x − x̃)ᵀ`: all their drifts follow from it.
    cross: Option<B::Buf>,
    /// For a layer that does, its drift.
    drift: Option<B::Buf>,
}

impl<'a, B: Backend> Statistics<'a, B> {
    pub fn new(backend: &'a B, weights: &[Tensor]) -> Result<Self> {
        let inputs = weights[0].columns();
        let layers = weights
            .iter()
            .map(|weight| Ok((backend.matrix(weight.clone())?, weight.rows())))
            .collect::<Result<_>>()?;
        Ok(Self {
            backend,
            inputs,
            tokens: 0,
            layers,
            gram: backend.zeros(inputs, inputs)?,
            cross: None,
            drift: None,
        })
    }

    pub fn add(&mut self, expected: Tapped<B>, found: Tapped<B>) -> Result<()> {
        let (backend, mut error) = (self.backend, expected.input);
        self.tokens += backend.shape(&found.input).0;
        let seen = backend.transpose(&found.input)?;
        backend.add_product(&mut self.gram, &seen, &found.input, true)?;
        backend.add(&mut error, &found.input, -1.0)?;
        let (mut sum, mut width) = (&mut self.cross, self.inputs);
        if let Some((expected, found)) = expected.stream.zip(found.stream) {
            [error] = backend.matmul(&error, [&self.layers[0].0])?;
            backend.add(&mut error, &expected, 1.0)?;
            backend.add(&mut error, &found, -1.0)?;
            (sum, width) = (&mut self.drift, self.layers[0].1);
        }
        let sum = match sum {
            Some(sum) => sum,
            None => sum.insert(backend.zeros(self.inputs, width)?),
        };
        backend.add_product(sum, &seen, &error, false)
    }

    /// The Gram matrix, and for each layer its drift `Σ x̃ (W (x − x̃) + r)ᵀ`, with a row for each input.
    pub fn finish(self) -> Result<(B::Buf, Vec<B::Buf>)> {
        let drifts = match &self.cross {
            Some(cross) => {
                // Solving would amplify any rounding of the sums.
                let exact = self.backend.with_activations(Activations::F32);
                let drift =
                    |(weight, _): &(B::Matrix, usize)| exact.matmul(cross, [weight]).map(|[drift]| drift);
                self.layers.iter().map(drift).collect::<Result<_>>()?
            }
            None => self.drift.into_iter().collect(),
        };
        Ok((self.gram, drifts))
    }
}
