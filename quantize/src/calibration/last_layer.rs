//! Most stages end by adding one layer's product to the stream. Once that layer is rounded, its product alone
//! finishes the stage.

use std::sync::Arc;

use denforge_archs::{Batch, Joins, Pass, Stage, TensorSpec};
use denforge_formats::{Result, Source};
use denforge_kernels::{Activations, Backend, Routes};

use super::store::Kept;

/// The tokens that show how a stage ends.
const TRIAL_TOKENS: usize = 8;
/// The share of the product by which its two computations may differ.
const TOLERANCE: f32 = 1e-3;

/// What a batch gave the layer.
pub struct LastTap<B: Backend> {
    pub input: Arc<Kept<B>>,
    pub routes: Option<Routes<B::Buf>>,
    pub joins: Joins<Arc<Kept<B>>>,
}

pub enum LastLayer<B: Backend> {
    Dense(B::Matrix),
    Routed(B::Stack),
}

impl<B: Backend> LastLayer<B> {
    pub fn load(backend: &B, weights: &dyn Source, spec: &TensorSpec) -> Result<Self> {
        Ok(match spec.is_routed() {
            true => Self::Routed(backend.stack(weights.matrices(&spec.name)?)?),
            false => Self::Dense(backend.matrix(weights.tensor(&spec.name)?)?),
        })
    }

    fn product(&self, backend: &B, input: &B::Buf, routes: Option<&Routes<B::Buf>>) -> Result<B::Buf> {
        match self {
            Self::Dense(weight) => backend.matmul(input, [weight]).map(|[product]| product),
            Self::Routed(experts) => {
                let routes = routes.expect("a tap on experts has their routes");
                let [slots] = backend.expert_matmul(input, routes, [experts])?;
                backend.join_slots(&slots, routes)
            }
        }
    }

    /// The stage's output.
    pub fn finish(&self, backend: &B, tap: &LastTap<B>) -> Result<B::Buf> {
        let product = tap.input.lend(|input| self.product(backend, input, tap.routes.as_ref()))?;
        let mut stream = tap.joins.stream.fetch()?;
        backend.add(&mut stream, &product, tap.joins.scale)?;
        Ok(stream)
    }

    /// Whether the stage does nothing more after this layer, whose weight has that name. `x` is the batch's stream.
    pub fn ends(
        &self,
        backend: &B,
        stage: &dyn Stage<B>,
        weight: &str,
        batch: &Batch,
        x: &B::Buf,
    ) -> Result<bool> {
        let backend = &backend.with_activations(Activations::F32);
        let count = TRIAL_TOKENS.min(batch.lengths[0]);
        let mut trial = Batch::default();
        trial.push(&batch.tokens[..count], 0);
        let mut pass = Pass::new(backend, &trial).tapping(weight, false);
        let output = pass.run_fresh(stage, backend.select_rows(x, &Vec::from_iter(0..count))?)?;
        let Some((mut output, mut tapped)) = output.zip(pass.tapped) else { return Ok(false) };
        tapped.apply_gates(backend)?;
        let Some(Joins { mut stream, scale }) = tapped.joins else { return Ok(false) };
        if backend.shape(&stream) != backend.shape(&output) {
            return Ok(false);
        }
        let product = self.product(backend, &tapped.input, tapped.routes.as_ref())?;
        backend.add(&mut stream, &product, scale)?;
        backend.add(&mut output, &stream, -1.0)?;
        let [gaps, products] = [&output, &product].map(|rows| backend.row_peaks(rows));
        let (gaps, products) = (gaps?, products?);
        let products = backend.download(&products)?;
        let is_close = |(gap, product): (&f32, &f32)| *gap <= TOLERANCE * scale.abs() * product;
        Ok(backend.download(&gaps)?.iter().zip(products.iter()).all(is_close))
    }
}
