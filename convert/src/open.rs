//! Opens a source, with the tokenizer that `--tokenizer` names.

use std::path::Path;

use denforge_formats::Result;
use denforge_runtime::{Model, Progress};

use crate::Located;

impl Located {
    pub fn open_with(&self, tokenizer: Option<&Path>, progress: &dyn Progress) -> Result<Model> {
        let model = self.open()?;
        model
            .shards()
            .and_then(|shards| shards.passed_over(&self.path))
            .inspect(|warning| progress.warn(warning));
        match tokenizer {
            Some(source) => model.with_tokenizer(&Self::find_tokenizer(source, progress)?.path),
            None => Ok(model),
        }
    }

    /// For a second model, which takes `tokenizer` only if it has none.
    pub fn open_beside(&self, tokenizer: Option<&Path>, progress: &dyn Progress) -> Result<Model> {
        let model = self.open()?;
        if model.has_tokenizer() { Ok(model) } else { self.open_with(tokenizer, progress) }
    }
}
