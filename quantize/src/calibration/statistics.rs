//! What calibration learns about the layers that share one input. The sums stay on the device.
//!
//! Below, `x` is a token's input in the source, `x̃` its input in the quantized model, and `r` the
//! residual stream's error where the layer adds to it, over the multiplier of the layer's output.

use std::borrow::Cow;

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend};

pub struct Statistics<'a, B: Backend> {
    backend: &'a B,
    inputs: usize,
    tokens: usize,
    layers: Vec<B::Matrix>,
    /// `Σ x̃ x̃ᵀ`, on and above the diagonal.
    gram: B::Buf,
    /// `Σ x̃ eᵀ`. For a layer that adds to the stream, `e = W (x − x̃) + r`. For others it is
    /// `x − x̃`, from which all their drifts follow.
    cross: Option<B::Buf>,
    adds_to_stream: bool,
    /// `x̃` of each sequence's first token. Attention rests there, and its activations can be thousands of
    /// times the others', so it is kept out of the sums.
    firsts: Vec<f32>,
}

/// The sums on the host, row by row.
pub struct Sums {
    pub tokens: usize,
    pub adds_to_stream: bool,
    pub gram: Vec<f32>,
    pub firsts: Vec<f32>,
    /// For each layer, `Σ x̃ (W (x − x̃) + r)ᵀ`, with a row for each input.
    pub drifts: Vec<Vec<f32>>,
}

impl<'a, B: Backend> Statistics<'a, B> {
    pub fn new(backend: &'a B, weights: &[Tensor]) -> Result<Self> {
        let inputs = weights[0].columns();
        let layers = weights.iter().map(|weight| backend.matrix(weight.clone())).collect::<Result<_>>()?;
        Ok(Self {
            backend,
            inputs,
            tokens: 0,
            layers,
            gram: backend.zeros(inputs, inputs)?,
            cross: None,
            adds_to_stream: false,
            firsts: Vec::new(),
        })
    }

    /// `positions` has each row's place in its sequence, or is empty if the rows are not a batch's tokens.
    pub fn add(&mut self, expected: &Tapped<B>, found: &Tapped<B>, positions: &[u32]) -> Result<()> {
        let backend = self.backend;
        let mut error = backend.copy(&expected.input)?;
        let rows = backend.shape(&found.input).0;
        self.tokens += rows;
        backend.add(&mut error, &found.input, -1.0)?;
        if let Some((expected, found)) = expected.joins.as_ref().zip(found.joins.as_ref()) {
            [error] = backend.matmul(&error, [&self.layers[0]])?;
            backend.add(&mut error, &expected.stream, 1.0 / found.scale)?;
            backend.add(&mut error, &found.stream, -1.0 / found.scale)?;
            self.adds_to_stream = true;
        }
        let (firsts, others): (Vec<_>, Vec<_>) = (0..positions.len()).partition(|&row| positions[row] == 0);
        if positions.len() != rows || firsts.is_empty() || others.is_empty() {
            return self.sum(&found.input, &error);
        }
        self.firsts.extend_from_slice(&backend.download(&backend.select_rows(&found.input, &firsts)?)?);
        // Other tokens fill their places, since whole blocks of rows multiply faster.
        let others: Vec<_> = others.iter().rev().cycle().take(rows).copied().collect();
        self.sum(&backend.select_rows(&found.input, &others)?, &backend.select_rows(&error, &others)?)
    }

    /// Takes `x̃` and `e` of so many tokens. Any further rows are zeros.
    pub fn add_errors(
        &mut self,
        input: &B::Buf,
        error: &B::Buf,
        tokens: usize,
        adds_to_stream: bool,
    ) -> Result<()> {
        self.tokens += tokens;
        self.adds_to_stream = adds_to_stream;
        self.sum(input, error)
    }

    fn sum(&mut self, input: &B::Buf, error: &B::Buf) -> Result<()> {
        let backend = self.backend.with_activations(Activations::Int8);
        let seen = backend.transpose(input)?;
        backend.add_product(&mut self.gram, &seen, input, true)?;
        let cross = match &mut self.cross {
            Some(cross) => cross,
            none => none.insert(backend.zeros(self.inputs, backend.shape(error).1)?),
        };
        backend.add_product(cross, &seen, error, false)
    }

    pub fn finish(self) -> Result<Sums> {
        let Self { backend, tokens, layers, gram, cross, adds_to_stream, firsts, .. } = self;
        let drifts: Vec<_> = match cross {
            Some(cross) if !adds_to_stream => {
                // Solving would amplify any rounding of the sums.
                let exact = backend.with_activations(Activations::F32);
                let drift = |weight| exact.matmul(&cross, [weight]).map(|[drift]| drift);
                layers.iter().map(drift).collect::<Result<_>>()?
            }
            drift => drift.into_iter().collect(),
        };
        let download = |sums: B::Buf| backend.download(&sums).map(Cow::into_owned);
        let gram = download(gram)?;
        let drifts = drifts.into_iter().map(download).collect::<Result<_>>()?;
        Ok(Sums { tokens, adds_to_stream, gram, firsts, drifts })
    }
}
