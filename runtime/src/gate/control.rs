//! The control: the source, plainly rounded to a file's types. It shows what those types cost on this model.

use std::collections::HashMap;

use denforge_archs::{Architecture, Role};
use denforge_formats::{Result, RowTable, Source, Tensor};

use super::precision::unrounded;
use super::rows::{ChannelScales, Original};
use super::tensors::{Compared, Comparison};
use crate::Model;
use crate::sweep::{self, Network};

/// What a file's maker did to a tensor before rounding it.
pub enum Fold {
    /// One for each part.
    Rescaled(Vec<ChannelScales>),
    /// A vector, which the file holds unrounded.
    Replaced,
}

/// By the tensor's name.
pub type Folds = HashMap<String, Fold>;

/// Makes each stage's weights when the stage is loaded.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub reference: &'a Model,
    pub candidate: &'a Model,
    pub comparison: &'a Comparison,
    pub folds: &'a Folds,
    /// If not, it shows what the folds alone do.
    pub rounds: bool,
}

impl Control<'_> {
    /// Whether it would be the source itself.
    pub fn is_exact(&self) -> bool {
        self.comparison.tensors.iter().all(Compared::is_exact)
    }

    /// It gets the activations that the file's does.
    fn part(&self, compared: &Compared, index: usize) -> Result<Tensor> {
        Ok(self.weights(compared, index)?.with_mark(self.candidate.mark(&compared.spec.name)?))
    }

    fn weights(&self, compared: &Compared, index: usize) -> Result<Tensor> {
        let spec = &compared.spec;
        let scales = match self.folds.get(&spec.name) {
            Some(Fold::Replaced) => return self.candidate.part(spec, index),
            Some(Fold::Rescaled(scales)) => Some(&scales[index]),
            None => None,
        };
        // At 8 bits the file's own is plain rounding, as its check has shown, and it takes no memory.
        let is_plain_table = matches!(spec.role, Role::Embedding | Role::Head)
            && compared.precision.encoding.bits() >= 8.0
            && compared.fault(self.comparison.rounding).is_none();
        if self.rounds && is_plain_table && scales.is_none() {
            return self.candidate.part(spec, index);
        }
        let tensor = compared.source_part(self.reference, index)?;
        let is_rounded = self.rounds && !compared.is_exact() && !compared.precision.encoding.is_integer();
        let original = Original { tensor: &tensor, scales };
        let made = match scales {
            _ if is_rounded => compared.precision.round(&original)?,
            Some(_) => unrounded(&original)?,
            None => return Ok(tensor),
        };
        tensor.release();
        Ok(made)
    }

    fn compared(&self, name: &str) -> Option<&Compared> {
        self.comparison.tensors.iter().find(|tensor| tensor.spec.name == name)
    }
}

impl Source for Control<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.compared(name) {
            Some(compared) if compared.parts.len() == 1 => self.part(compared, 0),
            _ => self.reference.tensor(name),
        }
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        let Some(compared) = self.compared(name) else { return self.reference.matrices(name) };
        (0..compared.parts.len()).map(|index| self.part(compared, index)).collect()
    }

    /// It is too large to round again. The check of the tensors shows whether the file's is plain rounding.
    fn table(&self, name: &str) -> Result<RowTable> {
        if self.rounds { self.candidate.table(name) } else { self.reference.table(name) }
    }
}

impl Network for Control<'_> {
    fn model(&self) -> &Model {
        self.reference
    }

    fn architecture(&self, stage: usize) -> &Architecture {
        // The file may store a head that the source ties.
        let is_head = stage as u64 == sweep::steps_per_token(self.reference);
        if is_head { &self.candidate.arch } else { &self.reference.arch }
    }

    fn release(&self, stage: usize) {
        self.reference.release_stage(stage);
        self.candidate.release_stage(stage);
    }
}
