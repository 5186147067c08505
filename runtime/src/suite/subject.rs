//! A model on a device, as a gate runs it.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Result, Source, Tensor};
use denforge_kernels::{Backend, KvFormat, Placement};

use crate::{Model, Session};

pub struct Subject<'a, B> {
    pub backend: B,
    pub model: &'a Model,
    has_damaged_weights: bool,
}

impl<'a, B: Backend> Subject<'a, B> {
    pub fn new(backend: B, model: &'a Model) -> Self {
        Self { backend, model, has_damaged_weights: false }
    }

    pub fn kv(&self) -> KvFormat {
        self.backend.placement().kv
    }

    pub fn with_kv(&self, kv: KvFormat) -> Self {
        Self { backend: self.backend.with_placement(Placement { kv, ..self.backend.placement() }), ..*self }
    }

    pub fn with_exact_cache(&self) -> Self {
        self.with_kv(KvFormat::default())
    }

    pub(super) fn with_damaged_cache(&self) -> Self {
        self.with_kv(KvFormat { damaged: true, ..self.kv() })
    }

    /// In a copy of the first block's matrices, the rows are reversed. The file is left alone.
    pub(super) fn with_damaged_weights(&self) -> Self {
        Self { has_damaged_weights: true, ..self.with_kv(self.kv()) }
    }

    pub(super) fn load(&self) -> Result<Session<'_, B>> {
        Session::load_from(&self.backend, self.model, self)
    }
}

impl<B: Backend> Source for Subject<'_, B> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let is_hit = |spec: &TensorSpec| matches!(spec.role, Role::Linear { .. }) && spec.block() == Some(0);
        let tensor = self.model.tensor(name)?;
        if !self.has_damaged_weights || !self.model.spec(name).is_some_and(is_hit) {
            return Ok(tensor);
        }
        Ok(tensor.reordered(|row| tensor.shape()[0] - 1 - row))
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        self.model.matrices(name)
    }
}
