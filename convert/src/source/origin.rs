//! The source that a quantized file names, and the reference that `--reference auto` takes for it.

use std::path::{Path, PathBuf};

use denforge_formats::{Container, Metadata, Result, file};
use denforge_runtime::Progress;
use denforge_runtime::gate::Pack;
use serde::Serialize;

use super::Located;
use super::card::{BASE_KEY, HUB, RELATION_KEY, REVISION_KEY, SOURCE_KEY, is_hub_id};
use super::hub::{Choice, HubName, Need, Repository};
use crate::disk::folder_of;

/// Other tools name the repository that they converted by one of the last two.
const SOURCE_KEYS: [&str; 3] =
    [SOURCE_KEY, "general.source.repo_url", "general.source.huggingface.repository"];

/// The repository that a file says it was quantized from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NamedSource {
    /// Its id on the hub, with any revision after an `@`.
    pub name: String,
    /// What its weights take in 16 bits.
    pub bytes: u64,
}

fn hub_id(text: &str) -> Option<String> {
    let id = text.strip_prefix(HUB).unwrap_or(text);
    is_hub_id(id).then(|| id.to_owned())
}

/// The repository that a file is quantized from, or else those that its source was made from.
pub fn lineage(keys: &Metadata) -> (Vec<String>, &'static str) {
    let id = |key: &str| hub_id(keys.get(key).ok()??);
    if let Some(source) = SOURCE_KEYS.into_iter().find_map(id) {
        return (vec![source], "quantized");
    }
    if let Some(base) = id(BASE_KEY) {
        return (vec![base], "finetune");
    }
    let is_parent = |key: &&str| key.starts_with("general.base_model.") && key.ends_with(".repo_url");
    let parents: Vec<String> = keys.iter().map(|(key, _)| key).filter(is_parent).filter_map(id).collect();
    // Those who publish quantizations name the model that they quantized as the base.
    let is_quantization = [RELATION_KEY, "general.quantized_by"].iter().any(|key| keys.value(key).is_some());
    let relation = match parents.len() {
        2.. => "merge",
        _ if is_quantization => "quantized",
        _ => "finetune",
    };
    (parents, relation)
}

impl NamedSource {
    /// `None` where the file names only what its source was made from, which would be the wrong reference.
    pub fn of(path: &Path) -> Option<Self> {
        let file = Container::open(path).ok()?;
        let (ids, "quantized") = lineage(&file.metadata) else { return None };
        let id = ids.into_iter().next()?;
        let revision = file.metadata.get::<&str>(REVISION_KEY).ok().flatten();
        let name = revision.map_or(id.clone(), |revision| format!("{id}@{revision}"));
        let weights: usize = file.tensors.values().map(|tensor| tensor.rows() * tensor.columns()).sum();
        HubName::parse(&name)
            .is_some_and(|name| name.choice.is_none())
            .then(|| Self { name, bytes: 2 * weights as u64 })
    }
}

/// The one whose name starts the file's, as a ladder's does, or else the only one.
fn pack_for(file: &Path, packs: Vec<String>, takes_any: bool) -> Option<String> {
    let name = file.file_name()?.to_string_lossy();
    let stem = |pack: &String| Path::new(pack).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let own = packs.iter().filter(|pack| name.starts_with(&(stem(pack) + "-"))).max_by_key(|pack| pack.len());
    own.or(packs.first().filter(|_| takes_any && packs.len() == 1)).cloned()
}

pub fn pack_beside(path: &Path) -> Option<PathBuf> {
    let folder = folder_of(path);
    let packs = file::names_in(folder).into_iter().filter(|name| Pack::has_name(name)).collect();
    pack_for(path, packs, false).map(|name| folder.join(name))
}

impl Located {
    /// The reference pack in its repository, or beside it on the disk.
    pub(crate) fn pack(&self, progress: &dyn Progress) -> Result<Option<PathBuf>> {
        let Some(revision) = self.revision.clone().filter(|_| self.is_id) else {
            return Ok(pack_beside(&self.path));
        };
        let repository = |choice| {
            Repository::new(HubName { id: self.name.clone(), revision: revision.clone(), choice }, false)
        };
        let Some(name) = pack_for(&self.path, repository(None).packs(progress)?, true) else {
            return Ok(None);
        };
        Ok(Some(repository(Some(Choice::File(name))).fetch(Need::Everything, progress)?.path))
    }

    /// The source that it names, which is always taken from the hub.
    pub(crate) fn named_source(&self, progress: &dyn Progress) -> Result<Option<Self>> {
        let Some(source) = NamedSource::of(&self.path) else { return Ok(None) };
        Self::find(Path::new(&format!("hf://{}", source.name)), progress).map(Some)
    }
}
