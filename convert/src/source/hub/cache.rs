//! One repository's folder in Hugging Face's cache: each file is a blob named by its hash, and a commit's
//! snapshot links to blobs. Nothing becomes a blob, and no blob is used, before it has matched its hash.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use denforge_formats::{Digest, Error, Result, file};
use denforge_platform::files::link;
use denforge_runtime::{Progress, Silent};
use same_file::Handle;

use super::client::{Client, Description, Failure, retrying};
use super::hash::Hash;
use crate::disk::{check_space, folder_of, rename};
use crate::work::Stamp;

/// Hashing a larger file takes long enough to be shown.
const QUIET_BYTES: u64 = 32 << 20;

pub fn make_folder_for(target: &Path) -> Result<()> {
    fs::create_dir_all(folder_of(target)).map_err(|error| Error::writing(target, &error))
}

pub fn length_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |status| status.len())
}

#[derive(Clone, Copy)]
pub struct Cache<'a> {
    /// Such as `models--org--name`.
    pub folder: &'a Path,
    pub commit: &'a str,
    pub progress: &'a dyn Progress,
}

impl Cache<'_> {
    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(self.commit)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    /// What a download is kept under while it is under way. A commit's file never changes.
    fn key(&self, name: &str, description: &Description) -> String {
        let mut digest = Digest::default();
        digest.bytes(format!("{}/{name}", self.commit).as_bytes());
        description.hash.as_ref().map_or_else(|| digest.hex(), |hash| hash.hex().to_owned())
    }

    pub fn incomplete(&self, name: &str, description: &Description) -> PathBuf {
        self.blob(&format!("{}.incomplete", self.key(name, description)))
    }

    fn hash_of(&self, path: &Path, name: &str, like: Option<&Hash>) -> Result<Hash> {
        let progress = if length_of(path) > QUIET_BYTES { self.progress } else { &Silent };
        progress.begin(&format!("checking {name}"), length_of(path));
        Hash::of_file(path, like, progress)
    }

    /// Holds the size and time of a file that has matched this hash, so that it is read for that only once.
    fn mark(&self, hash: &Hash) -> PathBuf {
        self.folder.join(".denforge-checked").join(hash.hex())
    }

    fn mark_checked(&self, path: &Path, hash: &Hash) {
        // A cache may be read-only.
        let _ = make_folder_for(&self.mark(hash));
        let _ = fs::write(self.mark(hash), format!("{:?}", Stamp::of(path)));
    }

    fn matches(&self, path: &Path, name: &str, hash: &Hash) -> Result<bool> {
        if fs::read_to_string(self.mark(hash)).is_ok_and(|mark| mark == format!("{:?}", Stamp::of(path))) {
            return Ok(true);
        }
        let matches = self.hash_of(path, name, Some(hash))? == *hash;
        if matches {
            self.mark_checked(path, hash);
        }
        Ok(matches)
    }

    /// Whether a snapshot's file matches the name of its blob. `None` if it is absent, or no link to one.
    pub fn is_intact(&self, name: &str) -> Result<Option<bool>> {
        let path = self.snapshot().join(name);
        let blob = path.read_link().ok().filter(|_| path.exists()).or_else(|| self.blob_shared_with(&path));
        let hash = blob.and_then(|blob| Hash::parse(blob.file_name()?.to_str()?));
        hash.map(|hash| self.matches(&path, name, &hash)).transpose()
    }

    /// The blob to which this is a hard link.
    fn blob_shared_with(&self, path: &Path) -> Option<PathBuf> {
        let file = Handle::from_path(path).ok()?;
        let mut blobs = self.folder.join("blobs").read_dir().ok()?.flatten().map(|entry| entry.path());
        blobs.find(|blob| Handle::from_path(blob).is_ok_and(|blob| blob == file))
    }

    /// Makes `name` in the snapshot whole and right, from the cache if it can be and else from `address`.
    pub fn fetch(&self, client: &Client, address: &str, name: &str) -> Result<()> {
        if self.is_intact(name)? == Some(true) {
            return Ok(());
        }
        let target = self.snapshot().join(name);
        let description = retrying(self.progress, || 0, || client.describe(address))?;
        let _lock = self.lock(name, &description)?;
        if target.exists() && !target.is_symlink() {
            // On a system without links, the file itself lies there.
            match self.check(&target, name, &description)? {
                Ok(hash) => {
                    let blob = self.blob(hash.hex());
                    let _ = make_folder_for(&blob).map(|()| fs::hard_link(&target, blob));
                    return Ok(());
                }
                Err(problem) => {
                    self.progress.warn(&format!("the cached {name} {problem}, so it is fetched again"))
                }
            }
        }
        let hash = match description.hash.clone().filter(|hash| self.blob(hash.hex()).exists()) {
            Some(hash) if self.matches(&self.blob(hash.hex()), name, &hash)? => hash,
            cached => {
                if let Some(hash) = cached {
                    self.progress
                        .warn(&format!("the cached {name} does not match its hash, so it is fetched again"));
                    let _ = fs::remove_file(self.blob(hash.hex()));
                }
                self.download(client, address, name, &description)?
            }
        };
        make_folder_for(&target)?;
        let _ = fs::remove_file(&target);
        let up = "../".repeat(1 + Path::new(name).components().count());
        let linked = link(&Path::new(&up).join("blobs").join(hash.hex()), &target);
        linked.or_else(|_| rename(&self.blob(hash.hex()), &target))
    }

    /// The lock that Python's client takes too. The parts of one job may share a cache.
    fn lock(&self, name: &str, description: &Description) -> Result<Option<File>> {
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        let path = locks.join(format!("{}.lock", self.key(name, description)));
        // In a read-only cache nothing is written that needs one.
        let Some(lock) = make_folder_for(&path).ok().and_then(|()| File::create(&path).ok()) else {
            return Ok(None);
        };
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            self.progress.begin(&format!("waiting for another download of {name}"), 0);
            lock.lock().map_err(|error| Error::writing(&path, &error))?;
        }
        Ok(Some(lock))
    }

    /// The file's hash, or what is wrong with it.
    fn check(&self, path: &Path, name: &str, description: &Description) -> Result<Result<Hash, String>> {
        if let Some(size) = description.size.filter(|&size| size != length_of(path)) {
            return Ok(Err(format!("has {} bytes, not {size}", length_of(path))));
        }
        if let Some(hash) = &description.hash {
            let matches = self.matches(path, name, hash)?;
            return Ok(if matches {
                Ok(hash.clone())
            } else {
                Err("does not match the hub's hash".to_owned())
            });
        }
        // With no hash to go by, a proxy's login page can be told only by its looks.
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
        read.map_err(|error| Error::reading(path, &error))?;
        let start = start.trim_ascii_start().to_ascii_lowercase();
        if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") {
            return Ok(Err("is a web page".to_owned()));
        }
        if name.ends_with(".json") && file::read_json(path).is_err() {
            return Ok(Err("is not JSON".to_owned()));
        }
        self.hash_of(path, name, None).map(Ok)
    }

    /// Goes on from where an earlier try or an earlier run broke off.
    fn download(
        &self,
        client: &Client,
        address: &str,
        name: &str,
        description: &Description,
    ) -> Result<Hash> {
        let path = self.incomplete(name, description);
        let failed = |error| Error::writing(&path, &error);
        make_folder_for(&path)?;
        let mut is_last_try = false;
        loop {
            // Windows does not let a file that is open for appending be shortened.
            let file =
                File::options().write(true).create(true).truncate(false).open(&path).map_err(failed)?;
            let fetched =
                retrying(self.progress, || length_of(&path), || self.append(client, address, name, &file));
            if fetched.is_err() && length_of(&path) == 0 {
                let _ = fs::remove_file(&path);
            }
            fetched?;
            match self.check(&path, name, description)? {
                Ok(hash) => {
                    // Or else a power cut could leave a blob that is marked as checked and is empty.
                    file.sync_all().map_err(failed)?;
                    self.mark_checked(&path, &hash);
                    return rename(&path, &self.blob(hash.hex())).map(|()| hash);
                }
                Err(problem) => {
                    fs::remove_file(&path).map_err(failed)?;
                    if is_last_try {
                        return Err(Error::environment(format!(
                            "what was downloaded {problem}, twice, and is not kept; check the proxy or mirror"
                        )));
                    }
                    self.progress.warn(&format!("the downloaded {name} {problem}; trying again"));
                    is_last_try = true;
                }
            }
        }
    }

    fn append(&self, client: &Client, address: &str, name: &str, mut file: &File) -> Result<(), Failure> {
        let blob = self.blob(name);
        let failed = |error| Error::writing(&blob, &error);
        let mut answer = client.rest_of(address, file.metadata().map_err(failed)?.len())?;
        file.set_len(answer.start).map_err(failed)?;
        file.seek(SeekFrom::End(0)).map_err(failed)?;
        let left = answer.size.unwrap_or(0).saturating_sub(answer.start);
        check_space(&self.folder.join("blobs"), left)?;
        self.progress.begin(&format!("downloading {name}"), left);
        let mut buffer = vec![0; 1 << 20];
        let mut length = answer.start;
        loop {
            match answer.body.read(&mut buffer).map_err(Failure::broke_off)? {
                0 if answer.size.is_none_or(|size| size == length) => return Ok(()),
                0 => return Err(Failure::broke_off(format!("after {length} bytes"))),
                count => {
                    file.write_all(&buffer[..count]).map_err(failed)?;
                    length += count as u64;
                    self.progress.step(count as u64)?;
                }
            }
        }
    }
}
