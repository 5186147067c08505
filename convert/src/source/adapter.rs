//! Finds the model that an adapter was trained on.

use std::path::{Path, PathBuf};

use denforge_archs::{ADAPTER_CONFIG_FILE, AdapterConfig, Architecture};
use denforge_formats::safetensors::WeightFiles;
use denforge_formats::{Context, Result, ensure, file, invalid};
use denforge_runtime::Progress;

use super::Located;
use super::hub::Need;

impl Located {
    /// `named` is the user's choice.
    pub(super) fn with_base(
        mut self,
        named: Option<&Path>,
        need: Need,
        progress: &dyn Progress,
    ) -> Result<Self> {
        if !AdapterConfig::is_in(&self.path) {
            ensure!(
                named.is_none(),
                "{}: has no {ADAPTER_CONFIG_FILE}; leave out --base",
                self.path.display()
            );
            return Ok(self);
        }
        let config = AdapterConfig::read(&self.path)?;
        let source = named.map_or_else(|| self.recorded_base(&config), |named| Ok(named.to_owned()))?;
        let find = || {
            let base = Self::with(&source, need, false, progress)?;
            ensure!(base.path.is_dir(), "{}: is not a checkpoint's folder", base.path.display());
            WeightFiles::in_folder(&base.path)?;
            let config = base.path.join("config.json");
            Architecture::recognise(&file::read_json(&config)?).within(config.display())?;
            Ok(base)
        };
        let base = find().within(format!("the base of {}", self.name)).remedy("--base SRC names another")?;
        if AdapterConfig::is_in(&base.path) && !self.is_at(&base.path) {
            progress.warn(&format!("{}: has an adapter of its own, which is left out", base.name));
        }
        self.base = Some(Box::new(base));
        Ok(self)
    }

    fn is_at(&self, path: &Path) -> bool {
        same_file::is_same_file(&self.path, path).unwrap_or(false)
    }

    fn recorded_base(&self, config: &AdapterConfig) -> Result<PathBuf> {
        let folder = self.path.display();
        let name = config.base.as_deref();
        let base = name.map(|name| {
            // PEFT records a path as it was typed, which may have been in another folder.
            let beside = [self.path.join(name), self.path.join("..").join(name)];
            let local = [PathBuf::from(name)].into_iter().chain(beside).find(|path| path.is_dir());
            let revision = config.revision.as_ref().map_or(String::new(), |revision| format!("@{revision}"));
            local.unwrap_or_else(|| format!("{name}{revision}").into())
        });
        // Trainers leave an adapter beside the weights that it is for, and also beside those it was merged into.
        let is_ambiguous = !self.is_id
            && WeightFiles::in_folder(&self.path).is_ok()
            && !base.as_ref().is_some_and(|base| self.is_at(base));
        ensure!(
            !is_ambiguous,
            "{folder}: has both an adapter and a whole model; to merge the two, add --base {folder}, and if they \
             are merged already, move {ADAPTER_CONFIG_FILE} away"
        );
        base.ok_or_else(|| {
            invalid!("{folder}: its {ADAPTER_CONFIG_FILE} names no base; name one with --base SRC")
        })
    }
}
