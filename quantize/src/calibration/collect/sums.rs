//! What calibration learns about the layers that share one input. The sums stay on the device.
//!
//! Below, `x` is a token's input in the source, `x̃` its input in the quantized model, and `r` the
//! residual stream's error where the layer adds to it, over the multiplier of the layer's output.

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend, CrossSum};

pub struct RunningSums<'a, B: Backend> {
    backend: &'a B,
    tokens: usize,
    layers: Vec<B::Matrix>,
    /// `Σ x̃ x̃ᵀ`, on and above the diagonal.
    gram: B::Buf,
    /// `Σ x̃ eᵀ`. For a layer that adds to the stream, `e = W (x − x̃) + r`. For others it is
    /// `x − x̃`, from which all their drifts follow.
    cross: Option<B::Buf>,
    writes_stream: bool,
    /// `x̃` of each sequence's first token. Attention rests there, and its activations can be thousands of
    /// times the others', so it is kept out of the sums.
    firsts: Vec<f32>,
}

pub struct Sums<B: Backend> {
    pub tokens: usize,
    /// On and above the diagonal.
    pub gram: B::Buf,
    /// On the host, row by row.
    pub firsts: Vec<f32>,
    /// For each layer, `Σ x̃ (W (x − x̃) + r)ᵀ`, with a row for each input. There are none unless the effort corrects.
    pub drifts: Vec<B::Buf>,
}

impl<'a, B: Backend> RunningSums<'a, B> {
    pub fn new(backend: &'a B, weights: &[Tensor], writes_stream: bool) -> Result<Self> {
        let inputs = weights[0].columns();
        let layers = weights.iter().map(|weight| backend.matrix(weight.clone())).collect::<Result<_>>()?;
        let gram = backend.zeros(inputs, inputs)?;
        Ok(Self { backend, tokens: 0, layers, gram, cross: None, writes_stream, firsts: Vec::new() })
    }

    /// `positions` has each row's place in its sequence, or is empty if the rows are not a batch's tokens.
    pub fn add(&mut self, expected: &Tapped<B>, found: &Tapped<B>, positions: &[u32]) -> Result<()> {
        let backend = self.backend;
        let mut error = backend.copy(&expected.input)?;
        let rows = backend.shape(&found.input).0;
        backend.add(&mut error, &found.input, -1.0)?;
        if let Some((expected, found)) = expected.joins.as_ref().zip(found.joins.as_ref()) {
            [error] = backend.matmul(&error, [&self.layers[0]])?;
            backend.add(&mut error, &expected.stream, 1.0 / found.scale)?;
            backend.add(&mut error, &found.stream, -1.0 / found.scale)?;
        }
        let (firsts, others): (Vec<_>, Vec<_>) = (0..positions.len()).partition(|&row| positions[row] == 0);
        if positions.len() != rows || firsts.is_empty() || others.is_empty() {
            return self.add_errors(&found.input, &error, rows);
        }
        self.firsts.extend_from_slice(&backend.download(&backend.select_rows(&found.input, &firsts)?)?);
        // Other tokens fill their places, since whole blocks of rows multiply faster.
        let others: Vec<_> = others.iter().rev().cycle().take(rows).copied().collect();
        let input = backend.select_rows(&found.input, &others)?;
        self.add_errors(&input, &backend.select_rows(&error, &others)?, rows)
    }

    /// Takes `x̃` and `e` of so many tokens. Any further rows are zeros.
    pub fn add_errors(&mut self, input: &B::Buf, error: &B::Buf, tokens: usize) -> Result<()> {
        self.tokens += tokens;
        let backend = self.backend.with_activations(Activations::Rough);
        let cross = match &mut self.cross {
            Some(cross) => cross,
            none => none.insert(backend.zeros(backend.shape(input).1, backend.shape(error).1)?),
        };
        backend.add_sums(input, &mut self.gram, Some(CrossSum { errors: error, sum: cross }))
    }

    pub fn finish(self) -> Result<Sums<B>> {
        let Self { backend, tokens, layers, gram, cross, writes_stream, firsts } = self;
        let drifts: Vec<_> = match cross {
            Some(cross) if !writes_stream => {
                // Solving would amplify any rounding of the sums.
                let exact = backend.with_activations(Activations::F32);
                let drift = |weight| exact.matmul(&cross, [weight]).map(|[drift]| drift);
                layers.iter().map(drift).collect::<Result<_>>()?
            }
            drift => drift.into_iter().collect(),
        };
        Ok(Sums { tokens, gram, firsts, drifts })
    }
}
