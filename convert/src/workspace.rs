//! The hidden folder beside an output, where a job works and from which the same job goes on if it is stopped.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use denforge_formats::{Context, Digest, Error, Result, ensure};
use denforge_quantize::Shelf;
use denforge_runtime::Progress;

use crate::output::{self, check_space, folder_of, kept_note, started};

const LOCK: &str = "lock";
const JOB: &str = "job";
const HAS_WORK: &str = "has-work";

pub(crate) struct Workspace {
    folder: PathBuf,
    pub shelf: Shelf,
    _lock: File,
}

fn folder_for(output: &Path) -> PathBuf {
    let (name, mut hidden) = (output.file_name().unwrap_or_default(), OsString::from(".denforge-"));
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
        entry
            .metadata()
            .map_or(0, |status| if status.is_dir() { bytes_in(&entry.path()) } else { status.len() })
    };
    entries.map(size).sum()
}

/// The start of a job's fingerprint: this program, and the state of the files that it reads.
pub(crate) fn fingerprint<'a>(inputs: impl IntoIterator<Item = &'a PathBuf>) -> Digest {
    let mut digest = Digest::default();
    let program = std::env::current_exe().and_then(fs::metadata).map(|status| status.len());
    digest.debug((env!("CARGO_PKG_VERSION"), program.ok()));
    for status in inputs.into_iter().map(|path| path.metadata().ok()) {
        digest.debug(status.as_ref().map(|status| (status.len(), status.modified().ok())));
        // Tools that put the time of modification back cannot do so with this one.
        #[cfg(unix)]
        digest.debug(status.map(|status| {
            use std::os::unix::fs::MetadataExt;
            (status.ctime(), status.ctime_nsec())
        }));
    }
    digest
}

impl Workspace {
    /// Counts the room that an earlier run has taken already.
    pub fn check_space(output: &Path, bytes: u64) -> Result<()> {
        check_space(output, bytes.saturating_sub(bytes_in(&folder_for(output))))
    }

    /// For reading what an earlier run has left.
    pub fn shelf_for(output: &Path) -> Shelf {
        Shelf::new(&folder_for(output))
    }

    /// The folder stays only if the disk or the device fails after some work is finished.
    pub fn run<T>(
        output: &Path,
        job: Digest,
        progress: &dyn Progress,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let workspace = Self::open(output)?;
        let outcome = workspace.take_up(job.hex(), progress).and_then(|()| work(&workspace));
        let mut started = started();
        let has_work = started.remove(&workspace.folder) == Some(true);
        if has_work && outcome.as_ref().is_err_and(|error| error.kind != denforge_formats::ErrorKind::Input) {
            return outcome.remedy(&kept_note(&workspace.folder));
        }
        let _ = fs::remove_dir_all(&workspace.folder);
        outcome
    }

    fn open(output: &Path) -> Result<Self> {
        let (folder, failed) = (folder_for(output), |error: io::Error| Error::writing(output, &error));
        let mut started = started();
        match fs::create_dir(&folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(failed(error)),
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
        let shelf = Shelf::new(&folder);
        started.insert(folder.clone(), shelf.recall(HAS_WORK) == Some(true));
        Ok(Self { shelf, folder, _lock: lock })
    }

    fn has_work(&self) -> bool {
        started().get(&self.folder) == Some(&true)
    }

    fn take_up(&self, job: String, progress: &dyn Progress) -> Result<()> {
        if self.shelf.recall(JOB).as_ref() == Some(&job) {
            if self.has_work() {
                progress.begin("resuming the stopped job", 0);
            }
            return Ok(());
        }
        if self.has_work() {
            progress
                .warn("the inputs or options have changed since this job was stopped, so it starts again");
        }
        started().insert(self.folder.clone(), false);
        let clear = || {
            // With this gone first, what a kill leaves of the rest belongs to no job.
            let _ = fs::remove_file(self.path(JOB));
            self.folder.read_dir()?.try_for_each(|entry| match entry? {
                entry if entry.file_name() == LOCK => Ok(()),
                entry if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path()),
                entry => fs::remove_file(entry.path()),
            })
        };
        clear().map_err(|error| Error::writing(&self.folder, &error))?;
        self.shelf.remember(JOB, &job)
    }

    /// Says that there is now finished work, which outlives an interrupt.
    pub fn keep(&self) -> Result<()> {
        if !self.has_work() {
            self.shelf.remember(HAS_WORK, &true)?;
            started().insert(self.folder.clone(), true);
        }
        Ok(())
    }

    /// Says that nothing of worth is left in it.
    pub fn disown(&self, started: &mut BTreeMap<PathBuf, bool>) {
        started.insert(self.folder.clone(), false);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The result of an earlier run, or else that of `work`, which is kept.
    pub fn once<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        name: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(result) = self.shelf.recall(name) {
            return Ok(result);
        }
        let result = work()?;
        self.shelf.remember(name, &result)?;
        self.keep().map(|()| result)
    }
}

/// Writes a large file from start to end. It appears only once it is whole.
pub fn write_large(
    target: &Path,
    bytes: u64,
    progress: &dyn Progress,
    write: impl FnOnce(&File) -> Result<()>,
) -> Result<()> {
    Workspace::check_space(target, bytes)?;
    Workspace::run(target, fingerprint([]), progress, |workspace| {
        let path = workspace.path(crate::target::PENDING);
        let file = File::create(&path).map_err(|error| Error::writing(target, &error))?;
        output::reserve(&file, bytes, target)?;
        write(&file)?;
        output::rename(&path, target)
    })
}
