//! Moves outputs into place once they are whole and have been judged.

use std::fs;
use std::path::{Path, PathBuf};

use denforge_formats::{Error, Result, file, shards};
use denforge_runtime::Progress;

use super::destination::MOVING;
use super::rejection::Rejection;
use super::{Destination, Layout};
use crate::disk::{self, folder_of};
use crate::work::WorkFolder;

/// An output that is whole but still hidden.
pub struct Written<'a> {
    pending: Vec<PathBuf>,
    if_passed: Vec<PathBuf>,
    if_failed: Rejection,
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
            if_failed: Rejection::new(layout, destination),
            destination,
            work,
        }
    }

    /// For a file that cannot fail.
    pub(super) fn single(pending: PathBuf, destination: &'a Destination, work: &'a WorkFolder) -> Self {
        let if_passed = vec![destination.path.clone()];
        Self { pending: vec![pending], if_passed, if_failed: Rejection::default(), destination, work }
    }

    pub fn path(&self) -> &Path {
        &self.pending[0]
    }

    /// Moves it into place, and gives the path to open.
    pub fn keep(self, passed: bool, progress: &dyn Progress) -> Result<PathBuf> {
        Ok(Self::keep_all([(self, passed)], progress)?.remove(0))
    }

    /// The same for all the outputs of a job. If one's name is taken, none is moved, so that the job can go on.
    pub fn keep_all(
        outputs: impl IntoIterator<Item = (Self, bool)>,
        progress: &dyn Progress,
    ) -> Result<Vec<PathBuf>> {
        let moves = outputs.into_iter().map(|(written, passed)| written.prepare(passed));
        let moves = moves.collect::<Result<Vec<_>>>()?;
        moves.iter().try_for_each(|each| each.check(progress))?;
        let folders: Vec<_> = moves.iter().map(|each| (each.work, each.supersedes)).collect();
        WorkFolder::hand_over(&folders, || moves.iter().try_for_each(Move::run))?;
        Ok(moves.iter().map(|each| each.to[0].clone()).collect())
    }

    /// Older shards, or an older single file, that the new files do not replace by name.
    fn left_over(&self) -> Vec<PathBuf> {
        let Destination { path, claims, .. } = self.destination;
        let mut older = shards::existing(path);
        older.retain(|older| older.is_file() && claims.is_output(older) && !self.if_passed.contains(older));
        older
    }

    fn prepare(self, passed: bool) -> Result<Move<'a>> {
        let Self { destination, work, .. } = self;
        let left_over = if passed && destination.replaces { self.left_over() } else { Vec::new() };
        let to = if passed { self.if_passed } else { self.if_failed.paths()? };
        // What is about to go must not be the only copy that a power cut would spare.
        let must_flush = to.iter().any(|path| path.is_file()) || !left_over.is_empty() || work.is_costly();
        for (new, path) in self.pending.iter().zip(&to) {
            let failed = |error| Error::writing(path, &error);
            if must_flush {
                disk::flush(new).map_err(failed)?;
            }
            if destination.originals.contains(path) {
                let status = path.metadata().map_err(failed)?;
                fs::set_permissions(new, status.permissions()).map_err(failed)?;
            }
        }
        let supersedes = passed && destination.supersedes;
        Ok(Move { from: self.pending, to, left_over, must_flush, supersedes, destination, work })
    }
}

/// One output's way into place.
struct Move<'a> {
    from: Vec<PathBuf>,
    to: Vec<PathBuf>,
    left_over: Vec<PathBuf>,
    must_flush: bool,
    supersedes: bool,
    destination: &'a Destination,
    work: &'a WorkFolder<'a>,
}

impl Move<'_> {
    /// Whether it is an export that goes into a folder that exists.
    fn fills_folder(&self) -> bool {
        self.from[0].is_dir() && self.to[0].is_dir()
    }

    fn check(&self, progress: &dyn Progress) -> Result<()> {
        let Destination { claims, replaces, .. } = self.destination;
        let taken =
            |path: &Path, problem: &str| Err(Error::environment(format!("{}: {problem}", path.display())));
        if self.fills_folder() {
            let is_free = *replaces || claims.is_vacant(&self.to[0]);
            return if is_free {
                Ok(())
            } else {
                taken(&self.to[0], "has got files while this job ran; move them")
            };
        }
        for path in self.to.iter().filter(|path| file::is_present(path)) {
            if path.is_dir() || self.from[0].is_dir() {
                return taken(path, "has appeared while this job ran; move it");
            }
            if !replaces {
                return taken(path, "has appeared while this job ran; move it, or add --force");
            }
            if let Ok(target) = path.read_link() {
                progress.warn(&format!(
                    "{} was a link to {}; the link is replaced by a file, and its target is unchanged",
                    path.display(),
                    target.display()
                ));
            }
        }
        Ok(())
    }

    /// The first file comes last.
    fn run(&self) -> Result<()> {
        let first = &self.to[0];
        self.work.files.remember(MOVING, &true)?;
        let mut folder = folder_of(first);
        if self.fills_folder() {
            folder = first;
            disk::move_contents(&self.from[0], first)?;
        } else {
            if self.to.len() > 1 && self.destination.originals.is_empty() {
                // Or else an older first file would open with some of the new ones.
                let _ = fs::remove_file(first);
            }
            self.from.iter().zip(&self.to).rev().try_for_each(|(from, to)| disk::rename(from, to))?;
        }
        if self.must_flush {
            disk::flush_names(folder);
        }
        self.left_over
            .iter()
            .try_for_each(|path| fs::remove_file(path).map_err(|error| Error::writing(path, &error)))
    }
}
