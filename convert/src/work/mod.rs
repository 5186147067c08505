//! The hidden folder beside an output, where a job works and from which it goes on if it is stopped.
//!
//! Each finished piece is kept with its [`Dependencies`]. A small result is one file. The tensors, with the
//! state of calibration, are the folder's other files; those of another job wait in a folder under `earlier`.

mod dependencies;
mod receipts;

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use denforge_formats::{Context, Error, ErrorKind, Result, ensure, file};
use denforge_quantize::WorkFiles;
use denforge_runtime::Progress;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::disk::{check_space, folder_of, kept_note, started};
pub use dependencies::{Dependencies, Stamp};
pub use receipts::{Receipt, Receipts};

const LOCK: &str = "lock";
const EARLIER: &str = "earlier";
/// Ends the name of a small result.
const RESULT: &str = ".result";
/// Those of the tensors.
const DEPENDENCIES: &str = "dependencies";
const HAS_TENSORS: &str = "has-work";

pub struct WorkFolder<'a> {
    folder: PathBuf,
    pub files: WorkFiles,
    progress: &'a dyn Progress,
    /// The small results that this job has used.
    results: RefCell<Vec<String>>,
    /// Whether the tensors are this job's.
    owns_tensors: Cell<bool>,
    is_resumed: Cell<bool>,
    has_warned: Cell<bool>,
    follows_costly: Cell<bool>,
    /// Set when this job has passed, so that no earlier one is wanted.
    is_superseded: Cell<bool>,
    _lock: File,
}

fn folder_for(output: &Path) -> PathBuf {
    // What lies beside a folder that exists may be on another disk, or not be the user's.
    if output.is_dir() {
        return output.join(".denforge-export.partial");
    }
    let name = output.file_name().unwrap_or_default();
    let mut hidden = OsString::from(".denforge-");
    if name.len() <= 200 {
        hidden.push(name);
    } else {
        hidden.push(format!("{:08x}", crc32fast::hash(name.as_encoded_bytes())));
    }
    hidden.push(".partial");
    folder_of(output).join(hidden)
}

fn bytes_in(path: &Path) -> u64 {
    let entries = path.read_dir().into_iter().flatten().flatten();
    let size = |entry: fs::DirEntry| {
        let status = entry.metadata();
        status.map_or(0, |status| if status.is_dir() { bytes_in(&entry.path()) } else { status.len() })
    };
    entries.map(size).sum()
}

/// The files of the tensors and of calibration. Their dependencies come last, so that they are moved last.
fn tensor_files(folder: &Path) -> Vec<String> {
    let mut names = file::names_in(folder);
    names.retain(|name| name != LOCK && name != EARLIER && !name.ends_with(RESULT));
    names.sort_by_key(|name| name == DEPENDENCIES);
    names
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn move_tensors(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for name in tensor_files(from) {
        let _ = remove(&to.join(&name));
        fs::rename(from.join(&name), to.join(&name))?;
    }
    Ok(())
}

impl<'a> WorkFolder<'a> {
    /// Counts the room that an earlier run has taken already.
    pub fn check_space(output: &Path, bytes: u64) -> Result<()> {
        check_space(output, bytes.saturating_sub(Self::bytes_for(output)))
    }

    pub fn bytes_for(output: &Path) -> u64 {
        bytes_in(&folder_for(output))
    }

    pub fn path_for(output: &Path) -> PathBuf {
        folder_for(output)
    }

    /// For reading what an earlier run has left.
    pub fn files_for(output: &Path) -> WorkFiles {
        WorkFiles::new(&folder_for(output))
    }

    /// If `work` fails, what it has finished stays, unless it is cheap and the input was at fault.
    pub fn run<T>(
        output: &Path,
        progress: &'a dyn Progress,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        Self::run_all(&[output], progress, |folders| work(&folders[0]))
    }

    /// The same for several outputs. The first one's folder keeps what they share.
    pub fn run_all<T>(
        outputs: &[&Path],
        progress: &'a dyn Progress,
        work: impl FnOnce(&[Self]) -> Result<T>,
    ) -> Result<T> {
        let mut folders = Vec::new();
        let opened = outputs
            .iter()
            .try_for_each(|output| Self::open(output, progress).map(|folder| folders.push(folder)));
        let outcome = opened.and_then(|()| work(&folders));
        let is_worth_keeping = folders.iter().any(|folder| folder.is_costly() || folder.is_resumed.get());
        let keeps = outcome.as_ref().is_err_and(|error| is_worth_keeping || error.kind != ErrorKind::Input);
        let mut started = started();
        let mut kept = Vec::new();
        for folder in folders {
            let path = folder.folder.clone();
            if started.remove(&path) == Some(true) && keeps {
                kept.push(path);
                continue;
            }
            folder.clean();
            // On Windows a deleted file may stay in its folder until it is closed, as the lock now is.
            drop(folder);
            let _ = fs::remove_dir(path);
        }
        kept.iter().fold(outcome, |outcome, folder| outcome.remedy(&kept_note(folder)))
    }

    fn open(output: &Path, progress: &'a dyn Progress) -> Result<Self> {
        let folder = folder_for(output);
        let failed = |error: io::Error| Error::writing(output, &error);
        let mut started = started();
        match fs::create_dir(&folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(failed(error)),
            _ => {}
        }
        // It gets emptied, so it must not lead anywhere else.
        ensure!(
            folder.symlink_metadata().is_ok_and(|status| status.is_dir()),
            "{}: is in the way of this job's folder; remove it",
            folder.display()
        );
        let lock = File::create(folder.join(LOCK)).map_err(failed)?;
        // Some network file systems have no locks, which is no reason to stop.
        ensure!(
            !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)),
            "{}: another denforge is writing it; wait for that, or choose another output",
            output.display()
        );
        let opened = Self {
            files: WorkFiles::new(&folder),
            folder,
            progress,
            results: RefCell::default(),
            owns_tensors: Cell::default(),
            is_resumed: Cell::default(),
            has_warned: Cell::default(),
            follows_costly: Cell::default(),
            is_superseded: Cell::default(),
            _lock: lock,
        };
        started.insert(opened.folder.clone(), opened.holds_work());
        Ok(opened)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn has_tensors(&self) -> bool {
        file::is_present(&self.path(HAS_TENSORS))
    }

    fn has_earlier(&self) -> bool {
        !file::names_in(&self.path(EARLIER)).is_empty()
    }

    fn holds_work(&self) -> bool {
        let has_results = file::names_in(&self.folder).iter().any(|name| name.ends_with(RESULT));
        has_results || self.has_tensors() || self.has_earlier()
    }

    fn remove_results(&self) {
        self.results.borrow().iter().for_each(|name| drop(remove(&self.path(name))));
    }

    /// Removes what is this job's, and the folder unless another's work is in it.
    fn clean(&self) {
        if self.owns_tensors.get() {
            tensor_files(&self.folder).iter().rev().for_each(|name| drop(remove(&self.path(name))));
        }
        // An earlier job may share them.
        if !self.has_earlier() {
            self.remove_results();
        }
        if self.is_superseded.get() || !self.holds_work() {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    fn warn_of(&self, own: &Dependencies, older: &Dependencies) {
        if !self.has_warned.replace(true) {
            self.progress.warn(&format!(
                "this differs from the job that was stopped, in {}, so what depends on that is not reused. \
                 The earlier command can still go on from {} until a job for this output passes",
                own.changes_from(older),
                self.folder.display()
            ));
        }
    }

    fn resume(&self) {
        if !self.is_resumed.replace(true) {
            self.progress.begin("resuming the stopped job", 0);
        }
    }

    /// Makes the folder's tensors those of a job with these dependencies, finished so far or none.
    pub fn take_up_tensors(&self, own: &Dependencies) -> Result<()> {
        let failed = |error: io::Error| Error::writing(&self.folder, &error);
        let found: Dependencies = self.files.recall(DEPENDENCIES).unwrap_or_default();
        let waiting = self.path(EARLIER).join(own.hash());
        if found != *own {
            if self.has_tensors() && !waiting.exists() {
                self.warn_of(own, &found);
            }
            let aside = self.path(EARLIER).join(found.hash());
            if self.has_tensors() || aside.exists() {
                move_tensors(&self.folder, &aside).map_err(failed)?;
            }
            tensor_files(&self.folder)
                .iter()
                .try_for_each(|name| remove(&self.path(name)))
                .map_err(failed)?;
            self.files.remember(DEPENDENCIES, own)?;
        }
        if waiting.exists() {
            move_tensors(&waiting, &self.folder)
                .and_then(|()| fs::remove_dir_all(&waiting))
                .map_err(failed)?;
        }
        self.owns_tensors.set(true);
        if self.has_tensors() {
            self.resume();
        }
        Ok(())
    }

    /// Says that a tensor is finished, which outlives an interrupt.
    fn keep_tensors(&self) -> Result<()> {
        if !self.has_tensors() {
            self.files.remember(HAS_TENSORS, &true)?;
            started().insert(self.folder.clone(), true);
        }
        Ok(())
    }

    /// The result of an earlier run with the same dependencies, or else that of `work`, which is kept.
    pub fn once<T: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        own: &Dependencies,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let name = format!("{what}-{}{RESULT}", own.hash());
        let result = match self.files.recall::<(IgnoredAny, T)>(&name) {
            Some((_, result)) => {
                self.resume();
                result
            }
            None => {
                let others = file::names_in(&self.folder).into_iter().filter(|name| name.starts_with(what));
                if let Some((older, IgnoredAny)) =
                    others.into_iter().find_map(|name| self.files.recall(&name))
                {
                    self.warn_of(own, &older);
                }
                let result = work()?;
                self.files.remember(&name, &(own, &result))?;
                started().insert(self.folder.clone(), true);
                result
            }
        };
        self.results.borrow_mut().push(name);
        Ok(result)
    }

    /// Says that what this job has made cannot be trusted.
    pub fn give_up(&self) {
        self.remove_results();
        started().insert(self.folder.clone(), false);
    }

    /// Whether a calibration or a measurement went into the output.
    pub fn is_costly(&self) -> bool {
        !self.results.borrow().is_empty() || self.follows_costly.get()
    }

    /// Says that the output draws on what is kept in the first folder of its job.
    pub fn follow(&self, first: &Self) {
        self.follows_costly.set(first.is_costly());
    }

    /// Runs `place`, which moves the outputs out of these folders. An interrupt waits for it. Each folder comes
    /// with whether its output stands for the earlier jobs in it.
    pub fn hand_over(folders: &[(&Self, bool)], place: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut started = started();
        place()?;
        for &(work, supersedes) in folders {
            work.is_superseded.set(supersedes);
            started.insert(work.folder.clone(), !supersedes && work.holds_work());
        }
        Ok(())
    }
}
