//! What calibration learns about the layers that share one input. The sums stay on the device.
//!
//! Below, `x` is a token's input in the source, `x̃` its input in the quantized model, and `r` the
//! residual stream's error where the layer adds to it, over the multiplier of the layer's output.

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend, CrossSum, Pick};

use crate::tuning::Tuning;

pub struct RunningSums<'a, B: Backend> {
    backend: &'a B,
    tokens: usize,
    /// Those whose errors are corrected.
    layers: Vec<B::Matrix>,
    /// `Σ x̃ x̃ᵀ`, on and above the diagonal.
    gram: B::Buf,
    /// `Σ x̃ eᵀ`. For a layer that adds to the stream, `e = W (x − x̃) + r`. For others it is
    /// `x − x̃`, from which all their drifts follow.
    cross: Option<B::Buf>,
    writes_stream: bool,
    /// `x̃` of each sequence's first token. Attention rests there, and its activations can be thousands of
    /// times the others', so it is kept out of the sums.
    firsts: Vec<B::Buf>,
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
    /// `corrected` has the layers' weights, or is empty if no errors come with the inputs.
    pub fn new(backend: &'a B, inputs: usize, corrected: &[Tensor], writes_stream: bool) -> Result<Self> {
        let layers = corrected.iter().map(|weight| backend.matrix(weight.clone())).collect::<Result<_>>()?;
        let gram = backend.zeros(inputs, inputs)?;
        Ok(Self { backend, tokens: 0, layers, gram, cross: None, writes_stream, firsts: Vec::new() })
    }

    fn errors(&self, found: &Tapped<B>, expected: &Tapped<B>) -> Result<B::Buf> {
        let backend = self.backend;
        let mut errors = backend.copy(&expected.input)?;
        backend.add(&mut errors, &found.input, -1.0)?;
        if let Some((expected, found)) = expected.joins.as_ref().zip(found.joins.as_ref()) {
            [errors] = backend.matmul(&errors, [&self.layers[0]])?;
            backend.add(&mut errors, &expected.stream, 1.0 / found.scale)?;
            backend.add(&mut errors, &found.stream, -1.0 / found.scale)?;
        }
        backend.limit_rows(&mut errors, Tuning::MAX_TOKEN_ERROR)?;
        Ok(errors)
    }

    /// `positions` has each token's place in its sequence. The input may have other rows than those tokens.
    pub fn add(&mut self, found: &Tapped<B>, expected: Option<&Tapped<B>>, positions: &[u32]) -> Result<()> {
        let backend = self.backend;
        let errors = expected.map(|expected| self.errors(found, expected)).transpose()?;
        let rows = backend.shape(&found.input).0;
        let (firsts, others): (Vec<_>, Vec<_>) = (0..positions.len()).partition(|&row| positions[row] == 0);
        if positions.len() != rows || firsts.is_empty() || others.is_empty() {
            return self.add_rows(&found.input, errors.as_ref());
        }
        self.add_firsts(backend.select_rows(&found.input, &firsts)?);
        let errors = errors.map(|errors| backend.select_rows(&errors, &others)).transpose()?;
        self.add_rows(&backend.select_rows(&found.input, &others)?, errors.as_ref())
    }

    pub fn add_firsts(&mut self, input: B::Buf) {
        self.firsts.push(input);
    }

    /// Takes `x̃` and `e` of some tokens.
    pub fn add_rows(&mut self, input: &B::Buf, errors: Option<&B::Buf>) -> Result<()> {
        let backend = self.backend;
        let (tokens, inputs) = backend.shape(input);
        self.tokens += tokens;
        if let Some(errors) = errors.filter(|_| self.cross.is_none()) {
            self.cross = Some(backend.zeros(inputs, backend.shape(errors).1)?);
        }
        let cross = errors.zip(self.cross.as_mut()).map(|(errors, sum)| CrossSum { errors, sum });
        backend.add_sums(input, &mut self.gram, cross)
    }

    /// All in one download.
    fn firsts_on_host(&self) -> Result<Vec<f32>> {
        let mut picks = Vec::new();
        for (part, rows) in self.firsts.iter().enumerate() {
            picks.extend((0..self.backend.shape(rows).0).map(|row| Pick { part, row, weight: 1.0 }));
        }
        if picks.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.backend.pick_rows(&Vec::from_iter(&self.firsts), &picks)?;
        Ok(self.backend.download(&rows)?.into_owned())
    }

    pub fn finish(self) -> Result<Sums<B>> {
        let firsts = self.firsts_on_host()?;
        let Self { backend, tokens, layers, gram, cross, writes_stream, .. } = self;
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
