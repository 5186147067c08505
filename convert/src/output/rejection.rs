//! Where an output goes that has failed. A folder that is made to be uploaded must not show it.

use std::fs;
use std::path::{Path, PathBuf};

use denforge_formats::{Error, Result, file};

use super::layout::with_suffix;
use super::{Destination, Layout};
use crate::disk::folder_of;

const SUFFIX: &str = ".rejected";
/// Hugging Face's clients upload nothing that lies under `.cache/huggingface`.
const NEVER_UPLOADED: &str = ".cache/huggingface/denforge";

#[derive(Default)]
pub struct Rejection {
    /// Beside the output, or beside its folder if that is for upload.
    outside: Vec<PathBuf>,
    /// That folder, and names within it for when nothing can leave it.
    inside: Option<(PathBuf, Vec<PathBuf>)>,
}

impl Rejection {
    pub fn new(layout: &dyn Layout, destination: &Destination) -> Self {
        let path = &destination.path;
        let Some(folder) = &destination.upload_folder else {
            return Self { outside: free_paths(layout, destination, path), inside: None };
        };
        let beside = |place: &Path| {
            let name = path.file_name().filter(|_| path != folder);
            let start = name.map_or_else(|| place.to_owned(), |name| with_suffix(place, SUFFIX).join(name));
            free_paths(layout, destination, &start)
        };
        Self { outside: beside(folder), inside: Some((folder.clone(), beside(&folder.join(NEVER_UPLOADED)))) }
    }

    /// Makes their folder.
    pub fn paths(self) -> Result<Vec<PathBuf>> {
        let paths = match self.inside {
            Some((folder, paths)) if !can_move_out_of(&folder) => paths,
            _ => self.outside,
        };
        fs::create_dir_all(folder_of(&paths[0])).map_err(|error| Error::writing(&paths[0], &error))?;
        Ok(paths)
    }
}

/// The first names that are free. `--force` frees those of an older file.
fn free_paths(layout: &dyn Layout, destination: &Destination, start: &Path) -> Vec<PathBuf> {
    let claims = &destination.claims;
    let is_free = |path: &PathBuf| {
        let is_spare = claims.is_forced() && path.is_file() && !claims.is_input(path);
        (is_spare || !file::is_present(path)) && !claims.is_output(path)
    };
    let mut paths = layout.paths_with_suffix(start, SUFFIX);
    let mut number = 1;
    while !paths.iter().all(is_free) {
        number += 1;
        paths = layout.paths_with_suffix(start, &format!(".{number}{SUFFIX}"));
    }
    paths
}

/// Not if it is `.`, a volume of its own, or in a folder of someone else's. Only trying shows the last two.
fn can_move_out_of(folder: &Path) -> bool {
    let probe = |parent: &Path| tempfile::Builder::new().prefix(".denforge-").tempdir_in(parent);
    let try_it = || fs::rename(probe(folder)?.path(), probe(folder_of(folder))?.path().join("moved"));
    folder.file_name().is_some() && try_it().is_ok()
}
