//! The source, with some tensors in place of its own.

use std::collections::HashMap;

use denforge_formats::{Result, Source, Tensor};
use denforge_runtime::Model;

pub struct Overlay<'a> {
    pub model: &'a Model,
    /// Each tensor's parts.
    pub finished: HashMap<String, Vec<Tensor>>,
}

impl Source for Overlay<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.finished.get(name).map_or_else(|| self.model.tensor(name), |parts| Ok(parts[0].clone()))
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        self.finished.get(name).cloned().map_or_else(|| self.model.matrices(name), Ok)
    }
}
