//! The source, with some tensors in place of its own.

use std::collections::HashMap;

use denforge_archs::TensorSpec;
use denforge_formats::{Result, Source, Tensor};
use denforge_runtime::{Model, Progress};

use crate::encode::encode_in;
use crate::{Choice, WorkFiles};

const MIN_SPILLED_BYTES: usize = 1 << 20;

pub struct Overlay<'a> {
    pub model: &'a Model,
    /// Each tensor's parts.
    pub finished: HashMap<String, Vec<Tensor>>,
}

impl Overlay<'_> {
    /// Puts a tensor in place, rounded without data. Given work files, a large one lies on disk.
    pub fn encode(
        &mut self,
        spec: &TensorSpec,
        choice: &Choice,
        progress: &dyn Progress,
        work_files: Option<&WorkFiles>,
    ) -> Result<()> {
        encode_in(self.model, spec, &[None], choice, None, progress, &mut |name, part| {
            let work_files =
                work_files.filter(|_| part.data().len() >= MIN_SPILLED_BYTES && !choice.is_copy());
            let part = work_files.map_or_else(|| Ok(part.clone()), |work_files| work_files.spill(part))?;
            self.finished.entry(name.to_owned()).or_default().push(part);
            Ok(())
        })
    }
}

impl Source for Overlay<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.finished.get(name).map_or_else(|| self.model.tensor(name), |parts| Ok(parts[0].clone()))
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        self.finished.get(name).cloned().map_or_else(|| self.model.matrices(name), Ok)
    }
}
