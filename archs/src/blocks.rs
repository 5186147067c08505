//! Layers and stages that architectures share.

use denforge_formats::{Context, Result, Source};
use denforge_kernels::Backend;

use crate::{Flow, Pass, Stage, State};

pub struct Linear<B: Backend> {
    pub name: String,
    pub weight: B::Matrix,
    pub bias: Option<B::Buf>,
}

pub struct RmsNorm<B: Backend> {
    weight: B::Buf,
    epsilon: f32,
}

impl<B: Backend> RmsNorm<B> {
    pub fn apply(&self, backend: &B, x: &B::Buf) -> Result<B::Buf> {
        backend.rms_norm(x, &self.weight, self.epsilon)
    }
}

/// Loads layers by the stem of their GGUF names.
pub struct Loader<'a, B> {
    pub backend: &'a B,
    pub source: &'a dyn Source,
    /// Such as `blk.3.`.
    pub prefix: String,
}

impl<B: Backend> Loader<'_, B> {
    fn vector(&self, stem: &str, suffix: &str) -> Result<B::Buf> {
        let values = self.source.tensor(&format!("{}{stem}.{suffix}", self.prefix))?.to_f32();
        self.backend.upload(&values, values.len())
    }

    pub fn linear(&self, stem: &str, biased: bool) -> Result<Linear<B>> {
        let name = format!("{}{stem}.weight", self.prefix);
        let weight = self.backend.matrix(self.source.tensor(&name)?).within(&name)?;
        Ok(Linear { name, weight, bias: biased.then(|| self.vector(stem, "bias")).transpose()? })
    }

    pub fn rms_norm(&self, stem: &str, epsilon: f32) -> Result<RmsNorm<B>> {
        Ok(RmsNorm { weight: self.vector(stem, "weight")?, epsilon })
    }
}

pub struct Embedding<B: Backend>(pub Linear<B>);

impl<B: Backend> Stage<B> for Embedding<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        Ok(pass.backend.embed(&self.0.weight, &pass.batch.tokens)?)
    }
}

/// Treats rows one by one, so callers may pass just those that they want logits for.
pub struct Head<B: Backend> {
    pub norm: RmsNorm<B>,
    pub output: Linear<B>,
}

impl<B: Backend> Stage<B> for Head<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let [logits] = pass.project(&self.norm.apply(pass.backend, &x)?, [&self.output])?;
        Ok(logits)
    }
}
