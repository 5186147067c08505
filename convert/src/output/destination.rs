//! Where an output goes, and moving it there once it is whole.

use std::fs;
use std::path::{Path, PathBuf};

use denforge_formats::{Error, Result, companion_path, file, shards};
use denforge_runtime::Progress;

use super::{Format, Layout};
use crate::disk::{self, Claims, folder_of};
use crate::work::WorkFolder;

/// Set while files are moved into place, when some of them may be there already.
const MOVING: &str = "moving";

/// A model's name on disk, claimed before any long work.
pub struct Destination {
    pub path: PathBuf,
    claims: Claims,
    /// Whether what stands under this name may go.
    replaces: bool,
    /// Whether it is meant to stand for a stopped job of the same name, whose work then goes too.
    supersedes: bool,
    /// Files that are edited in place, whatever their names.
    originals: Vec<PathBuf>,
}

impl Destination {
    /// A dry run may name an output that exists.
    pub fn claim(path: &Path, format: Format, mut claims: Claims, is_dry_run: bool) -> Result<Self> {
        let was_moving = WorkFolder::files_for(path).recall(MOVING) == Some(true);
        let replaces = claims.is_forced() || is_dry_run || was_moving;
        let mut names = vec![path.to_owned()];
        match format {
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
        Ok(Self { path: path.to_owned(), claims, replaces, supersedes: true, originals: Vec::new() })
    }

    /// For new versions of these files, which are one model.
    pub fn in_place_of(files: &[PathBuf]) -> Self {
        let claims = Claims::new(true);
        Self { path: files[0].clone(), claims, replaces: true, supersedes: false, originals: files.to_vec() }
    }

    /// For a command that must leave a stopped job's work alone.
    pub fn sparing_stopped_jobs(self) -> Self {
        Self { supersedes: false, ..self }
    }

    /// Shards have names of their own, which only the layout knows.
    pub(super) fn check(&self, layout: &dyn Layout) -> Result<()> {
        let mut claims = self.claims.clone();
        let paths = layout.paths(&self.path);
        paths.iter().filter(|path| !self.claims.is_output(path)).try_for_each(|path| claims.write(path))
    }

    /// The first free names for a file that has failed. `--force` frees those of an older one.
    fn rejected_paths(&self, layout: &dyn Layout) -> Vec<PathBuf> {
        let is_free = |path: &PathBuf| {
            let is_spare = self.claims.is_forced() && path.is_file() && !self.claims.is_input(path);
            (is_spare || !file::is_present(path)) && !self.claims.is_output(path)
        };
        let mut paths = layout.paths_with_suffix(&self.path, ".rejected");
        let mut number = 1;
        while !paths.iter().all(is_free) {
            number += 1;
            paths = layout.paths_with_suffix(&self.path, &format!(".{number}.rejected"));
        }
        paths
    }
}

/// An output that is whole but still hidden.
pub struct Written<'a> {
    pending: Vec<PathBuf>,
    if_passed: Vec<PathBuf>,
    if_failed: Vec<PathBuf>,
    destination: &'a Destination,
    work: &'a WorkFolder<'a>,
}

impl<'a> Written<'a> {
    pub(super) fn new(
        layout: &dyn Layout,
        pending: &Path,
        destination: &'a Destination,
        work: &'a WorkFolder,
    ) -> Self {
        let originals = Some(destination.originals.clone()).filter(|files| !files.is_empty());
        Self {
            pending: layout.paths(pending),
            if_passed: originals.unwrap_or_else(|| layout.paths(&destination.path)),
            if_failed: destination.rejected_paths(layout),
            destination,
            work,
        }
    }

    pub(super) fn single(pending: PathBuf, destination: &'a Destination, work: &'a WorkFolder) -> Self {
        let if_passed = vec![destination.path.clone()];
        Self { pending: vec![pending], if_failed: if_passed.clone(), if_passed, destination, work }
    }

    pub fn path(&self) -> &Path {
        &self.pending[0]
    }

    /// Older shards, or an older single file, that the new files do not replace by name.
    fn left_over(&self) -> Vec<PathBuf> {
        let Destination { path, claims, .. } = self.destination;
        let mut older = shards::existing(path);
        older.retain(|older| older.is_file() && claims.is_output(older) && !self.if_passed.contains(older));
        older
    }

    /// Moves each file to its place, the first last. Gives the path to open.
    pub fn keep(self, passed: bool, progress: &dyn Progress) -> Result<PathBuf> {
        let destination = self.destination;
        let paths = if passed { &self.if_passed } else { &self.if_failed };
        let left_over = if passed && destination.replaces { self.left_over() } else { Vec::new() };
        let replaced: Vec<&PathBuf> =
            paths.iter().filter(|path| path.is_symlink() || path.is_file()).collect();
        if let Some(path) = replaced.first().filter(|_| !destination.replaces) {
            return Err(Error::environment(format!(
                "{}: has appeared while this job ran; move it, or add --force",
                path.display()
            )));
        }
        for path in &replaced {
            if let Ok(target) = path.read_link() {
                progress.warn(&format!(
                    "{} was a link to {}; the link is replaced by a file, and its target is unchanged",
                    path.display(),
                    target.display()
                ));
            }
        }
        // What is about to go must not be the only copy that a power cut would spare.
        let must_flush = !replaced.is_empty() || !left_over.is_empty() || self.work.is_costly();
        for (new, path) in self.pending.iter().zip(paths) {
            let failed = |error| Error::writing(path, &error);
            if must_flush {
                disk::flush(new).map_err(failed)?;
            }
            if destination.originals.contains(path) {
                let status = path.metadata().map_err(failed)?;
                fs::set_permissions(new, status.permissions()).map_err(failed)?;
            }
        }
        self.work.files.remember(MOVING, &true)?;
        self.work.hand_over(passed && destination.supersedes, || {
            if paths.len() > 1 && destination.originals.is_empty() {
                // Or else an older first file would open with some of the new ones.
                let _ = fs::remove_file(&paths[0]);
            }
            self.pending.iter().zip(paths).rev().try_for_each(|(from, to)| disk::rename(from, to))?;
            if must_flush {
                disk::flush_names(folder_of(&paths[0]));
            }
            left_over
                .iter()
                .try_for_each(|path| fs::remove_file(path).map_err(|error| Error::writing(path, &error)))
        })?;
        Ok(paths[0].clone())
    }
}
