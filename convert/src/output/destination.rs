//! Where an output goes.

use std::path::{Path, PathBuf};

use denforge_formats::{Result, companion_path, shards};

use super::{Format, Layout};
use crate::disk::Claims;
use crate::work::WorkFolder;

/// Set while files are moved into place, when some of them may be there already.
pub(super) const MOVING: &str = "moving";

/// A model's name on disk, claimed before any long work.
pub struct Destination {
    pub path: PathBuf,
    pub(super) claims: Claims,
    /// Whether what stands under this name may go.
    pub(super) replaces: bool,
    /// Whether it is meant to stand for a stopped job of the same name, whose work then goes too.
    pub(super) supersedes: bool,
    /// Files that are edited in place, whatever their names.
    pub(super) originals: Vec<PathBuf>,
    /// The folder that it goes into, or that it fills, if that is to be uploaded as a whole.
    pub(super) upload_folder: Option<PathBuf>,
}

impl Destination {
    /// A dry run may name an output that exists.
    pub fn claim(path: &Path, format: Format, mut claims: Claims, is_dry_run: bool) -> Result<Self> {
        let was_moving = WorkFolder::files_for(path).recall(MOVING) == Some(true);
        let is_export = format == Format::CompressedTensors;
        let replaces = was_moving || (!is_export && (claims.is_forced() || is_dry_run));
        let mut names = vec![path.to_owned()];
        match format {
            Format::CompressedTensors if was_moving => names.clear(),
            Format::CompressedTensors => claims.write_folder(&names.remove(0))?,
            Format::DenCompat => names.push(companion_path(path)),
            // One name stands for one model, in however many shards. Those that are read stay.
            Format::Gguf => {
                let older = shards::existing(path).into_iter();
                names.extend(older.filter(|older| older != path && !claims.is_input(older)));
            }
            Format::Den => {}
        }
        for name in names {
            if replaces { claims.write_over(&name) } else { claims.write(&name) }?;
        }
        let path = path.to_owned();
        let upload_folder = (is_export && path.is_dir()).then(|| path.clone());
        Ok(Self { path, claims, replaces, supersedes: true, originals: Vec::new(), upload_folder })
    }

    /// For new versions of these files, which are one model.
    pub fn in_place_of(files: &[PathBuf]) -> Self {
        Self {
            path: files[0].clone(),
            claims: Claims::new(true),
            replaces: true,
            supersedes: false,
            originals: files.to_vec(),
            upload_folder: None,
        }
    }

    /// For a command that must leave a stopped job's work alone.
    pub fn sparing_stopped_jobs(self) -> Self {
        Self { supersedes: false, ..self }
    }

    /// For one file of a ladder's folder.
    pub fn in_upload_folder(self, folder: Option<&Path>) -> Self {
        Self { upload_folder: folder.map(Path::to_owned).or(self.upload_folder), ..self }
    }

    /// Shards have names of their own, which only the layout knows.
    pub(super) fn check(&self, layout: &dyn Layout) -> Result<()> {
        let mut claims = self.claims.clone();
        let paths = layout.paths(&self.path);
        let mut unclaimed = paths.iter().filter(|path| **path != self.path && !self.claims.is_output(path));
        unclaimed.try_for_each(|path| claims.write(path))
    }
}
