//! What calibration learns about the layers that share one input. The sums stay on the device.
//!
//! Below, `x` is a token's input in the source, `x̃` its input in the quantized model, and `r` the
//! residual stream's error where the layer adds to it, over the multiplier of the layer's output.

use denforge_archs::Tapped;
use denforge_formats::{Result, Tensor};
use denforge_kernels::{Activations, Backend, CrossSum};

use super::firsts::{Firsts, Rows, Sorted};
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
    firsts: Firsts<B>,
}

pub struct Sums<B: Backend> {
    pub tokens: usize,
    /// On and above the diagonal.
    pub gram: B::Buf,
    /// The huge inputs of first tokens, which are not in the sums. On the host, row by row.
    pub firsts: Vec<f32>,
    /// For each layer, `Σ x̃ (W (x − x̃) + r)ᵀ`, with a row for each input. There are none unless the effort corrects.
    pub drifts: Vec<B::Buf>,
}

impl<'a, B: Backend> RunningSums<'a, B> {
    /// `corrected` has the layers' weights, or is empty if no errors come with the inputs.
    pub fn new(backend: &'a B, inputs: usize, corrected: &[Tensor], writes_stream: bool) -> Result<Self> {
        let layers = corrected.iter().map(|weight| backend.matrix(weight.clone())).collect::<Result<_>>()?;
        let gram = backend.zeros(inputs, inputs)?;
        Ok(Self { backend, tokens: 0, layers, gram, cross: None, writes_stream, firsts: Firsts::new() })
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
            return self.add_rows(Rows { input: backend.copy(&found.input)?, errors });
        }
        let select = |rows: &[usize]| -> Result<Rows<B>> {
            let errors = errors.as_ref().map(|errors| backend.select_rows(errors, rows)).transpose()?;
            Ok(Rows { input: backend.select_rows(&found.input, rows)?, errors })
        };
        self.add_firsts(select(&firsts)?);
        self.add_rows(select(&others)?)
    }

    pub fn add_firsts(&mut self, rows: Rows<B>) {
        self.firsts.add(rows);
    }

    /// Takes `x̃` and `e` of some tokens.
    pub fn add_rows(&mut self, rows: Rows<B>) -> Result<()> {
        let backend = self.backend;
        self.firsts.note_usual(backend, &rows)?;
        let (input, errors) = (&rows.input, rows.errors.as_ref());
        let (tokens, inputs) = backend.shape(input);
        self.tokens += tokens;
        if let Some(errors) = errors.filter(|_| self.cross.is_none()) {
            self.cross = Some(backend.zeros(inputs, backend.shape(errors).1)?);
        }
        let cross = errors.zip(self.cross.as_mut()).map(|(errors, sum)| CrossSum { errors, sum });
        backend.add_sums(input, Some(&mut self.gram), cross)
    }

    pub fn finish(mut self) -> Result<Sums<B>> {
        let Sorted { usual, huge } = std::mem::replace(&mut self.firsts, Firsts::new()).sort(self.backend)?;
        usual.map_or(Ok(()), |rows| self.add_rows(rows))?;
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
        Ok(Sums { tokens, gram, firsts: huge, drifts })
    }
}
