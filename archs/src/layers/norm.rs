//! RMSNorm and LayerNorm, with a weight.

use denforge_formats::Result;
use denforge_kernels::{Backend, Norm};

use super::Builder;
use crate::params::Outline;
use crate::tensors::{Origin, weight_of};

pub struct Normalization<B: Backend> {
    /// Of its weight.
    pub name: String,
    pub weight: B::Buf,
    pub norm: Norm,
}

impl<B: Backend> Normalization<B> {
    pub fn apply(&self, backend: &B, x: &B::Buf) -> Result<B::Buf> {
        backend.norm(x, Some(&self.weight), self.norm)
    }

    /// Several streams are averaged first.
    pub fn apply_to_mean(&self, backend: &B, streams: &B::Buf) -> Result<B::Buf> {
        match backend.shape(streams).1 / self.norm.width {
            1 => self.apply(backend, streams),
            count => self.apply(backend, &backend.average_streams(streams, None, count)?),
        }
    }
}

impl<B: Backend> Builder<'_, B> {
    /// The model's kind of norm, over runs of this width.
    pub fn norm_over(&self, width: usize) -> Norm {
        Norm { width, epsilon: self.outline.epsilon, centred: self.outline.centred_norms }
    }

    pub fn norm_origin(&self) -> Origin {
        if self.outline.offset_norms { Origin::PlusOne } else { Origin::Copied }
    }

    /// A norm of the model's width.
    pub fn norm(&mut self, stem: &str, source: &str) -> Result<Normalization<B>> {
        self.norm_of_runs(stem, source, 1, self.outline.width)
    }

    /// Normalises the model's streams one by one, each with weights of its own.
    pub fn norm_of_streams(&mut self, stem: &str, source: &str) -> Result<Normalization<B>> {
        let Outline { streams, width, .. } = *self.outline;
        let whole = self.norm_of_runs(stem, source, 1, streams * width)?;
        Ok(Normalization { norm: self.norm_over(width), ..whole })
    }

    /// Normalises `runs` runs of a row, such as heads, one by one and all with the same weight.
    pub fn norm_of_runs(
        &mut self,
        stem: &str,
        source: &str,
        runs: usize,
        width: usize,
    ) -> Result<Normalization<B>> {
        let values = self.values(&weight_of(stem), &weight_of(source), &[width], self.norm_origin())?;
        let weight = self.upload(&values.repeat(runs), runs * width)?;
        Ok(Normalization { name: self.scope.name(&weight_of(stem)), weight, norm: self.norm_over(width) })
    }
}
