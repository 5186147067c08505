//! Finds the model that an adapter was trained on.

use std::path::{Path, PathBuf};

use denforge_archs::{ADAPTER_CONFIG_FILE, AdapterConfig, Architecture};
use denforge_formats::safetensors::WeightFiles;
use denforge_formats::{Context, Result, bail, ensure, file, invalid};
use denforge_runtime::Progress;

use super::Located;
use super::hub::{HubName, Need, Repository, snapshot_in};

/// Where a base is.
enum Base {
    /// As the user typed it.
    Argument(PathBuf),
    Folder(PathBuf),
    Hub(Repository),
}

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
        if !config.unknown_keys.is_empty() {
            progress.warn(&format!(
                "{}: denforge does not know {} in its {ADAPTER_CONFIG_FILE}, and takes that as switched off",
                self.name,
                config.unknown_keys.join(" and ")
            ));
        }
        let source = match named {
            Some(named) => Base::Argument(named.to_owned()),
            None => self.recorded_base(&config)?,
        };
        let find = || {
            let base = match source {
                Base::Argument(source) => Self::with(&source, need, false, progress)?,
                Base::Folder(folder) => Self::on_disk(&folder)?,
                Base::Hub(repository) => Self::from_hub(repository, need, progress)?,
            };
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

    /// Never depends on the current folder, which need not be the one where the adapter was trained.
    fn recorded_base(&self, config: &AdapterConfig) -> Result<Base> {
        let folder = self.path.display();
        let local = config.base.as_deref().map_or_else(Vec::new, |name| self.models_named(name));
        // Trainers leave an adapter beside the weights that it is for, and also beside those it was merged into.
        let is_ambiguous = !self.is_id
            && WeightFiles::in_folder(&self.path).is_ok()
            && !local.iter().any(|base| self.is_at(base));
        ensure!(
            !is_ambiguous,
            "{folder}: has both an adapter and a whole model; to merge the two, add --base {folder}, and if they \
             are merged already, move {ADAPTER_CONFIG_FILE} away"
        );
        let Some(name) = &config.base else {
            bail!("{folder}: its {ADAPTER_CONFIG_FILE} names no base; name one with --base SRC");
        };
        let revision = config.revision.as_ref().map_or(String::new(), |revision| format!("@{revision}"));
        let id = HubName::parse(&format!("{name}{revision}")).filter(|id| id.choice.is_none());
        match &local[..] {
            [] => id.map(|id| Base::Hub(Repository::new(id, false))).ok_or_else(|| {
                invalid!(
                    "the base of {}: {name} is no Hugging Face id, and no model has that path from the adapter's \
                     folder or one above it; name the base with --base SRC",
                    self.name
                )
            }),
            [base] => Ok(Base::Folder(base.clone())),
            [first, second, ..] => bail!(
                "the base of {}: {name} may mean {} or {}; name one with --base SRC",
                self.name,
                first.display(),
                second.display()
            ),
        }
    }

    /// PEFT records a path as it was typed, which was most likely in a folder that has the adapter below it.
    fn models_named(&self, name: &str) -> Vec<PathBuf> {
        let own = self.path.canonicalize().unwrap_or_default();
        // What lies around the hub's cache has nothing to do with the training.
        let starts = own.ancestors().take(if self.revision.is_some() { 1 } else { usize::MAX });
        let mut found: Vec<PathBuf> = Vec::new();
        for path in starts.map(|start| start.join(name)) {
            let is_model =
                file::is_present(&path.join("config.json")) || matches!(snapshot_in(&path), Ok(Some(_)));
            let is_same = |other: &PathBuf| same_file::is_same_file(other, &path).unwrap_or(false);
            if is_model && !found.iter().any(is_same) {
                found.push(path);
            }
        }
        found
    }
}
