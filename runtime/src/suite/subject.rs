//! A model on a device, as a gate runs it.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Result, RowTable, Source, Tensor};
use denforge_kernels::{Backend, KvFormat, Placement};
use serde::Serialize;

use crate::session::PREFILL_TOKENS;
use crate::{Model, Sequence, Session};

/// What is spoiled on purpose, in memory, to show that a gate notices. The file is left alone.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Damage {
    None,
    /// The rows of the first block's matrices are reversed.
    Weights,
    /// Once a piece of text has been read, its entries are overwritten with those of a wrong one.
    Cache,
}

pub struct Subject<'a, B> {
    pub backend: B,
    pub model: &'a Model,
    damage: Damage,
}

impl<'a, B: Backend> Subject<'a, B> {
    pub fn new(backend: B, model: &'a Model) -> Self {
        Self { backend, model, damage: Damage::None }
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

    pub(super) fn with_damage(&self, damage: Damage) -> Self {
        Self { damage, ..self.with_kv(self.kv()) }
    }

    /// How many of a text's tokens to [read](Self::read) at once. Damage to the cache shows only in later pieces.
    pub(super) fn piece_tokens(&self, length: usize) -> usize {
        if self.damage == Damage::Cache { length.div_ceil(8).min(PREFILL_TOKENS) } else { PREFILL_TOKENS }
    }

    /// As [`Session::read`], but for the damage.
    pub(super) fn read(
        &self,
        session: &Session<B>,
        sequence: &mut Sequence<B>,
        piece: &[u32],
    ) -> Result<B::Buf> {
        if self.damage != Damage::Cache {
            return session.read(sequence, piece);
        }
        let start = session.mark(sequence)?;
        let hidden = session.read(sequence, piece)?;
        session.rewind(sequence, &start)?;
        session.read(sequence, &vec![piece[0]; piece.len()])?;
        Ok(hidden)
    }

    pub(super) fn load(&self) -> Result<Session<'_, B>> {
        Session::load_from(&self.backend, self.model, self)
    }
}

impl<B: Backend> Source for Subject<'_, B> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let is_hit = |spec: &TensorSpec| matches!(spec.role, Role::Linear { .. }) && spec.block() == Some(0);
        let tensor = self.model.tensor(name)?;
        if self.damage != Damage::Weights || !self.model.spec(name).is_some_and(is_hit) {
            return Ok(tensor);
        }
        Ok(tensor.reordered(|row| tensor.shape()[0] - 1 - row))
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        self.model.matrices(name)
    }

    fn table(&self, name: &str) -> Result<RowTable> {
        self.model.table(name)
    }
}
