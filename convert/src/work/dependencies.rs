//! What a finished piece of work depended on, so that a later run can tell whether it still holds.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use denforge_formats::positioned::crc_at;
use denforge_formats::{Digest, Error, Result};
use denforge_platform::files::change_time;
use denforge_runtime::Progress;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// A hash of each thing, under the words by which a message names it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Dependencies(BTreeMap<String, String>);

fn hash_of(value: impl Debug) -> String {
    let mut digest = Digest::default();
    digest.debug(value);
    digest.hex()[..24].to_owned()
}

/// By the program's contents, since two builds may share a version and a length.
fn identify_build() -> String {
    let checksum = || {
        let program = File::open(std::env::current_exe()?)?;
        crc_at(&program, 0, program.metadata()?.len())
    };
    // A program that cannot be read is like no other.
    checksum().map_or_else(|_| hash_of(SystemTime::now()), hash_of)
}

impl Dependencies {
    pub fn new(command: &str) -> Self {
        static BUILD: LazyLock<String> = LazyLock::new(identify_build);
        Self::default().with("denforge itself", &*BUILD).with("the command", command)
    }

    pub fn with(mut self, what: &str, value: impl Debug) -> Self {
        self.0.insert(what.to_owned(), hash_of(value));
        self
    }

    /// For work that is no slower than reading the files, where any sign of a change will do.
    pub fn with_status_of(self, files: &[PathBuf]) -> Self {
        let statuses: Vec<_> = files.iter().map(|path| (Stamp::of(path), change_time(path))).collect();
        self.with("the source's files", statuses)
    }

    /// For work that is worth keeping when the files were merely touched, moved or downloaded again.
    pub fn with_contents_of(self, files: &[PathBuf], progress: &dyn Progress) -> Result<Self> {
        const PIECE_BYTES: u64 = 64 << 20;
        let length = |path: &PathBuf| Stamp::of(path).map_or(0, |stamp| stamp.length);
        progress.begin("reading the source", files.iter().map(length).sum());
        let mut checksums = Vec::new();
        for path in files {
            let failed = |error| Error::reading(path, &error);
            let length = length(path);
            let pieces = (0..length.div_ceil(PIECE_BYTES)).into_par_iter().map(|piece| {
                let bytes = PIECE_BYTES.min(length - piece * PIECE_BYTES);
                progress.step(bytes)?;
                File::open(path).and_then(|file| crc_at(&file, piece * PIECE_BYTES, bytes)).map_err(failed)
            });
            checksums.push(pieces.collect::<Result<Vec<u32>>>()?);
        }
        Ok(self.with("the source's files", checksums))
    }

    pub fn hash(&self) -> String {
        hash_of(&self.0)
    }

    /// The things that differ, in words.
    pub fn changes_from(&self, older: &Self) -> String {
        let differs = |what: &&str| self.0.get(*what) != older.0.get(*what);
        // After either of these, nothing else compares.
        if let Some(what) = ["denforge itself", "the command"].into_iter().find(differs) {
            return what.to_owned();
        }
        self.0.keys().map(String::as_str).filter(differs).collect::<Vec<_>>().join(" and ")
    }
}

/// What any ordinary write to a file changes.
#[derive(Debug, PartialEq)]
pub struct Stamp {
    length: u64,
    modified: SystemTime,
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let status = path.metadata().ok()?;
        Some(Self { length: status.len(), modified: status.modified().ok()? })
    }
}
