//! The source, with some tensors in place of its own.

use std::collections::HashMap;

use denforge_archs::TensorSpec;
use denforge_formats::{Result, Source, Tensor};
use denforge_runtime::{Model, Progress};

use crate::{Choice, encode_parts};

pub struct Overlay<'a> {
    pub model: &'a Model,
    /// Each tensor's parts.
    pub finished: HashMap<String, Vec<Tensor>>,
}

impl Overlay<'_> {
    /// Puts a tensor in place, rounded without data.
    pub fn encode(&mut self, spec: &TensorSpec, choice: &Choice, progress: &dyn Progress) -> Result<()> {
        encode_parts(self.model, spec, choice, None, progress, &mut |name, part| {
            self.finished.entry(name.to_owned()).or_default().push(part.clone());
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
