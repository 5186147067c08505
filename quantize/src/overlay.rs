//! The source, with some tensors in place of its own.

use std::collections::HashMap;

use denforge_archs::TensorSpec;
use denforge_formats::{Encoding, Result, RowTable, Source, Tensor};
use denforge_runtime::sweep::Network;
use denforge_runtime::{Model, Progress};

use crate::encode::encode_in;
use crate::work_files::Spool;
use crate::{Choice, WorkFiles, encode};

const MIN_SPILLED_BYTES: usize = 1 << 20;

/// Each tensor's parts, by its name. A table is too large for that: it has one row, of the type that its rows
/// are rounded to as they are read.
pub type Replaced = HashMap<String, Vec<Tensor>>;

pub struct Overlay<'a> {
    pub model: &'a Model,
    pub finished: Replaced,
}

impl<'a> Overlay<'a> {
    pub fn of(model: &'a Model) -> Self {
        Self { model, finished: HashMap::new() }
    }

    /// Puts a tensor in place, rounded without data. A large one lies on disk.
    pub fn encode(
        &mut self,
        spec: &TensorSpec,
        choice: &Choice,
        progress: &dyn Progress,
        work_files: &WorkFiles,
    ) -> Result<()> {
        let is_view = choice.is_copy() && !self.model.is_copied(spec);
        let is_large = !is_view && choice.target.byte_len()? >= MIN_SPILLED_BYTES;
        let mut spool = is_large.then(|| work_files.spool()).transpose()?;
        let mut parts = Vec::new();
        encode_in(self.model, spec, &[None], choice, None, progress, &mut |_, part| {
            match &mut spool {
                Some(spool) => spool.push(part)?,
                None => parts.push(part.clone()),
            }
            progress.step(0)
        })?;
        self.finished.insert(spec.name.clone(), spool.map_or(Ok(parts), Spool::finish)?);
        Ok(())
    }
}

impl Network for Overlay<'_> {
    fn model(&self) -> &Model {
        self.model
    }

    fn release(&self, stage: usize) {
        for spec in self.model.specs.iter().filter(|spec| spec.stage == stage) {
            match self.finished.get(&spec.name) {
                Some(parts) => parts.iter().for_each(Tensor::release),
                None => self.model.release(spec),
            }
        }
    }
}

impl Source for Overlay<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.finished.get(name).map_or_else(|| self.model.tensor(name), |parts| Ok(parts[0].clone()))
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        self.finished.get(name).cloned().map_or_else(|| self.model.matrices(name), Ok)
    }

    fn table(&self, name: &str) -> Result<RowTable> {
        let table = self.model.table(name)?;
        let Some([sample]) = self.finished.get(name).map(Vec::as_slice) else { return Ok(table) };
        let choice = Choice::new(sample.info(name), Encoding::F32);
        Ok(table.changed(move |row| {
            if let Ok(rounded) =
                Tensor::from_f32(vec![1, row.len()], row).and_then(|row| encode(row, &choice))
            {
                rounded.decode_rows(0, row);
            }
        }))
    }
}
