//! Folders of Hugging Face's cache, given as paths: `models--org--name/snapshots/<commit>`.

use std::path::{Path, PathBuf};

use denforge_formats::{Result, bail, file};

use super::is_commit;

/// The snapshot that a repository's folder stands for. `None` for any other path.
pub fn snapshot_in(folder: &Path) -> Result<Option<PathBuf>> {
    let snapshots = folder.join("snapshots");
    if !snapshots.is_dir() || file::is_present(&folder.join("config.json")) {
        return Ok(None);
    }
    let main = std::fs::read_to_string(folder.join("refs/main")).unwrap_or_default();
    let commits: Vec<String> =
        file::names_in(&snapshots).into_iter().filter(|name| !name.starts_with('.')).collect();
    match (commits.iter().find(|commit| *commit == main.trim()), &commits[..]) {
        (Some(commit), _) | (None, [commit]) => Ok(Some(snapshots.join(commit))),
        _ => bail!(
            "{}: has {} snapshots, and none is main; name the folder of one",
            folder.display(),
            commits.len()
        ),
    }
}

/// The id and the commit of a snapshot's folder.
pub fn origin_of(snapshot: &Path) -> Option<(String, String)> {
    let mut names = snapshot.iter().rev().map(|name| name.to_str());
    let commit = names.next()??;
    let kind = names.next()??;
    let repository = names.next()??;
    let id = repository.strip_prefix("models--")?.replacen("--", "/", 1);
    (kind == "snapshots" && is_commit(commit)).then(|| (id, commit.to_owned()))
}
